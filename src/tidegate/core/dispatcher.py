"""The core's face. Each method is an event: it takes the time, and returns the decisions that follow."""

import math
from collections import Counter
from random import Random

from msgspec import structs

from tidegate.core.decisions import Decision, Decisions, Refuse, Start
from tidegate.core.engines.prefix_index import PrefixIndex
from tidegate.core.engines.state import EngineState, Flight
from tidegate.core.placement.directory import Directory
from tidegate.core.placement.gate import Gate
from tidegate.core.placement.placer import Placer
from tidegate.core.placement.route import Route
from tidegate.core.placement.shared_limits import SharedLimits
from tidegate.core.queue import deadlines
from tidegate.core.queue.quotas import CONCURRENCY_RETRY_S, Quotas
from tidegate.core.queue.waiting import WaitingQueue
from tidegate.core.receipts import learn_from, make_receipt
from tidegate.core.retries import Retries
from tidegate.core.sessions.comebacks import least_hint_s
from tidegate.core.sessions.sessions import Sessions
from tidegate.core.settings import Settings
from tidegate.core.types.order import Order
from tidegate.core.types.outcomes import COMPLETED, FOR_LOAD, Outcome, Reason, Refusal, Usage
from tidegate.core.types.reports import EngineInfo, LoadReport
from tidegate.core.types.request import Arrival, Size
from tidegate.core.types.setbacks import Blame
from tidegate.core.types.ticket import DONE, NEW, RUNNING, WAITING, Ticket

_CAPS = {reason.value: reason for reason in Reason if reason.startswith("max_")}
_NO_PLACE = (Reason.QUEUE_FULL, Reason.QUEUE_TIMEOUT)


class Dispatcher:
    """Owns the core's parts, and moves each ticket between them: from the queue to an engine to its end."""

    def __init__(self, settings: Settings, rng: Random) -> None:
        self.settings = settings
        self.directory = Directory(settings)
        self.prefixes = PrefixIndex()
        self.sessions = Sessions(self.prefixes, self.directory.engines)
        self.queue = WaitingQueue(settings)
        self.quotas = Quotas()
        self.retries = Retries(self.directory, settings)
        self.running: dict[Ticket, Start] = {}
        self.arrived = 0
        self.ended: Counter[Outcome] = Counter()
        self._draining = False
        self._order = Order(settings.scheduling_policy)
        self._rng = rng
        self.share_limits(SharedLimits())

    # A request's events.

    def open_ticket(self, arrival: Arrival) -> Ticket:
        """Its model must be in the directory. `screen` comes next, and `finish` in any case."""
        self.arrived += 1
        model = self.directory.models[arrival.model]
        if arrival.batch:
            arrival = structs.replace(arrival, ttft_target_s=None, tpot_target_s=None)
        model.base.traffic.on_arrival(arrival)
        rank = self._order.rank(arrival.priority, arrival.time_s, arrival.id)
        due_s = arrival.time_s + (arrival.ttft_target_s or math.inf)
        tenant = arrival.tenant
        has_quota = tenant.max_concurrent_requests is not None or tenant.tokens_per_minute is not None
        return Ticket(arrival, model, rank, (arrival.batch, rank[0]), arrival.sequences, due_s, has_quota)

    def screen(self, ticket: Ticket, now: float) -> Decisions:
        """Refuse what can be refused before the prompt is measured."""
        if self._draining:
            return [self._refuse(ticket, None, Reason.DRAINING, now)]
        if ticket.model.is_dropped:
            return [self._refuse(ticket, None, Reason.NO_ENGINE, now)]
        if ticket.has_quota and (refusal := self.quotas.refusal(ticket.arrival.tenant, now)):
            return [self._refuse(ticket, None, refusal.reason, now, refusal.retry_after_s)]
        places = self.queue.places[ticket.arrival.batch]
        if not places.fits(ticket) and places.victim(ticket) is None:
            # Unmeasured, it counts as the smallest of prompts. If even that cannot start, it is refused.
            route = self.directory.widest_route(ticket.arrival.model)
            self._reopen_engines(route)
            if not self.placer.find_room(route, ticket, now) and not self._shared.grant_wait_s(ticket, route):
                self.sessions.comebacks.restore(ticket, now)
                return [self._refuse(ticket, route, Reason.QUEUE_FULL, now)]
        return ()

    def submit(self, ticket: Ticket, size: Size, now: float) -> Decisions:
        """Start, queue or refuse a request that has passed `screen` and has been measured."""
        if ticket.stage is not NEW:
            return ()
        ticket.set_size(size)
        if self.directory.is_stranded(ticket):
            return [self._refuse(ticket, None, Reason.NO_ENGINE, now)]
        if self.settings.pacing and self.sessions.recognise(ticket, now):
            readers = self.directory.widest_route(ticket.arrival.model).readers()
            self.sessions.set_terms(ticket, next(readers, None))
        route = self.directory.route(ticket)
        if route is None:
            return [self._refuse(ticket, None, Reason.NO_BUCKET, now)]
        if ticket.has_quota:
            if refusal := self.quotas.refusal(ticket.arrival.tenant, now):  # others came meanwhile
                return [self._refuse(ticket, None, refusal.reason, now, refusal.retry_after_s)]
            if (decisions := self._shared.intercept(ticket, now)) is not None:
                return decisions
            self.quotas.take(ticket)
        too_late = False
        if (target_s := ticket.arrival.ttft_target_s) is not None and ticket.turn is None:
            holder = self.prefixes.holder(ticket)
            cached_tokens = self.prefixes.cached_tokens(holder, ticket) if holder else 0
            deadlines.set_deadline(
                ticket, target_s, ticket.prompt_tokens - cached_tokens, route.quickest_pacer()
            )
            self.queue.on_offer(ticket, route)
            too_late = self.queue.waits_too_long(ticket, route)
        return self._admit(ticket, route, too_late, now)

    def finish(self, ticket: Ticket, outcome: Outcome, usage: Usage | None, now: float) -> Decisions:
        """End a request, at any stage."""
        was_running = ticket.stage is RUNNING
        if ticket.stage is not DONE:
            self._exit(ticket, outcome, now, usage)
        return self._serve_waiters(now) if was_running and self.queue.backlogged else ()

    def refuse_over_quota(self, ticket: Ticket, now: float) -> Decisions:
        if ticket.stage is not NEW:  # its client left while it was parked
            return ()
        return [self._refuse(ticket, None, Reason.TENANT_CONCURRENCY, now, CONCURRENCY_RETRY_S)]

    # An attempt's events.

    def on_answer_begun(self, ticket: Ticket, now: float) -> Decisions:
        """The client has been sent a byte, perhaps before any token."""
        ticket.answer_begun = True
        return ()

    def on_tokens(self, flight: Flight, tokens: int, now: float) -> Decisions:
        """A stream has given so many tokens."""
        flight.events += tokens
        if flight.first_token_s is not None:
            return ()
        flight.ticket.answer_begun = True
        if flight.ticket.setbacks is not None:
            self.retries.on_answer(flight, now)
        flight.engine.on_first_token(flight, now)
        return self._wake(flight.engine, now)

    def on_tool_call(self, ticket: Ticket, now: float) -> Decisions:
        """Its answer, which is about to `finish`, ends in one."""
        ticket.calls_tool = self.settings.pacing
        return ()

    def on_slow_reader(self, flight: Flight, now: float) -> Decisions:
        flight.has_slow_reader = True
        return ()

    def on_prefill_done(self, flight: Flight, now: float) -> Decisions:
        flight.engine.on_first_token(flight, now)
        flight.engine.end(flight, True, None, now)
        return self._wake(flight.engine, now)

    def on_prefill_skipped(self, flight: Flight, now: float) -> Decisions:
        """The decode engine will read the prompt itself."""
        if flight.ticket.size.blocks:
            self.prefixes.on_end(flight, False)
            flight.extent = None
        flight.engine.end(flight, False, None, now)
        return self._wake(flight.engine, now)

    def on_failure(self, flight: Flight, blame: Blame, now: float) -> Decisions:
        """`retry` follows if `retries.may_retry`, and otherwise `finish`."""
        self.retries.on_failure(flight, blame, now)
        return ()

    def retry(self, ticket: Ticket, now: float) -> Decisions:
        """The request returns to its place, not to the back."""
        self._release_flights(ticket, False, None, now)
        self.queue.settle(ticket, 0)
        ticket.stage = NEW
        return [*self._admit_again(ticket, now), *self._serve_waiters(now)]

    # An engine's events.

    def add_engine(self, engine: EngineState, now: float) -> Decisions:
        self.directory.engines[engine.name] = engine
        self.prefixes.reset(engine)
        self._shared.on_engine(engine)
        return ()

    def remove_engine(self, engine: EngineState, now: float) -> Decisions:
        """Its running requests go on, and end as they would have."""
        self.directory.remove(engine, now)
        self.prefixes.forget(engine)
        return self._refuse_stranded(now)

    def on_info(self, engine: EngineState, info: EngineInfo, now: float) -> Decisions:
        """It comes every few seconds, changed or not, and so also lets what was learned fade."""
        directory = self.directory
        directory.forget_missing_routes(engine, now)
        if info == engine.info:
            return self._refuse_stranded(now) if directory.drop_replaced_models(now) else ()
        is_another = info.identity != engine.info.identity
        engine.set_info(info)
        if is_another:
            self.prefixes.reset(engine)
        refusals = self._refuse_stranded(now) if directory.learn_models(engine, now) else ()
        return [*refusals, *self._regroup(engine, now)]

    def on_health(self, engine: EngineState, healthy: bool, now: float) -> Decisions:
        if healthy == engine.healthy:
            return ()
        engine.healthy = healthy
        if healthy:
            engine.breaker.on_success()
        else:
            engine.forget()
            self.directory.forget_missing_routes(engine)
            self.prefixes.reset(engine)
        return self._regroup(engine, now)

    def on_report(
        self, engine: EngineState, report: LoadReport | None, asked_s: float, now: float
    ) -> Decisions:
        """`None` is a probe that failed or was incomplete, or an engine that reports no load."""
        if report is not None:
            engine.on_report(report, asked_s, now)
        if not engine.probed:
            engine.probed = True
            self.directory.sort_into_pools(engine)
        return self._wake(engine, now)

    def set_draining(self, engine: EngineState, draining: bool, now: float) -> Decisions:
        engine.draining = draining
        return self._regroup(engine, now)

    # The gateway's own events.

    def tick(self, now: float) -> Decisions:
        """Time alone ends waits and lifts some holds."""
        self.directory.reopen_all()
        return self._serve_waiters(now)

    def refuse_arrivals(self, now: float) -> Decisions:
        """Waiting batch work is told at once: it would keep us up, only to be refused in the end."""
        self._draining = True
        return self._refuse_each(
            [ticket for ticket in self.queue if ticket.arrival.batch], Reason.DRAINING, now
        )

    def refuse_waiters(self, now: float) -> Decisions:
        return self._refuse_each(list(self.queue), Reason.DRAINING, now)

    def configure(self, settings: Settings, now: float) -> Decisions:
        """Change the settings. Every waiter keeps its place, even past a lower bound."""
        waiters = list(self.queue)
        for ticket in waiters:
            self.queue.remove(ticket, now)
        self.settings, self.queue = settings, WaitingQueue(settings)
        self.retries.settings = settings
        self._order.policy = settings.scheduling_policy
        self.directory.configure(settings)
        self.share_limits(self._shared)
        decisions: list[Decision] = []
        for ticket in waiters:
            if (route := self.directory.route(ticket)) is None:
                ticket.stage = NEW
                decisions.append(self._refuse(ticket, None, Reason.NO_BUCKET, now))
            else:
                self.queue.add(ticket, route, now)
        return [*decisions, *self._serve_waiters(now)]

    def share_limits(self, shared: SharedLimits) -> None:
        self._shared = shared
        self.placer = Placer(Gate(self.settings, self.prefixes, shared), self._rng)

    # Inside.

    def _wake(self, engine: EngineState, now: float) -> Decisions:
        """The engine may have room that it did not have."""
        self.directory.reopen(engine)
        return self._serve_waiters(now)

    def _regroup(self, engine: EngineState, now: float) -> Decisions:
        self.directory.sort_into_pools(engine)
        return self._serve_waiters(now)

    def _admit(self, ticket: Ticket, route: Route, too_late: bool, now: float) -> Decisions:
        places = self.queue.places[ticket.arrival.batch]
        self._reopen_engines(route)
        # `may_wait` ignores `too_late` on purpose. If the policy wants to wait for the engine that caches
        # this prefix and the deadline forbids it, we refuse: recomputing the prefix on another busy engine
        # costs more goodput than the request earns.
        must_queue = ticket.is_cold and route in self.queue.backlogged
        if not must_queue and (start := self._try_start(ticket, route, places.fits(ticket), now)) is not None:
            return [start]
        if too_late:
            self.queue.on_early_refusal(ticket, route)
            return [self._refuse(ticket, route, Reason.DEADLINE, now)]
        displaced, timeout_s = self.queue.make_room(ticket, now), places.bounds.timeout_s
        if displaced is None and not (timeout_s := self._shared.grant_wait_s(ticket, route)):
            return [self._refuse(ticket, route, Reason.QUEUE_FULL, now)]
        refusals = []
        for victim in displaced or ():
            victim.ticket.stage = NEW
            refusals.append(self._refuse(victim.ticket, victim.route, Reason.DISPLACED, now))
        ticket.expires_s = min(ticket.start_by_s, ticket.arrival.time_s + (timeout_s or math.inf))
        ticket.stage = WAITING
        self.queue.add(ticket, route, now)
        return refusals

    def _admit_again(self, ticket: Ticket, now: float) -> Decisions:
        if self.directory.is_stranded(ticket):
            return [self._refuse(ticket, None, Reason.NO_ENGINE, now)]
        route = self.directory.route(ticket)
        if route is None:
            return [self._refuse(ticket, None, Reason.NO_BUCKET, now)]
        if self._draining and ticket.arrival.batch:
            return [self._refuse(ticket, None, Reason.DRAINING, now)]
        if (reason := self.retries.overdue(ticket, now)) is not None:
            return [self._refuse(ticket, route, reason, now)]
        return self._admit(ticket, route, False, now)

    def _reopen_engines(self, route: Route) -> None:
        """Without waiters there are no ticks, so what closed an engine may have passed unnoticed."""
        for pool in route.pools:
            if pool.closed and not ((lanes := self.queue.backlogged.get(route)) and lanes.has_interactive()):
                for engine in list(pool.closed):
                    pool.reopen(engine)

    def _serve_waiters(self, now: float) -> Decisions:
        queue = self.queue
        if not queue.backlogged:
            return ()
        decisions: list[Decision] = []
        while (ticket := queue.expired(now)) is not None:
            reason = Reason.DEADLINE if now >= ticket.start_by_s else Reason.QUEUE_TIMEOUT
            decisions.append(self._refuse(ticket, queue.route_of(ticket), reason, now))
        passed: set[Ticket] = set()
        while (turn := queue.next(passed, now)) is not None:
            waiter, promoted = turn
            waiter.ticket.promoted = promoted
            if (start := self._try_start(waiter.ticket, waiter.route, True, now)) is None:
                passed.add(waiter.ticket)
            else:
                decisions.append(start)
        return decisions

    def _try_start(self, ticket: Ticket, route: Route, may_wait: bool, now: float) -> Start | None:
        if ticket.is_cold and may_wait and not self._shared.is_next_cold_turn(ticket, now):
            return None
        placement = self.placer.place(route, ticket, may_wait, now)
        if placement is None:
            return None
        engine, reader = placement.engine, placement.prefill_engine or placement.engine
        cached_tokens = self.prefixes.cached_tokens(reader, ticket) if ticket.size.blocks else 0
        if self.queue.backlogged:
            self.queue.on_start(ticket, route, ticket.cost_tokens - cached_tokens, now)
        if ticket.stage is WAITING:
            self.queue.remove(ticket, now)
        ticket.is_sample = ticket.model.traffic.on_start(ticket.cost_tokens, ticket.patience_s, now)
        flight = reader.start(ticket, ticket.prompt_tokens - cached_tokens, now)
        if ticket.turn is not None:
            self.sessions.on_start(flight, now)
        elif ticket.size.blocks:
            self.prefixes.on_start(flight)
        prefill_flight = None
        if reader is not engine:
            prefill_flight, flight = flight, engine.start(ticket, 0, now)
        ticket.stage, ticket.placement_reason = RUNNING, placement.reason
        ticket.reserved_engine, ticket.promoted = None, False
        start = self.running[ticket] = Start(ticket, flight, prefill_flight, self.settings.timeouts)
        return start

    def _release_flights(self, ticket: Ticket, answered: bool, usage: Usage | None, now: float) -> None:
        start = self.running.pop(ticket)
        reading = start.prefill_flight or start.flight
        if ticket.size.blocks:
            self.prefixes.on_end(reading, answered)
        if ticket.turn is not None or ticket.calls_tool:
            self.sessions.on_end(reading, answered, usage, now)
        start.flight.engine.end(start.flight, answered, usage, now)
        self.directory.reopen(start.flight.engine)
        if reading is not start.flight and reading in reading.engine.flights:
            reading.engine.end(reading, answered, None, now)
            self.directory.reopen(reading.engine)

    def _refuse_stranded(self, now: float) -> Decisions:
        """A model or an engine is gone. Tell those who waited for it, and forget what was kept for it."""
        directory = self.directory
        refusals = self._refuse_each(list(filter(directory.is_stranded, self.queue)), Reason.NO_ENGINE, now)
        self.queue.keep_routes(set(directory.routes.values()))
        self.placer.keep_pools(set(directory.pools.values()))
        return refusals

    def _refuse_each(self, waiters: list[Ticket], reason: Reason, now: float) -> Decisions:
        return [self._refuse(ticket, self.queue.route_of(ticket), reason, now) for ticket in waiters]

    def _refuse(
        self, ticket: Ticket, route: Route | None, reason: Reason, now: float, wait_s: float | None = None
    ) -> Refuse:
        """With a route, the refusal also says what holds its engines, and when its queue will drain."""
        held_by: tuple[str, ...] = ()
        if route is not None:
            held_by, wait_s = route.held_by(), self.queue.expected_wait_s(ticket, route)
            if reason in FOR_LOAD:  # what has not moved for so long is unlikely to move soon
                wait_s = deadlines.outlasting(wait_s, route.stalled_s(now))
            if reason is not Reason.DRAINING and reason is not Reason.DISPLACED and not route.has_engine():
                reason = Reason.NO_ENGINE
            elif reason in _NO_PLACE and not self.queue.places[ticket.arrival.batch].bounds.max_sequences:
                reason = next((_CAPS[cause] for cause in held_by if cause in _CAPS), reason)
        refusal = Refusal(reason, self._hint_s(ticket, reason, wait_s, now), held_by)
        self._exit(ticket, Outcome.REFUSED, now, refusal=refusal)
        return Refuse(ticket, refusal)

    def _hint_s(self, ticket: Ticket, reason: Reason, wait_s: float | None, now: float) -> float:
        if reason not in FOR_LOAD or not self.settings.pacing:
            return deadlines.retry_after_s(wait_s, self._rng)
        # A turn's place is kept, so it need not stay away until the queue has drained.
        hint_s = deadlines.retry_after_s(
            None if ticket.turn else wait_s, self._rng, least_hint_s(ticket, now)
        )
        self.sessions.on_refusal(ticket, hint_s, now)
        return hint_s

    def _exit(
        self,
        ticket: Ticket,
        outcome: Outcome,
        now: float,
        usage: Usage | None = None,
        refusal: Refusal | None = None,
    ) -> None:
        """Every ending passes here, once: it frees the place or the slot, and settles the charges."""
        assert ticket.stage is not DONE
        start = self.running.get(ticket)
        flight = start.flight if start else None
        receipt = ticket.receipt = make_receipt(ticket, flight, outcome, refusal, usage, now)
        if ticket.stage is WAITING:
            self.queue.remove(ticket, now)
        elif start is not None:
            reading = start.prefill_flight or start.flight
            self.queue.settle(ticket, reading.uncached_tokens + receipt.output_tokens)
            self._release_flights(ticket, outcome is COMPLETED, usage, now)
        if ticket.is_sample:
            learn_from(ticket, receipt, usage, now)
        if ticket.setbacks is not None:
            if flight is not None and outcome is COMPLETED:
                self.retries.on_answer(flight, now)
            else:
                self.retries.on_unanswered(ticket, now)
        ticket.stage, ticket.reserved_engine = DONE, None
        if ticket.has_quota:
            self.quotas.settle(ticket, receipt)
        self.ended[outcome] += 1
