"""Virtual time. Events of one instant run in the order in which they were set, so runs repeat."""

import heapq
from collections import deque
from collections.abc import Callable
from itertools import count

Action = Callable[[], None]


class Clock:
    """Owns the time, and the events that are yet to come."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Action]] = []
        self._tiebreak = count()
        self._soon: deque[Action] = deque()

    def at(self, due_s: float, action: Action) -> None:
        heapq.heappush(self._events, (due_s, next(self._tiebreak), action))

    def after(self, delay_s: float, action: Action) -> None:
        self.at(self.now + delay_s, action)

    def soon(self, action: Action) -> None:
        """Run it as soon as the current event is over, before any other."""
        self._soon.append(action)

    def advance(self) -> bool:
        """Run the next event. False if there is none."""
        if not self._events:
            return False
        self.now, _, action = heapq.heappop(self._events)
        action()
        while self._soon:
            self._soon.popleft()()
        return True
