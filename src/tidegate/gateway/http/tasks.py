"""Work that has to wait for something runs as a task, whose memory counts toward the budget for bodies."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any

from tidegate.gateway.http.limits import ByteBudget
from tidegate.gateway.http.messages import Download, HttpRequest, Reply, Sink
from tidegate.wire.errors import ApiError

TASK_BYTES = 16 * 2**10  # added to each task's body, so that the budget also bounds tasks with tiny bodies
Job = Coroutine[Any, Any, Reply | Download | None]
OnError = Callable[[BaseException], None]


class Tasks:
    """Owns the running tasks, and their part of the budget."""

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self._running: set[asyncio.Task[None]] = set()

    def require_room(self) -> None:
        if (refusal := self._budget.refusal()) is not None:
            raise refusal

    def spawn(self, job: Coroutine[Any, Any, None], http: HttpRequest) -> asyncio.Task[None]:
        held_bytes = len(http.body) + TASK_BYTES
        self._budget.take(held_bytes)
        task = asyncio.create_task(job)
        self._running.add(task)
        task.add_done_callback(partial(self._release, held_bytes))
        return task

    def respond(self, sink: Sink, http: HttpRequest, job: Job, on_error: OnError) -> None:
        """The job returns the reply, or `None` once it has made something else the sink's responder."""
        responder = sink.responder = _TaskResponder(sink, on_error)
        responder.task = self.spawn(responder.run(job), http)
        responder.task.add_done_callback(lambda _: job.close())  # it may be cancelled before it has begun

    def _release(self, held_bytes: int, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        self._budget.give_back(held_bytes)


class _TaskResponder:
    """Ties a task to its client: it sends the task's reply, and cancels the task if the client leaves."""

    task: asyncio.Task[None]

    def __init__(self, sink: Sink, on_error: OnError) -> None:
        self._sink, self._on_error = sink, on_error
        self._has_begun = False
        self._has_room = asyncio.Event()
        self._has_room.set()

    async def run(self, job: Job) -> None:
        try:
            if isinstance(answer := await job, Download):
                async with aclosing(answer.pieces):
                    await self._send(answer)
            elif answer is not None:
                self._sink.reply(answer)
        except Exception as error:
            self._fail(error)

    def on_client_left(self) -> None:
        self.task.cancel()

    def on_client_full(self, full: bool) -> None:
        self._has_room.clear() if full else self._has_room.set()

    def on_error(self, error: ApiError) -> None:
        self.task.cancel()
        self._fail(error)

    async def _send(self, download: Download) -> None:
        self._sink.start_stream(200, download.headers, await anext(download.pieces, b""))
        self._has_begun = True
        async for piece in download.pieces:
            await self._has_room.wait()
            self._sink.write(piece)
        self._sink.end_stream(b"")

    def _fail(self, error: Exception) -> None:
        self._sink.abort() if self._has_begun else self._on_error(error)
