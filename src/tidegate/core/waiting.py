"""The one queue: a bound over lanes, served by class, priority, fair share and arrival."""

from collections.abc import Container, Iterator

from sortedcontainers import SortedList

from tidegate.core.fair_share import Account
from tidegate.core.lanes import Lane, Turn
from tidegate.core.models import Model
from tidegate.core.order import Rank
from tidegate.core.request import Request
from tidegate.core.room import Room
from tidegate.core.routes import Route
from tidegate.core.settings import Settings


class WaitingQueue:
    def __init__(self, settings: Settings) -> None:
        self.rooms = (Room(settings.interactive, displaces=True), Room(settings.batch, displaces=False))
        self.routes: dict[Route, None] = {}  # those with waiters
        self._batch_floor = settings.batch_floor
        self._largest_batch_tokens = 0.0  # credit stops here, or a long outage would end in a flood
        self._by_expiry: SortedList[tuple[float, Rank, Request]] = SortedList()

    def __len__(self) -> int:
        return len(self._by_expiry)

    def __iter__(self) -> Iterator[Request]:
        return (request for _, _, request in self._by_expiry)

    def expired(self, now: float) -> Request | None:
        return self._by_expiry[0][2] if self._by_expiry and self._by_expiry[0][0] <= now else None

    def add(self, request: Request, route: Route, now: float) -> None:
        share = self.rooms[request.batch].take(request, route.model.base)
        account = request.account = share.account(request)
        lane = account.lanes.get(route)
        if lane is None:
            lane = account.lanes[route] = route.lanes.open(account, request.level, now)
        route.lanes.add(lane, request)
        if len(lane.waiters) == 1:  # idle time earns no credit
            _set_served(account, max(account.served, route.lanes.levels[lane.level].clock))
        share.count(account, request.sequences)
        self.routes[route] = None
        if request.batch:
            self._largest_batch_tokens = max(self._largest_batch_tokens, request.cost_tokens)
        self._by_expiry.add((request.expires_s, request.rank, request))

    def remove(self, request: Request, now: float) -> None:
        route, account = request.route, request.account
        assert route is not None and account is not None
        lane = account.lanes[route]
        route.lanes.remove(lane, request, now)
        if not lane.waiters:
            del account.lanes[route]
        if not route.lanes.levels:
            del self.routes[route]
        account.share.count(account, -request.sequences)
        self.rooms[request.batch].give_back(request, route.model.base)
        self._by_expiry.remove((request.expires_s, request.rank, request))

    def make_room(self, arrival: Request, model: Model, now: float) -> list[Request] | None:
        """Remove the waiters that the arrival displaces. If they would not be enough, remove none."""
        room = self.rooms[arrival.batch]
        displaced: list[Request] = []
        while not room.fits(arrival):
            victim = room.victim(arrival, model)
            if victim is None:
                for waiter in displaced:
                    assert waiter.route is not None
                    self.add(waiter, waiter.route, now)
                return None
            self.remove(victim, now)
            displaced.append(victim)
        return displaced

    def next(self, passed: Container[Request]) -> Request | None:
        """The waiter whose turn it is, among those whose route may have room."""
        heads: dict[Model, tuple[Turn, Request]] = {}
        for route in self.routes:
            if not route.may_have_room():
                continue
            model = route.model.base
            if model.batch_credit_tokens > 0 and (owed := route.lanes.next(passed, batch_only=True)):
                owed[1].owed = owed[1].cost_tokens <= model.batch_credit_tokens
                if owed[1].owed:
                    return owed[1]
            head = route.lanes.next(passed, batch_only=False)
            if head is not None and (model not in heads or head[0] < heads[model][0]):
                heads[model] = head
        # Counters of different models do not compare, so between models the one order decides.
        return min((request for _, request in heads.values()), key=lambda r: (r.batch, r.rank), default=None)

    def own_lane(self, request: Request, route: Route) -> Lane | None:
        share = self.rooms[request.batch].share(route.model.base, request.rank[0])
        account = share.waiting.get((request.tenant.name, request.user)) if share else None
        return account.lanes.get(route) if account else None

    def on_start(self, request: Request, route: Route, tokens: float, now: float) -> None:
        """Charge a request that starts, whether it has waited or not, unless nobody waits."""
        route.lanes.on_start(request, now)
        model = route.model.base
        if request.batch:
            model.batch_credit_tokens = max(0.0, model.batch_credit_tokens - request.cost_tokens)
        elif model in self.rooms[True].holdings and model.batch_credit_tokens < self._largest_batch_tokens:
            model.batch_credit_tokens += request.cost_tokens * self._batch_floor / (1 - self._batch_floor)
        share = self.rooms[request.batch].share(model, request.rank[0])
        if share is None:
            request.account = None
            return
        account = request.account = share.account(request)
        backlog = route.lanes.levels.get(request.level)
        clock = backlog.clock if backlog else share.clock
        # A waiter may have been passed over, and keeps its due. Anyone else starts from the clock.
        start = account.served if route in account.lanes else max(account.served, clock)
        share.clock = max(start, clock)
        if backlog:
            backlog.clock = share.clock
        request.charged_tokens = tokens
        _set_served(account, start + tokens / account.weight)

    def settle(self, request: Request, tokens: float) -> None:
        """Correct the charge, now that the answer's length is known."""
        if (account := request.account) is not None and request.charged_tokens:
            _set_served(account, account.served + (tokens - request.charged_tokens) / account.weight)
            request.charged_tokens = 0.0


def _set_served(account: Account, served: float) -> None:
    account.served = served
    for route, lane in account.lanes.items():
        route.lanes.reorder(lane)
