"""Runs the requests of one turn of the loop stage by stage, instead of one after another.

The code for a request's whole way does not fit the processor's nearest cache, and every system call
evicts more of it. When each stage ends by adding the next one here, a stage runs for all requests at
hand while it is still cached. The busier the gateway, the less a request costs, and none waits longer
than its own turn of the loop.
"""

import asyncio
from collections import deque
from collections.abc import Callable


class Steps:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._steps: deque[Callable[[], object]] = deque()
        self._is_due = False

    def add(self, step: Callable[[], object]) -> None:
        self._steps.append(step)
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._run)

    def _run(self) -> None:
        steps = self._steps
        try:
            while steps:
                steps.popleft()()
        finally:
            self._is_due = bool(steps)  # a step has raised, and the others must still run
            if steps:
                self._loop.call_soon(self._run)
