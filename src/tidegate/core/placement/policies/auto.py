"""Weighs the prefix that an engine holds against its load.

A prefill delays its own request and every sequence beside it, so the choice is the engine with the
least prompt work times sequences. A product needs no weights to tune.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import repeat

from tidegate.core import tuning
from tidegate.core.engines.state import EngineState
from tidegate.core.placement.holds import Hold
from tidegate.core.placement.policies.contract import Candidate, Policy
from tidegate.core.placement.policies.working_sets import WorkingSets
from tidegate.core.types.ticket import Ticket
from tidegate.core.types.turn import Warmth

SAMPLE = 4
REQUEST_TOKENS = 32  # what any request counts as, so that a wholly cached one still minds the load
_PASSING = (Hold.PREFILL, Hold.SLOTS, Hold.KV, Hold.STREAMS, Hold.RESERVED, Hold.ENGINE_QUEUE)


class Auto(Policy):
    @cached_property
    def _turns(self) -> WorkingSets:
        return WorkingSets(self.pool, self.prefixes, self.settings, self.rng)

    def rank(self, ticket: Ticket, now: float) -> Iterable[Candidate]:
        if ticket.turn is not None and ticket.warmth is not Warmth.LIGHT and self.pool.role != "decode":
            return self._turns.rank(ticket, now)
        engines = self.pool.sample(SAMPLE, self.rng)
        holder = self.prefixes.holder(ticket) if ticket.size.blocks else None
        if holder is None or holder not in self.pool.members:
            return map(Candidate, self._by_delay(engines, ticket, now), repeat("least_delay"))
        if holder not in engines:
            engines.append(holder)
        return self._beside_holder(holder, self._by_delay(engines, ticket, now), ticket, now)

    def _by_delay(self, engines: list[EngineState], ticket: Ticket, now: float) -> list[EngineState]:
        delays = {}
        for engine in engines:
            work_tokens = engine.pacer.backlog_tokens(now) + ticket.prompt_tokens + REQUEST_TOKENS
            if ticket.size.blocks:
                work_tokens -= self.prefixes.cached_tokens(engine, ticket)
                for claim, tokens in self.prefixes.victims(engine, ticket, 0):
                    work_tokens += tokens * (claim.until_s > now)  # an agent would have them read again
            delays[engine] = work_tokens * (self.load(engine, ticket, now) + 1)
        engines.sort(key=delays.__getitem__)
        return engines

    def _beside_holder(
        self, holder: EngineState, engines: list[EngineState], ticket: Ticket, now: float
    ) -> Iterator[Candidate]:
        for engine in engines:
            if self._should_wait(holder, engine, ticket, now):
                yield Candidate(holder, "prefix", worth_waiting=True)
            yield Candidate(engine, "prefix" if engine is holder else "least_delay")

    def _should_wait(self, holder: EngineState, other: EngineState, ticket: Ticket, now: float) -> bool:
        if self.pool.closed.get(holder) not in _PASSING or not self.settings.pacing:
            return False
        arrival_s, cached_tokens = ticket.arrival.time_s, self.prefixes.cached_tokens
        lost_tokens = cached_tokens(holder, ticket) - cached_tokens(other, ticket)
        stalls_s = lost_tokens * other.pacer.costs.stall_token_s * (other.sequences + 1)
        if now - arrival_s >= min(
            max(tuning.PREFIX_WAIT_S, stalls_s), (ticket.start_by_s - arrival_s) * (1 - tuning.QUEUE_SHARE)
        ):
            return False
        if lost_tokens * other.pacer.costs.token_s <= other.pacer.gap_s():  # it would not be noticed
            return False
        return all(engine.flights for engine in self.pool.open)  # an idle engine's time is free
