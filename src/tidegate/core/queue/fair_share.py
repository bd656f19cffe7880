"""Fair share among the tenants of one model and level, by start-time fair queueing.

A flow is one tenant, or one user of a tenant. Its virtual time is the tokens that it was served over its
weight, and the flow with the lowest goes next. A flow that returns from idle is raised to the virtual time
of the request served last, so it goes soon and has saved nothing up. While two flows both wait, their
virtual times differ by at most the largest single charge.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from sortedcontainers import SortedList

from tidegate.core.placement.route import Route
from tidegate.core.queue.lanes import Lane
from tidegate.core.types.lru import Lru
from tidegate.core.types.order import Rank
from tidegate.core.types.request import Arrival, Tenant
from tidegate.core.types.ticket import Ticket

MAX_IDLE_FLOWS = 4096


@dataclass(slots=True, eq=False)
class Flow:
    """Owns one sender's virtual time, and its lane on each route where it has waiters."""

    fair_share: FairShare
    tenant: Tenant
    user: str
    virtual_time: float = 0.0
    sequences: int = 0  # waiting
    lanes: dict[Route, Lane] = field(default_factory=dict)
    occupancy: tuple[float, Rank, Flow] | None = None  # its places over its weight, and its last waiter

    @property
    def weight(self) -> float:
        return self.tenant.weight / (self.fair_share.users[self.tenant.name] or 1)

    def worst(self) -> Ticket:
        return max((lane.waiters.worst() for lane in self.lanes.values()), key=lambda ticket: ticket.rank)

    def set_virtual_time(self, virtual_time: float) -> None:
        self.virtual_time = virtual_time
        for lane in self.lanes.values():
            lane.set_virtual_time(virtual_time)


class FairShare:
    """Owns the flows of one model and level. It lasts while any of them waits."""

    def __init__(self) -> None:
        self.virtual_time = 0.0  # of the request served last
        self.users: Counter[str] = Counter()  # waiting flows of each tenant
        self.waiting: dict[tuple[str, str], Flow] = {}
        self._idle: Lru[tuple[str, str], Flow] = Lru(MAX_IDLE_FLOWS)  # they may still be ahead of their share
        self._by_occupancy: SortedList[tuple[float, Rank, Flow]] = SortedList()

    def enter(self, arrival: Arrival) -> Flow:
        """The sender's flow, which is made if it has none."""
        key = (arrival.tenant.name, arrival.user)
        flow = self.waiting.get(key) or self._idle.get(key)
        if flow is None:
            self._idle.put(key, flow := Flow(self, arrival.tenant, arrival.user))
        flow.tenant = arrival.tenant
        return flow

    def count(self, flow: Flow, sequences: int) -> None:
        """Note that its lanes have just gained or lost so many sequences."""
        name = flow.tenant.name
        key = (name, flow.user)
        if flow.occupancy is None:
            self._idle.pop(key, None)
            self.waiting[key] = flow
            self.users[name] += 1
        else:
            self._by_occupancy.remove(flow.occupancy)
        flow.sequences += sequences
        if flow.sequences:
            flow.occupancy = (flow.sequences / flow.weight, flow.worst().rank, flow)
            self._by_occupancy.add(flow.occupancy)
        else:
            flow.occupancy = None
            self._idle.put(key, self.waiting.pop(key))
            self.users[name] -= 1
            if not self.users[name]:
                del self.users[name]

    def close(self) -> None:
        """Its flows point back at it, and would otherwise linger until a full garbage collection."""
        self._idle.clear()

    def worst(self) -> Ticket:
        """The newest waiter of the flow that holds most places for its weight."""
        return self._by_occupancy[-1][2].worst()

    def is_outranked_by(self, ticket: Ticket) -> bool:
        tenant = ticket.arrival.tenant
        flow = self.waiting.get((tenant.name, ticket.arrival.user))
        occupancy, rank, fullest = self._by_occupancy[-1]
        if flow is None:
            places = ticket.sequences * (self.users[tenant.name] + 1) / tenant.weight
        elif flow is fullest:
            return ticket.rank < rank  # a request that returns from a busy engine keeps its place
        else:
            places = (flow.sequences + ticket.sequences) / flow.weight
        return (places, ticket.rank) < (occupancy, rank)
