"""Runs the requests of one turn of the loop stage by stage, instead of one after another.

The code for a request's whole way does not fit the processor's nearest cache, and every system call
evicts more of it. When each stage ends by adding the next one here, a stage runs for all requests at
hand while it is still cached. The busier the gateway, the less a request costs, and none waits longer
than its own turn of the loop.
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
            self._is_due = bool(steps)  # past the ration, or behind a step that has raised
            if steps:
                self._loop.call_soon(self._run)
