"""Virtual time. Events of one instant run in the order in which they were set, so runs repeat."""

import heapq
from collections.abc import Callable
from itertools import count

Action = Callable[[], None]


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Action]] = []
        self._tiebreak = count()

    def at(self, due_s: float, action: Action) -> None:
        heapq.heappush(self._events, (due_s, next(self._tiebreak), action))

    def advance(self) -> bool:
        """Run the next event. False if there is none."""
        if not self._events:
            return False
        self.now, _, action = heapq.heappop(self._events)
        action()
        return True
