"""The engine that holds most of the prompt, unless it is far busier than another."""

from collections.abc import Iterator

from tidegate.core.placement.policies.contract import Candidate, Policy
from tidegate.core.types.ticket import Ticket

SAMPLE = 4


class CacheAware(Policy):
    def rank(self, ticket: Ticket, now: float) -> Iterator[Candidate]:
        pool, prefixes = self.pool, self.prefixes
        fallback = self.less_loaded_of_two(ticket, now)
        least = self.load(fallback, ticket, now)
        bearable = max(least * pool.group.load_factor, least + pool.group.load_gap)
        cached = {
            engine: prefixes.cached_tokens(engine, ticket)
            for engine in (prefixes.holder(ticket), *pool.sample(SAMPLE, self.rng))
            if engine is not None and engine in pool.members and self.load(engine, ticket, now) <= bearable
        }
        to_beat = prefixes.cached_tokens(fallback, ticket)
        for engine in sorted(cached, key=lambda engine: -cached[engine]):
            if cached[engine] > to_beat:
                yield Candidate(engine, "prefix")
        yield Candidate(fallback, "prefix" if to_beat else "less_loaded")
