"""The core's face: events and `now` go in, and decisions come out.

After every event the caller empties `decisions`. A request found there either runs (`request.flight`
says where) or has been refused (`request.refusal` says why).
"""

import math
from collections import Counter, deque
from random import Random
from typing import TYPE_CHECKING

from tidegate.core import deadlines
from tidegate.core.engine import Engine, Flight
from tidegate.core.fleet import Fleet
from tidegate.core.order import Order
from tidegate.core.outcomes import COMPLETED, Outcome, Reason, Refusal, Usage
from tidegate.core.prefixes import cached_tokens
from tidegate.core.quotas import CONCURRENCY_RETRY_S, Quotas
from tidegate.core.reports import EngineInfo, LoadReport
from tidegate.core.request import DONE, NEW, RUNNING, WAITING, Request
from tidegate.core.routes import Route
from tidegate.core.settings import Settings
from tidegate.core.snapshot import Snapshot
from tidegate.core.waiting import WaitingQueue

if TYPE_CHECKING:
    from tidegate.core.replicas.replica import Replica

TICK_S = 0.025  # how often `tick` is due while anything waits
_CAPS = {reason.value: reason for reason in Reason if reason.startswith("max_")}
_NO_PLACE = (Reason.QUEUE_FULL, Reason.QUEUE_TIMEOUT)


class Dispatcher:
    def __init__(self, settings: Settings, rng: Random) -> None:
        self.settings = settings
        self.fleet = Fleet(settings, rng)
        self.queue = WaitingQueue(settings)
        self.quotas = Quotas()
        self.replica: Replica | None = None  # set if the limits are shared with other gateways
        self.decisions: deque[Request] = deque()
        self.draining = False
        self.arrived = 0
        self.running = 0
        self.ended: Counter[Outcome] = Counter()
        self._order = Order(settings.scheduling_policy)
        self._rng = rng

    # The way of a request.

    def screen(self, request: Request, now: float) -> bool:
        """Refuse what can be refused before the prompt is measured. Its model must be known."""
        self.arrived += 1
        request.rank = self._order.rank(request.priority, request.arrival_s, request.id)
        model = self.fleet.models[request.model].base
        if request.batch:
            request.ttft_target_s = request.tpot_target_s = None
        else:
            model.interactive_s = now
        room = self.queue.rooms[request.batch]
        if self.draining:
            self._refuse(request, Reason.DRAINING, now)
        elif (refusal := self.quotas.refusal(request.tenant, now)) is not None:
            self._refuse(request, refusal.reason, now, refusal.retry_after_s)
        elif not room.fits(request) and room.victim(request, model) is None:
            # Unmeasured, it counts as the smallest of prompts. If even that cannot start, it is refused.
            route = request.route = self.fleet.widest_route(request.model)
            self._look_again(route)
            if not route.admits(request, now) and not self._grant_wait_s(request, route):
                self._refuse(request, Reason.QUEUE_FULL, now)
        return request.stage is NEW

    def submit(self, request: Request, now: float) -> None:
        """Start, queue or refuse a request that has passed `screen` and has been measured."""
        if request.stage is not NEW:
            return None
        route = request.route = self.fleet.route(request)
        if route is None:
            return self._refuse(request, Reason.NO_BUCKET, now)
        if (refusal := self.quotas.refusal(request.tenant, now)) is not None:  # others came meanwhile
            return self._refuse(request, refusal.reason, now, refusal.retry_after_s)
        if self.replica is not None and self.replica.intercepts(request, now):
            return None
        request.cost_tokens = request.prompt_tokens + route.model.expected_output_tokens(request)
        self.quotas.take(request)
        if request.ttft_target_s is not None:
            holder = self.fleet.prefixes.holder(request)
            cached = cached_tokens(holder, request) if holder else 0
            deadlines.set_deadline(request, route.model, request.prompt_tokens - cached)
        too_late = bool(route.lanes.levels) and deadlines.waits_too_long(
            request, route.lanes, self.queue.own_lane(request, route)
        )
        return self._admit(request, route, too_late, now)

    def on_tokens(self, request: Request, tokens: int, now: float) -> None:
        """A stream has given so many tokens."""
        flight = request.flight
        if flight is None:
            return
        request.output_tokens += tokens
        engine = flight.engine
        if request.first_token_s is not None:
            engine.decode.on_tokens(flight, tokens, now)
            return
        request.first_token_s = now
        engine.prefill.on_output(flight, now)
        engine.decode.on_first_token(flight, self.settings.pacing, now)
        if engine.breaker.open_until_s is not None:
            engine.breaker.on_success()
        self.wake(engine, now)

    def on_slow_reader(self, request: Request, now: float) -> None:
        """From here on, the stream's gaps say nothing about its engine."""
        if request.flight is not None:
            request.flight.engine.decode.forget(request.flight, now)

    def on_prefill_done(self, request: Request, now: float) -> None:
        if (flight := request.prefill_flight) is not None:
            request.prefill_flight = None
            flight.engine.end(flight, True, now)
            self.wake(flight.engine, now)

    def retry(self, request: Request, culprit: Flight, busy: bool, now: float) -> bool:
        """An attempt gave no output. Return the request to its place, unless its retries are spent."""
        breaker, settings = culprit.engine.breaker, self.settings
        if busy:
            breaker.on_busy(now)
        else:
            request.failures += 1
            if request.failures > settings.max_retries or culprit.engine.supervised:
                return False
            breaker.on_failure(now, settings.breaker_threshold, settings.breaker_cool_down_s)
            request.avoid = culprit.engine
        self._land(request, False, now)
        self.queue.settle(request, 0)
        request.stage = NEW
        self._readmit(request, now)
        self._serve_waiters(now)
        return True

    def finish(
        self,
        request: Request,
        outcome: Outcome,
        now: float,
        usage: Usage | None = None,
        culprit: Flight | None = None,
    ) -> None:
        """The one exit. Only the first call for a request counts."""
        if request.stage is DONE:
            return
        flight, used_tokens = request.flight, 0
        if request.stage is WAITING:
            self.queue.remove(request, now)
        elif flight is not None:
            prompt_tokens = request.prompt_tokens
            if usage is not None:
                prompt_tokens, request.output_tokens = usage.prompt_tokens, usage.output_tokens
            if outcome is COMPLETED or outcome is Outcome.CANCELLED or request.output_tokens:
                used_tokens = prompt_tokens + request.output_tokens
            self.queue.settle(request, request.uncached_tokens + request.output_tokens)
            self._land(request, outcome is COMPLETED, now)
            if outcome is COMPLETED and request.route is not None:
                request.route.model.on_answer(request, flight.engine.prefill.token_s)
        if culprit is not None:
            settings = self.settings
            culprit.engine.breaker.on_failure(now, settings.breaker_threshold, settings.breaker_cool_down_s)
        request.stage, request.outcome, request.claimed = DONE, outcome, None
        self.quotas.settle(request, used_tokens)
        self.ended[outcome] += 1
        if flight is not None:
            self._serve_waiters(now)

    def tick(self, now: float) -> None:
        """Time alone ends waits, and gives streams slack."""
        self.fleet.reopen_all()
        self._serve_waiters(now)

    def refuse_waiters(self, now: float) -> None:
        for request in list(self.queue):
            self._refuse(request, Reason.DRAINING, now)

    def refuse_over_quota(self, request: Request, now: float) -> None:
        self._refuse(request, Reason.TENANT_CONCURRENCY, now, CONCURRENCY_RETRY_S)

    # The fleet.

    def add_engine(self, engine: Engine) -> None:
        self.fleet.engines[engine.name] = engine
        if self.replica is not None:
            self.replica.on_engine(engine)

    def remove_engine(self, engine: Engine) -> None:
        """Its running requests go on, and end as they would have."""
        self.fleet.remove(engine)

    def on_info(self, engine: Engine, info: EngineInfo, now: float) -> None:
        if info != engine.info:
            engine.info = info
            self.fleet.learn_models(engine)
            self._regroup(engine, now)

    def on_health(self, engine: Engine, healthy: bool, now: float) -> None:
        if healthy != engine.healthy:
            engine.healthy = healthy
            if healthy:
                engine.breaker.on_success()
            self._regroup(engine, now)

    def on_report(self, engine: Engine, report: LoadReport | None, asked_s: float, now: float) -> None:
        """`None` is a probe that failed or was incomplete, or an engine that reports no load."""
        if report is not None:
            engine.prefill.advance(now)
            snapshot = engine.last_snapshot = Snapshot(report, engine, asked_s, now)
            if report.waiting is not None:
                engine.prefill.on_report(snapshot.standing_queue > 0, now)
        if not engine.probed:
            engine.probed = True
            self.fleet.sort_into_pools(engine)
        self.wake(engine, now)

    def set_draining(self, engine: Engine, draining: bool, now: float) -> None:
        engine.draining = draining
        self._regroup(engine, now)

    def wake(self, engine: Engine, now: float) -> None:
        """The engine may have room that it did not have."""
        self.fleet.reopen(engine)
        self._serve_waiters(now)

    def configure(self, settings: Settings, now: float) -> None:
        """Change the settings. Every waiter keeps its place, even past a lower bound."""
        waiters = list(self.queue)
        for request in waiters:
            self.queue.remove(request, now)
        self.settings, self.queue = settings, WaitingQueue(settings)
        self._order.policy = settings.scheduling_policy
        self.fleet.configure(settings)
        for request in waiters:
            route = request.route = self.fleet.route(request)
            if route is None:
                request.stage = NEW
                self._refuse(request, Reason.NO_BUCKET, now)
            else:
                self.queue.add(request, route, now)
        self._serve_waiters(now)

    # Inside.

    def _regroup(self, engine: Engine, now: float) -> None:
        self.fleet.sort_into_pools(engine)
        self._serve_waiters(now)

    def _readmit(self, request: Request, now: float) -> None:
        route = request.route = self.fleet.route(request)
        if route is None:
            self._refuse(request, Reason.NO_BUCKET, now)
        else:
            self._admit(request, route, False, now)  # it returns to its place, not to the back

    def _admit(self, request: Request, route: Route, too_late: bool, now: float) -> None:
        room = self.queue.rooms[request.batch]
        self._look_again(route)
        # One that is too late to wait for its prefix is refused: a busy engine has better things to read.
        if self._try_start(request, route, room.fits(request), now):
            return None
        if too_late:
            return self._refuse(request, Reason.DEADLINE, now)
        displaced = self.queue.make_room(request, route.model.base, now)
        timeout_s = room.bounds.timeout_s if displaced is not None else self._grant_wait_s(request, route)
        if displaced is None and not timeout_s:
            return self._refuse(request, Reason.QUEUE_FULL, now)
        for victim in displaced or ():
            victim.stage = NEW
            self._refuse(victim, Reason.DISPLACED, now)
        request.expires_s = min(request.start_by_s, request.arrival_s + (timeout_s or math.inf))
        request.stage = WAITING
        return self.queue.add(request, route, now)

    def _grant_wait_s(self, request: Request, route: Route) -> float:
        return 0.0 if self.replica is None else self.replica.grant_wait_s(request, route)

    def _look_again(self, route: Route) -> None:
        """Without waiters there are no ticks, and what closed an engine may have passed."""
        for pool in route.pools:
            if pool.closed and not route.lanes.has_chat():
                for engine in list(pool.closed):
                    pool.reopen(engine)

    def _serve_waiters(self, now: float) -> None:
        queue = self.queue
        if not queue.routes:
            return
        while (request := queue.expired(now)) is not None:
            self._refuse(request, Reason.DEADLINE if now >= request.start_by_s else Reason.QUEUE_TIMEOUT, now)
        passed: set[Request] = set()
        while (request := queue.next(passed)) is not None:
            assert request.route is not None
            if not self._try_start(request, request.route, True, now):
                passed.add(request)

    def _try_start(self, request: Request, route: Route, may_wait: bool, now: float) -> bool:
        placement = route.place(request, may_wait, now)
        if placement is None:
            return False
        engine, prefill_engine, request.why = placement.engine, placement.prefill_engine, placement.why
        reader = prefill_engine or engine
        uncached = request.uncached_tokens = request.prompt_tokens - cached_tokens(reader, request)
        if self.queue.routes:
            self.queue.on_start(request, route, request.cost_tokens - request.prompt_tokens + uncached, now)
        if request.stage is WAITING:
            self.queue.remove(request, now)
        self.fleet.prefixes.remember(reader, request)
        request.flight = engine.start(request, 0 if prefill_engine else uncached, now)
        request.prefill_flight = prefill_engine.start(request, uncached, now) if prefill_engine else None
        request.stage, request.claimed, request.owed = RUNNING, None, False
        self.running += 1
        self.decisions.append(request)
        return True

    def _land(self, request: Request, answered: bool, now: float) -> None:
        for flight in (request.flight, request.prefill_flight):
            if flight is not None:
                flight.engine.end(flight, answered, now)
                self.fleet.reopen(flight.engine)
        request.flight = request.prefill_flight = None
        self.running -= 1

    def _refuse(self, request: Request, reason: Reason, now: float, wait_s: float | None = None) -> None:
        held_by: tuple[str, ...] = ()
        if (route := request.route) is not None and wait_s is None:
            held_by = route.held_by()
            wait_s = deadlines.expected_wait_s(request, route.lanes, self.queue.own_lane(request, route))
            if reason is not Reason.DRAINING and reason is not Reason.DISPLACED and not route.has_engine():
                reason = Reason.NO_ENGINE
            elif reason in _NO_PLACE and not self.queue.rooms[request.batch].bounds.max_sequences:
                reason = next((_CAPS[cause] for cause in held_by if cause in _CAPS), reason)
        request.refusal = Refusal(reason, deadlines.retry_after_s(wait_s, self._rng), held_by)
        self.finish(request, Outcome.REFUSED, now)
        self.decisions.append(request)
