"""Handlers that have to wait for something run as tasks, which end when their client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from tidegate.gateway.messages import HttpRequest, Reply
from tidegate.wire.apis import Api
from tidegate.wire.errors import ApiError

if TYPE_CHECKING:
    from tidegate.gateway.client import ClientConnection
    from tidegate.gateway.gateway import Gateway

TASK_BYTES = 16 * 2**10  # what a task is counted as beside its body, so that tiny ones are bounded too


def respond_later(
    gateway: Gateway,
    client: ClientConnection,
    http: HttpRequest,
    api: Api,
    work: Coroutine[Any, Any, Reply | None],
) -> None:
    """The work returns its reply, or `None` once it has made something else the client's responder."""
    if gateway.intake_is_full():
        work.close()
        raise gateway.intake_refusal()
    client.responder = Task(gateway, client, http, api, work)


class Task:
    def __init__(
        self,
        gateway: Gateway,
        client: ClientConnection,
        http: HttpRequest,
        api: Api,
        work: Coroutine[Any, Any, Reply | None],
    ) -> None:
        self._gateway, self._client, self._http, self._api = gateway, client, http, api
        self._held_bytes = len(http.body) + TASK_BYTES
        gateway.intake_bytes += self._held_bytes
        self._task = gateway.loop.create_task(work)
        self._task.add_done_callback(self._on_done)

    def on_client_left(self) -> None:
        self._task.cancel()

    def on_client_full(self, full: bool) -> None:
        """Its reply is written whole."""

    def on_error(self, error: ApiError) -> None:
        self._task.cancel()
        self._gateway.reject(self._client, self._http, self._api, error)

    def _on_done(self, task: asyncio.Task[Reply | None]) -> None:
        self._gateway.intake_bytes -= self._held_bytes
        if task.cancelled():
            return
        if (error := task.exception()) is not None:
            self._gateway.fail(self._client, self._http, self._api, error)
        elif (reply := task.result()) is not None:
            self._client.reply(reply)
