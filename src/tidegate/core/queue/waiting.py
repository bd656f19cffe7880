"""The one queue: a bound over lanes, served by class, priority, fair share and arrival."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from sortedcontainers import SortedList

from tidegate.core.placement.route import Line, Route
from tidegate.core.queue import deadlines
from tidegate.core.queue.batch_floor import BatchFloor
from tidegate.core.queue.bounds import Places
from tidegate.core.queue.cold_lanes import ColdLanes
from tidegate.core.queue.fair_share import Flow
from tidegate.core.queue.lanes import Lane, Lanes, ServiceKey
from tidegate.core.settings import Settings
from tidegate.core.types.model import Model
from tidegate.core.types.order import Rank
from tidegate.core.types.ticket import Ticket


class Waiter(NamedTuple):
    ticket: Ticket
    route: Route
    flow: Flow


class WaitingQueue:
    """Owns every waiter, each route's lanes, and what running requests were charged to their flows."""

    def __init__(self, settings: Settings) -> None:
        # Indexed by `Arrival.batch`.
        self.places = (Places(settings.interactive, displaces=True), Places(settings.batch, displaces=False))
        self.backlogged: dict[Route, Lanes] = {}  # the routes that have waiters
        self.lanes: dict[Route, Lanes] = {}  # a forecast outlives its waiters
        self._waiters: dict[Ticket, Waiter] = {}
        self._by_expiry: SortedList[tuple[float, Rank, Ticket]] = SortedList()
        self.charges: dict[Ticket, tuple[Flow, Route, float]] = {}
        self._batch_floor = BatchFloor(settings.batch_floor)

    # Questions.

    def __len__(self) -> int:
        return len(self._waiters)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._waiters)

    def route_of(self, ticket: Ticket) -> Route:
        return self._waiters[ticket].route

    def expired(self, now: float) -> Ticket | None:
        return self._by_expiry[0][2] if self._by_expiry and self._by_expiry[0][0] <= now else None

    def next(self, passed: Container[Ticket], now: float) -> tuple[Waiter, bool] | None:
        """Whose turn it is, among the routes that may have room, and whether the batch floor promoted it."""
        heads: dict[Model, tuple[ServiceKey, Ticket]] = {}
        for route, lanes in self.backlogged.items():
            if not route.may_have_room():
                continue
            model = route.model.base
            credit_tokens = self._batch_floor.credit_tokens(model)
            head = lanes.next(passed, batch_only=True, now=now) if credit_tokens > 0 else None
            if head is not None and head[1].cost_tokens <= credit_tokens:
                return self._waiters[head[1]], True
            head = lanes.next(passed, batch_only=False, now=now)
            if head is not None and (model not in heads or head[0] < heads[model][0]):
                heads[model] = head
        # Virtual times of different models do not compare, so between models the rank decides.
        first = min((ticket for _, ticket in heads.values()), key=lambda t: (t.level, t.rank), default=None)
        return None if first is None else (self._waiters[first], False)

    def waits_too_long(self, ticket: Ticket, route: Route) -> bool:
        lanes = self.backlogged.get(route)
        return lanes is not None and deadlines.waits_too_long(ticket, lanes, self._own_lane(ticket, route))

    def expected_wait_s(self, ticket: Ticket, route: Route) -> float | None:
        lanes = self.lanes.get(route)
        return deadlines.expected_wait_s(ticket, lanes, self._own_lane(ticket, route)) if lanes else None

    # Changes.

    def on_offer(self, ticket: Ticket, route: Route) -> None:
        """Count an arrival toward what its sender asks of a backlogged route, whatever becomes of it."""
        if (lanes := self.backlogged.get(route)) is not None:
            fair_fraction = lanes.fair_fraction(ticket, self._own_lane(ticket, route))
            ticket.floods = lanes.forecast.offered_fraction(ticket) > fair_fraction
            lanes.forecast.on_offer(ticket)

    def on_early_refusal(self, ticket: Ticket, route: Route) -> None:
        self.backlogged[route].forecast.on_early_refusal(ticket)

    def add(self, ticket: Ticket, route: Route, now: float) -> None:
        fair_share = self.places[ticket.arrival.batch].take(ticket)
        flow = fair_share.enter(ticket.arrival.tenant)
        if route not in self.lanes:
            self.lanes[route] = ColdLanes() if route.line is Line.COLD_TURNS else Lanes()
        lanes = self.backlogged[route] = self.lanes[route]
        lane = flow.lanes.get(route)
        if lane is None:
            lane = flow.lanes[route] = Lane(lanes, ticket.level, flow.tenant.weight, flow.virtual_time)
            lanes.open(lane, fair_share.virtual_time, now)
        lanes.add(lane, ticket)
        if len(lane.waiters) == 1:  # idle time earns no credit
            flow.set_virtual_time(max(flow.virtual_time, lanes.levels[lane.level].virtual_time))
        fair_share.count(flow, ticket.arrival.user, ticket.sequences)
        if ticket.arrival.batch:
            self._batch_floor.on_batch_waiter(ticket)
        self._waiters[ticket] = Waiter(ticket, route, flow)
        self._by_expiry.add((ticket.expires_s, ticket.rank, ticket))

    def remove(self, ticket: Ticket, now: float) -> Waiter:
        _, route, flow = waiter = self._waiters.pop(ticket)
        lane, lanes = flow.lanes[route], self.backlogged[route]
        lanes.remove(lane, ticket, now)
        if not lane.waiters:
            del flow.lanes[route]
        if not lanes.levels:
            del self.backlogged[route]
            if route.pinned_engine is not None:  # such routes come and go with their engines
                del self.lanes[route]
        flow.fair_share.count(flow, ticket.arrival.user, -ticket.sequences)
        self.places[ticket.arrival.batch].give_back(ticket)
        self._by_expiry.remove((ticket.expires_s, ticket.rank, ticket))
        return waiter

    def make_room(self, ticket: Ticket, now: float) -> list[Waiter] | None:
        """Remove the waiters that the newcomer displaces. If they would not be enough, remove none."""
        places = self.places[ticket.arrival.batch]
        displaced: list[Waiter] = []
        while not places.fits(ticket):
            victim = places.victim(ticket)
            if victim is None:
                for waiter in displaced:
                    self.add(waiter.ticket, waiter.route, now)
                return None
            displaced.append(self.remove(victim, now))
        return displaced

    def on_start(self, ticket: Ticket, route: Route, tokens: float, now: float) -> None:
        """Charge a request that starts while others wait, whether it has waited itself or not."""
        if (lanes := self.backlogged.get(route)) is not None:
            lanes.on_start(ticket, now)
        self._batch_floor.on_start(ticket, ticket.model.base in self.places[True].by_model)
        fair_share = self.places[ticket.arrival.batch].fair_share(ticket)
        if fair_share is None:
            return
        flow, totals = (
            fair_share.enter(ticket.arrival.tenant),
            lanes.levels.get(ticket.level) if lanes else None,
        )
        current = totals.virtual_time if totals else fair_share.virtual_time
        # A backlogged flow keeps its virtual time, even if it lags. A flow with no waiters is raised to
        # the current virtual time, so idling earns no credit.
        start = flow.virtual_time if route in flow.lanes else max(flow.virtual_time, current)
        fair_share.virtual_time = max(start, current)
        if totals:
            totals.virtual_time = fair_share.virtual_time
        self.charges[ticket] = flow, route, tokens
        if route in flow.lanes:
            flow.lanes[route].waiters.on_start(ticket.arrival.user, tokens)
        flow.set_virtual_time(start + tokens / flow.tenant.weight)

    def settle(self, ticket: Ticket, tokens: float) -> None:
        """Correct its charge, now that the answer's length is known."""
        if (charge := self.charges.pop(ticket, None)) is not None:
            flow, route, charged_tokens = charge
            if route in flow.lanes:
                flow.lanes[route].waiters.settle(ticket.arrival.user, tokens - charged_tokens)
            flow.set_virtual_time(flow.virtual_time + (tokens - charged_tokens) / flow.tenant.weight)

    def keep_routes(self, routes: Container[Route]) -> None:
        """Forget what was learned of the others, on which nobody may wait."""
        self.lanes = {route: lanes for route, lanes in self.lanes.items() if route in routes}
        self._batch_floor.forget_dropped_models()

    def _own_lane(self, ticket: Ticket, route: Route) -> Lane | None:
        arrival = ticket.arrival
        fair_share = self.places[arrival.batch].fair_share(ticket)
        flow = fair_share.waiting.get(arrival.tenant.name) if fair_share else None
        return flow.lanes.get(route) if flow else None
