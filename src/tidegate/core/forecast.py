"""How fast a route's queue drains, and who fills it. Only time in which someone waited counts."""

import math
from collections import OrderedDict

from tidegate.core.averages import Ratio
from tidegate.core.request import Request

MEMORY_S = 5.0
MIN_SAMPLES = 4
MIN_KEEP = 0.9  # a slow engine starts a request every few seconds, and must not forget all between two
MAX_SENDERS = 4096


class Forecast:
    def __init__(self) -> None:
        self._drain = Ratio()  # tokens a second
        self._samples = 0
        self._backlog_s = 0.0  # a clock that runs only while someone waits
        self._drained_s = self._counted_s = 0.0
        self._offered: OrderedDict[object, tuple[float, float]] = (
            OrderedDict()
        )  # decaying tokens, and as of when

    def count_time(self, backlogged: bool, now: float) -> None:
        if backlogged:
            self._backlog_s += now - self._counted_s
        self._counted_s = now

    def on_start(self, request: Request) -> None:
        seconds, self._drained_s = self._backlog_s - self._drained_s, self._backlog_s
        self._drain.add(request.cost_tokens, seconds, max(math.exp(-seconds / MEMORY_S), MIN_KEEP))
        self._samples += 1

    def seconds_to_drain(self, tokens: float) -> float | None:
        return tokens / self._drain.value if self._samples >= MIN_SAMPLES and self._drain.value else None

    def note_offer(self, request: Request) -> float:
        """Count an arrival, and return the share of the drain that its sender has asked for before it."""
        sender = (request.level, request.tenant.name, request.user)
        tokens, as_of_s = self._offered.pop(sender, (0.0, 0.0))
        tokens *= math.exp((as_of_s - self._backlog_s) / MEMORY_S)
        self._offered[sender] = (tokens + request.cost_tokens, self._backlog_s)
        if len(self._offered) > MAX_SENDERS:
            self._offered.popitem(last=False)
        return (self.seconds_to_drain(tokens) or 0.0) / MEMORY_S
