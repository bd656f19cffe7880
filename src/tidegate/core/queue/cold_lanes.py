"""The line of turns that wait for room in a cache."""

from collections.abc import Container

from sortedcontainers import SortedList

from tidegate.core.queue.lanes import Lane, Lanes, ServiceKey
from tidegate.core.types.order import Level, Rank
from tidegate.core.types.ticket import Ticket


class ColdLanes(Lanes):
    """Only the first may go, or small histories would take all room as it came free. The overdue lead."""

    def __init__(self) -> None:
        super().__init__()
        self._by_due: SortedList[tuple[Level, float, Rank, Ticket]] = SortedList()

    def next(
        self, passed: Container[Ticket], batch_only: bool, now: float
    ) -> tuple[ServiceKey, Ticket] | None:
        if (head := super().next((), batch_only, now)) is None:
            return None
        (level, virtual_time, _), ticket = head
        *_, oldest = self._by_due[self._by_due.bisect_left((level,))]  # type: ignore[arg-type]
        if now >= oldest.overdue_s:
            ticket = oldest
        return None if ticket in passed else ((level, virtual_time, ticket.rank), ticket)

    def add(self, lane: Lane, ticket: Ticket) -> None:
        super().add(lane, ticket)
        self._by_due.add((ticket.level, ticket.overdue_s, ticket.rank, ticket))

    def remove(self, lane: Lane, ticket: Ticket, now: float) -> None:
        super().remove(lane, ticket, now)
        self._by_due.remove((ticket.level, ticket.overdue_s, ticket.rank, ticket))
