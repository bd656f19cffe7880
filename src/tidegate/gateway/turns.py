"""Work on large bodies takes turns with everything else, so that a burst of them stalls no stream."""

import asyncio
from collections import deque
from collections.abc import Callable

SMALL_BODY_BYTES = 64 * 2**10  # up to here, a body is handled at once
JOBS_PER_TURN = 4


class Turns:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._jobs: deque[Callable[[], object]] = deque()
        self._is_due = False

    def add(self, job: Callable[[], object]) -> None:
        self._jobs.append(job)
        self._schedule()

    async def wait(self) -> None:
        turn = asyncio.Event()
        self.add(turn.set)
        await turn.wait()

    def _schedule(self) -> None:
        if self._jobs and not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._run)

    def _run(self) -> None:
        try:
            for _ in range(min(len(self._jobs), JOBS_PER_TURN)):
                self._jobs.popleft()()
        finally:
            self._is_due = False
            self._schedule()
