"""Fair share among the tenants of one model and priority, by start-time fair queueing.

Each tenant has a counter of tokens served over its weight, and the lowest counter goes next. A tenant
that returns from idle is lifted to the counter of the request served last, so it goes soon and has
saved nothing up. While two tenants both wait, their counters differ by at most the largest single
charge. Counters need no rounds or quanta, so a prompt's size earns it nothing.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sortedcontainers import SortedList

from tidegate.core.order import Rank
from tidegate.core.request import Request
from tidegate.core.settings import Tenant

if TYPE_CHECKING:
    from tidegate.core.lanes import Lane
    from tidegate.core.routes import Route

MAX_IDLE_ACCOUNTS = 4096


@dataclass(slots=True, eq=False)
class Account:
    share: Share
    tenant: Tenant
    user: str
    served: float = 0.0  # tokens over weight
    sequences: int = 0  # waiting
    lanes: dict[Route, Lane] = field(default_factory=dict)
    crowding: tuple[float, Rank, Account] | None = None

    @property
    def weight(self) -> float:
        return self.tenant.weight / (self.share.users[self.tenant.name] or 1)

    def worst(self) -> Request:
        return max((lane.waiters.worst() for lane in self.lanes.values()), key=lambda request: request.rank)


class Share:
    """The accounts of one model, class and priority. It lasts while any of them waits."""

    def __init__(self) -> None:
        self.clock = 0.0
        self.users: Counter[str] = Counter()  # waiting accounts of each tenant
        self.waiting: dict[tuple[str, str], Account] = {}
        self._idle: OrderedDict[tuple[str, str], Account] = OrderedDict()  # they may still owe
        self._crowding: SortedList[tuple[float, Rank, Account]] = SortedList()

    def account(self, request: Request) -> Account:
        key = (request.tenant.name, request.user)
        account = self.waiting.get(key) or self._idle.get(key)
        if account is None:
            account = self._idle[key] = Account(self, request.tenant, request.user)
            if len(self._idle) > MAX_IDLE_ACCOUNTS:
                self._idle.popitem(last=False)
        account.tenant = request.tenant
        return account

    def count(self, account: Account, sequences: int) -> None:
        """Note that its lanes have just gained or lost so many sequences."""
        name = account.tenant.name
        key = (name, account.user)
        if account.crowding is None:
            self._idle.pop(key, None)
            self.waiting[key] = account
            self.users[name] += 1
        else:
            self._crowding.remove(account.crowding)
        account.sequences += sequences
        if account.sequences:
            account.crowding = (account.sequences / account.weight, account.worst().rank, account)
            self._crowding.add(account.crowding)
        else:
            account.crowding = None
            self._idle[key] = self.waiting.pop(key)
            self.users[name] -= 1
            if not self.users[name]:
                del self.users[name]

    def close(self) -> None:
        """Its accounts point back at it, and would otherwise linger until a full garbage collection."""
        self._idle.clear()

    def worst(self) -> Request:
        """The newest waiter of the tenant that holds most places for its weight."""
        return self._crowding[-1][2].worst()

    def is_outranked_by(self, arrival: Request) -> bool:
        account = self.waiting.get((arrival.tenant.name, arrival.user))
        crowding, rank, most_crowding = self._crowding[-1]
        if account is None:
            places = arrival.sequences * (self.users[arrival.tenant.name] + 1) / arrival.tenant.weight
        elif account is most_crowding:
            return arrival.rank < rank  # a request that returns from a busy engine keeps its place
        else:
            places = (account.sequences + arrival.sequences) / account.weight
        return (places, arrival.rank) < (crowding, rank)
