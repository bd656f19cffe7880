"""Whether an engine may have a request now: its breaker and budget, the caps, other replicas, pacing."""

from dataclasses import dataclass

from tidegate.core.engines.caps import EngineMetrics
from tidegate.core.engines.prefix_index import PrefixIndex
from tidegate.core.engines.provider import Provider
from tidegate.core.engines.state import EngineState
from tidegate.core.placement import holds
from tidegate.core.placement.holds import Hold
from tidegate.core.placement.pool import Pool
from tidegate.core.placement.shared_limits import SharedLimits
from tidegate.core.settings import Settings
from tidegate.core.types.outcomes import Reason
from tidegate.core.types.ticket import WAITING, Ticket


@dataclass(frozen=True, slots=True)
class Gate:
    """It holds no state, and asking it changes nothing."""

    settings: Settings
    prefixes: PrefixIndex
    shared: SharedLimits

    def check(self, pool: Pool, engine: EngineState, ticket: Ticket, now: float) -> str | None:
        """`None` if the engine may have the request, or else the name of the cap or hold in the way."""
        breaker = engine.breaker
        if breaker.has_doubts:
            if breaker.is_open(now) and _has_stand_in(pool, ticket):
                return Hold.BREAKER
            if now < breaker.busy_until_s:
                return Hold.BUSY
        if engine.provider is not None and (cause := _provider_hold(engine, engine.provider, ticket, now)):
            return cause
        snapshot = engine.snapshot(now, self.settings.report_stale_s)
        if pool.admissions:
            metrics = EngineMetrics.observe(engine, snapshot, now)
            for admission in pool.admissions:
                if (cap := admission.check(engine, metrics)) is not None:
                    return cap
        if held := self.shared.hold(engine, ticket, pool.limits.max_inflight_requests, now):
            return held
        if not engine.flights:
            return None
        if engine.reserved_for is not None and _must_yield(ticket, engine.reserved_for):
            return Hold.RESERVED
        # No room is made for a prompt that the engine will most likely turn down on sight.
        if not self.settings.pacing or ticket.model.seems_too_long(ticket.longest_prompt_tokens):
            return Hold.SLOTS if engine.supervised and holds.lacks_slots(engine, ticket) else None
        uncached_tokens = 0 if engine.role == "decode" else ticket.prompt_tokens
        if uncached_tokens and ticket.size.blocks:
            uncached_tokens -= self.prefixes.cached_tokens(engine, ticket)
        return holds.hold(engine, snapshot, ticket, uncached_tokens, now)


def _provider_hold(engine: EngineState, provider: Provider, ticket: Ticket, now: float) -> str | None:
    if now < provider.rests_until_s:
        return Hold.BUSY
    output_tokens = engine.sequences * ticket.model.expected_output_tokens(None)
    tokens = provider.spent_tokens + engine.pacer.workload.prompt_tokens + output_tokens
    return Reason.PROVIDER_DAILY_TOKENS if tokens >= provider.tokens_per_day else None


def _has_stand_in(pool: Pool, ticket: Ticket) -> bool:
    """The last engine that could serve a request is never shut to it."""
    if ticket.arrival.pinned_engine is not None:
        return False
    return any(engine.breaker.open_until_s is None for engine in pool.members)


def _must_yield(ticket: Ticket, waiter: Ticket) -> bool:
    """Whether a newcomer has to leave the engine to the waiter for which the engine is making room.

    Other waiters are tried in the order of service, so one that finds the engine open has the turn.
    """
    if ticket.stage is WAITING or waiter.stage is not WAITING:
        return False
    return waiter.promoted or ticket.level >= waiter.level
