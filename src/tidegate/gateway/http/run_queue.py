"""Runs the requests of one turn of the loop stage by stage, instead of one after another.

The code that handles one request does not fit the processor's instruction cache, and every system call
evicts more of it. Each stage therefore ends by adding the next one here, and a stage then runs for all
requests at hand while its code is cached. The busier the gateway, the less CPU a request costs. No
request is delayed beyond the current turn of the loop.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Callable

SMALL_BODY_BYTES = 64 * 2**10  # work on a larger body is rationed, so that a burst of them stalls no stream
LARGE_STEPS_PER_TURN = 4


class RunQueue:
    """Owns the steps that are due. It runs at most `per_turn` of them in one turn of the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, per_turn: int = sys.maxsize) -> None:
        self._loop = loop
        self._per_turn = per_turn
        self._steps: deque[Callable[[], object]] = deque()
        self._is_due = False

    def add(self, step: Callable[[], object]) -> None:
        self._steps.append(step)
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._run)

    async def wait(self) -> None:
        turn = asyncio.Event()
        self.add(turn.set)
        await turn.wait()

    def _run(self) -> None:
        steps = self._steps
        try:
            for _ in range(self._per_turn):
                steps.popleft()()
                if not steps:
                    break
        finally:
            self._is_due = bool(steps)  # steps are left if `per_turn` was reached, or if one raised
            if steps:
                self._loop.call_soon(self._run)
