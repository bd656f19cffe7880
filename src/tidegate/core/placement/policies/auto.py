"""Weighs the prefix that an engine holds against its load.

A prefill delays its own request and every sequence beside it, so the choice is the engine with the
least prompt work times sequences. A product needs no weights to tune.
"""

from collections.abc import Iterator
from functools import partial

from tidegate.core.engines.state import EngineState
from tidegate.core.pacing.prefill_pace import REQUEST_OVERHEAD_TOKENS
from tidegate.core.placement.holds import Hold
from tidegate.core.placement.policies.contract import Candidate, Policy
from tidegate.core.types.ticket import Ticket

SAMPLE = 4
WORTH_WAITING_S = 0.05  # recomputing a prefix must cost at least this much
LONGEST_WAIT_S = 1.0
PATIENCE = 0.7  # the share of its time to spare that a request may spend on waiting for a holder
_PASSING = (Hold.PREFILL, Hold.SLOTS, Hold.KV, Hold.STREAMS, Hold.RESERVED)


class Auto(Policy):
    def rank(self, ticket: Ticket, now: float) -> Iterator[Candidate]:
        engines = self.pool.sample(SAMPLE, self.rng)
        holder = self.prefixes.holder(ticket)
        if holder not in self.pool.members:
            holder = None
        elif holder is not None and holder not in engines:
            engines.append(holder)
        if len(engines) > 1:
            engines.sort(key=partial(self._delay, ticket, now))
        for engine in engines:
            if holder is not None and self._should_wait(holder, engine, ticket, now):
                yield Candidate(holder, "prefix", worth_waiting=True)
            yield Candidate(engine, "prefix" if engine is holder else "least_delay")

    def _delay(self, ticket: Ticket, now: float, engine: EngineState) -> float:
        engine.prefill.advance(now)
        own_tokens = ticket.prompt_tokens - self.prefixes.cached_tokens(engine, ticket)
        work_tokens = engine.prefill.pending_work_tokens + own_tokens + REQUEST_OVERHEAD_TOKENS
        return work_tokens * (self.load(engine, ticket, now) + 1)

    def _should_wait(self, holder: EngineState, other: EngineState, ticket: Ticket, now: float) -> bool:
        if self.pool.closed.get(holder) not in _PASSING or not self.settings.pacing:
            return False
        arrival_s = ticket.arrival.time_s
        if now - arrival_s >= min(LONGEST_WAIT_S, (ticket.start_by_s - arrival_s) * PATIENCE):
            return False
        cached_tokens = self.prefixes.cached_tokens
        lost_tokens = cached_tokens(holder, ticket) - cached_tokens(other, ticket)
        if lost_tokens * other.prefill.token_s <= WORTH_WAITING_S:
            return False
        return all(engine.flights for engine in self.pool.open)  # an idle engine's time is free
