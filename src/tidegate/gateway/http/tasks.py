"""Work that has to wait for something runs as a task, whose memory counts toward the budget for bodies."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from tidegate.gateway.http.limits import ByteBudget
from tidegate.gateway.http.messages import HttpRequest, Reply, Sink
from tidegate.wire.errors import ApiError

TASK_BYTES = 16 * 2**10  # added to each task's body, so that the budget also bounds tasks with tiny bodies
Job = Coroutine[Any, Any, Reply | None]
OnError = Callable[[BaseException], None]


class Tasks:
    """Owns the running tasks, and their part of the budget."""

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self._running: set[asyncio.Task[Reply | None]] = set()

    def require_room(self) -> None:
        if (refusal := self._budget.refusal()) is not None:
            raise refusal

    def spawn(self, job: Job, http: HttpRequest) -> asyncio.Task[Reply | None]:
        held_bytes = len(http.body) + TASK_BYTES
        self._budget.take(held_bytes)
        task = asyncio.create_task(job)
        self._running.add(task)
        task.add_done_callback(partial(self._release, held_bytes))
        return task

    def respond(self, sink: Sink, http: HttpRequest, job: Job, on_error: OnError) -> None:
        """The job returns the reply, or `None` once it has made something else the sink's responder."""
        sink.responder = _TaskResponder(sink, self.spawn(job, http), on_error)

    def _release(self, held_bytes: int, task: asyncio.Task[Reply | None]) -> None:
        self._running.discard(task)
        self._budget.give_back(held_bytes)


class _TaskResponder:
    """Ties a task to its client: it sends the task's reply, and cancels the task if the client leaves."""

    def __init__(self, sink: Sink, task: asyncio.Task[Reply | None], on_error: OnError) -> None:
        self._sink, self._task, self._on_error = sink, task, on_error
        task.add_done_callback(self._on_done)

    def on_client_left(self) -> None:
        self._task.cancel()

    def on_client_full(self, full: bool) -> None:
        """There is nothing to pause: the reply is written in one piece."""

    def on_error(self, error: ApiError) -> None:
        self._task.cancel()
        self._on_error(error)

    def _on_done(self, task: asyncio.Task[Reply | None]) -> None:
        if task.cancelled():
            return
        if (error := task.exception()) is not None:
            self._on_error(error)
        elif (reply := task.result()) is not None:
            self._sink.reply(reply)
