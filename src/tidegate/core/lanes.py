"""One route's waiters, in the order of service, and how long a newcomer would wait behind them."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import islice

from sortedcontainers import SortedDict, SortedList

from tidegate.core.fair_share import Account
from tidegate.core.forecast import Forecast
from tidegate.core.order import Rank, RankedQueue
from tidegate.core.request import Request

Level = tuple[bool, int]  # batch or not, then priority
Turn = tuple[Level, float, Rank]  # then fair share, then the one order

LOOKAHEAD = 32  # waiters that may be passed over in search of one that can go
MAX_LEVELS_AHEAD = 16


@dataclass(slots=True, eq=False)
class Lane:
    """The waiters of one tenant and level."""

    account: Account
    level: Level
    weight: float
    waiters: RankedQueue[Request] = field(default_factory=RankedQueue)
    tokens: float = 0.0
    turn: Turn | None = None


@dataclass(slots=True)
class Backlog:
    """The sums over the lanes of one level."""

    clock: float  # the counter of the tenant served last
    requests: int = 0
    tokens: float = 0.0
    lanes: int = 0
    weight: float = 0.0


class Lanes:
    def __init__(self) -> None:
        self.levels: SortedDict[Level, Backlog] = SortedDict()
        self._order: SortedList[tuple[Turn, Lane]] = SortedList()
        self.forecast = Forecast()

    def has_chat(self) -> bool:
        return bool(self.levels) and not self.levels.peekitem(0)[0][0]

    def open(self, account: Account, level: Level, now: float) -> Lane:
        self.forecast.count_time(bool(self.levels), now)
        backlog = self.levels.setdefault(level, Backlog(account.share.clock))
        lane = Lane(account, level, account.weight)
        backlog.lanes += 1
        backlog.weight += lane.weight
        return lane

    def add(self, lane: Lane, request: Request) -> None:
        lane.waiters.add(request)
        self._count(lane, 1, request.cost_tokens)

    def remove(self, lane: Lane, request: Request, now: float) -> None:
        self.forecast.count_time(bool(self.levels), now)
        lane.waiters.remove(request)
        self._count(lane, -1, -request.cost_tokens)
        if not lane.waiters:
            backlog = self.levels[lane.level]
            backlog.lanes -= 1
            backlog.weight -= lane.weight
            if not backlog.lanes:
                del self.levels[lane.level]

    def reorder(self, lane: Lane) -> None:
        turn = (lane.level, lane.account.served, lane.waiters.best().rank) if lane.waiters else None
        if turn != lane.turn:
            if lane.turn is not None:
                self._order.remove((lane.turn, lane))
            if turn is not None:
                self._order.add((turn, lane))
            lane.turn = turn

    def next(self, passed: Container[Request], batch_only: bool) -> tuple[Turn, Request] | None:
        """The first waiter in the order of service that has not been passed over."""
        start = self._order.bisect_left((((True, -math.inf),),)) if batch_only else 0  # type: ignore[arg-type]
        waiters = ((lane, request) for _, lane in self._order.islice(start) for request in lane.waiters)
        for lane, request in islice(waiters, LOOKAHEAD):
            if request not in passed:
                return (lane.level, lane.account.served, request.rank), request
        return None

    def on_start(self, request: Request, now: float) -> None:
        if self.levels:
            self.forecast.count_time(True, now)
            self.forecast.on_start(request)

    def tokens_ahead(self, request: Request, own: Lane | None) -> tuple[float, float]:
        """The work that would be served first, and the part of it that is due to the crowd of tenants.

        The newcomer's own size plays no part.
        """
        level, ahead = request.level, 0.0
        for other_level, backlog in islice(self.levels.items(), MAX_LEVELS_AHEAD):
            if other_level >= level:
                break
            ahead += backlog.tokens
        if (peers := self.levels.get(level)) is None:
            return ahead, 0.0
        own_tokens, other_lanes = (own.tokens, peers.lanes - 1) if own else (0.0, peers.lanes)
        in_step = own.tokens * (peers.weight - own.weight) / own.weight if own else 0.0
        # One request of each other tenant may be due first, except of the one served last.
        crowd = max(other_lanes - 1, 0) * peers.tokens / peers.requests
        return ahead + own_tokens + min(peers.tokens - own_tokens, in_step + crowd), crowd

    def fair_part(self, request: Request, own: Lane | None) -> float:
        """The share of the drain that its tenant is due among those who wait at its level."""
        peers = self.levels.get(request.level)
        if peers is None:
            return 1.0
        return (
            own.weight / peers.weight
            if own
            else request.tenant.weight / (peers.weight + request.tenant.weight)
        )

    def _count(self, lane: Lane, requests: int, tokens: float) -> None:
        backlog = self.levels[lane.level]
        backlog.requests += requests
        backlog.tokens += tokens
        lane.tokens += tokens
        self.reorder(lane)
