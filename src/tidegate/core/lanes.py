"""One route's waiters, in the order of service, and how long a newcomer would wait behind them."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import islice

from sortedcontainers import SortedDict, SortedList

from tidegate.core.averages import Ratio
from tidegate.core.fair_share import Account
from tidegate.core.order import Rank, RankedQueue
from tidegate.core.request import Request

Level = tuple[bool, int]  # batch or not, then priority
Turn = tuple[Level, float, Rank]  # then fair share, then the one order

LOOKAHEAD = 32  # waiters that may be passed over in search of one that can go
MAX_LEVELS_AHEAD = 16
DRAIN_MEMORY_S = 5.0
MIN_DRAIN_SAMPLES = 4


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
        self._drain = Ratio()  # tokens a second, counting only the time in which someone waited
        self._drain_samples = 0
        self._waited_s = self._counted_s = 0.0

    def has_chat(self) -> bool:
        return bool(self.levels) and not self.levels.peekitem(0)[0][0]

    def has_batch(self) -> bool:
        return bool(self.levels) and self.levels.peekitem(-1)[0][0]

    def open(self, account: Account, level: Level, now: float) -> Lane:
        self._count_time(now)
        backlog = self.levels.setdefault(level, Backlog(account.share.clock))
        lane = Lane(account, level, account.weight)
        backlog.lanes += 1
        backlog.weight += lane.weight
        return lane

    def add(self, lane: Lane, request: Request) -> None:
        lane.waiters.add(request)
        self._count(lane, 1, request.cost_tokens)

    def remove(self, lane: Lane, request: Request, now: float) -> None:
        self._count_time(now)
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
        self._count_time(now)
        if self._waited_s or self.levels:
            # A slow engine starts a request every few seconds, and must not forget all between two.
            keep = max(math.exp(-self._waited_s / DRAIN_MEMORY_S), 1 - 1 / MIN_DRAIN_SAMPLES / 2)
            self._drain.add(request.cost_tokens, self._waited_s, keep)
            self._drain_samples += 1
            self._waited_s = 0.0

    def seconds_to_drain(self, tokens: float) -> float | None:
        known = self._drain_samples >= MIN_DRAIN_SAMPLES and self._drain.value > 0
        return tokens / self._drain.value if known else None

    def tokens_ahead(self, request: Request, own: Lane | None) -> float:
        """The work that fair share would serve first. The newcomer's own size plays no part."""
        level, ahead = request.level, 0.0
        for other_level, backlog in islice(self.levels.items(), MAX_LEVELS_AHEAD):
            if other_level >= level:
                break
            ahead += backlog.tokens
        if (peers := self.levels.get(level)) is None:
            return ahead
        own_tokens, other_lanes = (own.tokens, peers.lanes - 1) if own else (0.0, peers.lanes)
        in_step = own.tokens * (peers.weight - own.weight) / own.weight if own else 0.0
        # One request of each other tenant may be due first, except of the one served last.
        due_first = max(other_lanes - 1, 0) * peers.tokens / peers.requests
        return ahead + own_tokens + min(peers.tokens - own_tokens, in_step + due_first)

    def _count(self, lane: Lane, requests: int, tokens: float) -> None:
        backlog = self.levels[lane.level]
        backlog.requests += requests
        backlog.tokens += tokens
        lane.tokens += tokens
        self.reorder(lane)

    def _count_time(self, now: float) -> None:
        if self.levels:
            self._waited_s += now - self._counted_s
        self._counted_s = now
