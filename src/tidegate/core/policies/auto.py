"""Weighs the prefix that an engine holds against its load.

A prefill delays its own request and every sequence beside it, so the choice is the engine with the
least prompt work times sequences. A product needs no weights to tune.
"""

from functools import partial

from tidegate.core.engine import Engine
from tidegate.core.pacing import Hold
from tidegate.core.policies.contract import Pick, Policy
from tidegate.core.pool import Pool
from tidegate.core.prefill_pace import REQUEST_OVERHEAD_TOKENS
from tidegate.core.prefixes import cached_tokens
from tidegate.core.request import Request

SAMPLE = 4
WORTH_WAITING_S = 0.05  # recomputing a prefix must cost at least this much
LONGEST_WAIT_S = 1.0
PATIENCE = 0.7  # the share of its time to spare that a request may spend on waiting for a holder
_PASSING = (Hold.PREFILL, Hold.SLOTS, Hold.KV, Hold.STREAMS, Hold.RESERVED)


class Auto(Policy):
    def pick(self, pool: Pool, request: Request, now: float) -> Pick | None:
        engines = pool.sample(SAMPLE, self.rng)
        holder = self.prefixes.holder(request)
        if holder not in pool.members:
            holder = None
        elif holder is not None and holder not in engines:
            engines.append(holder)
        if len(engines) > 1:
            engines.sort(key=partial(self._delay, request, now))
        for engine in engines:
            if holder is not None and self._should_wait(pool, holder, engine, request, now):
                return Pick(holder, "prefix", later=True)
            if self.gate.admits(pool, engine, request, now):
                return Pick(engine, "prefix" if engine is holder else "least_delay")
        return None

    def _delay(self, request: Request, now: float, engine: Engine) -> float:
        engine.prefill.advance(now)
        own_tokens = request.prompt_tokens - cached_tokens(engine, request) + REQUEST_OVERHEAD_TOKENS
        return (engine.prefill.pending_work_tokens + own_tokens) * (self.load(engine, request, now) + 1)

    def _should_wait(self, pool: Pool, holder: Engine, other: Engine, request: Request, now: float) -> bool:
        if pool.closed.get(holder) not in _PASSING or not self.gate.settings.pacing:
            return False
        spare_s = request.start_by_s - request.arrival_s
        if now - request.arrival_s >= min(LONGEST_WAIT_S, spare_s * PATIENCE):
            return False
        lost_tokens = cached_tokens(holder, request) - cached_tokens(other, request)
        if lost_tokens * other.prefill.token_s <= WORTH_WAITING_S:
            return False
        return all(engine.flights for engine in pool.open)  # an idle engine's time is free
