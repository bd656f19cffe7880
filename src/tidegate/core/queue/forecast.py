"""How fast a route's queue drains, and who fills it. Only time in which someone waited counts."""

import math

from tidegate.core.types.lru import Lru
from tidegate.core.types.order import Level
from tidegate.core.types.ratio import Ratio
from tidegate.core.types.ticket import Ticket

MEMORY_S = 5.0
MIN_SAMPLES = 4
MIN_KEEP = 0.9  # a slow engine starts a request every few seconds, and must not forget all between two
MAX_SENDERS = 4096


class Forecast:
    """Owns one route's drain rate, and the tokens that each sender has offered it lately."""

    def __init__(self) -> None:
        self._drain = Ratio()  # tokens a second
        self._samples = 0
        self._backlog_s = 0.0  # a clock that runs only while someone waits
        self._drained_s = self._counted_s = 0.0
        self._offered: Lru[tuple[Level, str, str], tuple[float, float]] = Lru(MAX_SENDERS)  # tokens, and when

    def seconds_to_drain(self, tokens: float) -> float | None:
        return tokens / self._drain.value if self._samples >= MIN_SAMPLES and self._drain.value else None

    def offered_fraction(self, ticket: Ticket) -> float:
        """The fraction of the drain rate that its sender has been asking for."""
        return (self.seconds_to_drain(self._offered_tokens(ticket)) or 0.0) / MEMORY_S

    def count_time(self, backlogged: bool, now: float) -> None:
        if backlogged:
            self._backlog_s += now - self._counted_s
        self._counted_s = now

    def on_start(self, tokens: float) -> None:
        seconds, self._drained_s = self._backlog_s - self._drained_s, self._backlog_s
        self._drain.add(tokens, seconds, max(math.exp(-seconds / MEMORY_S), MIN_KEEP))
        self._samples += 1

    def on_offer(self, ticket: Ticket) -> None:
        tokens = self._offered_tokens(ticket) + ticket.cost_tokens
        self._offered.put(_sender(ticket), (tokens, self._backlog_s))

    def _offered_tokens(self, ticket: Ticket) -> float:
        tokens, as_of_s = self._offered.get(_sender(ticket), (0.0, 0.0))
        return tokens * math.exp((as_of_s - self._backlog_s) / MEMORY_S)


def _sender(ticket: Ticket) -> tuple[Level, str, str]:
    return ticket.level, ticket.arrival.tenant.name, ticket.arrival.user
