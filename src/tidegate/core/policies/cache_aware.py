"""The engine that holds most of the prompt, unless it is far busier than another."""

from tidegate.core.policies.contract import Pick, Policy
from tidegate.core.pool import Pool
from tidegate.core.prefixes import cached_tokens
from tidegate.core.request import Request

SAMPLE = 4


class CacheAware(Policy):
    def pick(self, pool: Pool, request: Request, now: float) -> Pick | None:
        fallback = self.less_loaded_of_two(pool, request, now)
        if fallback is None:
            return None
        least = self.load(fallback, request, now)
        bearable = max(least * pool.group.load_factor, least + pool.group.load_gap)
        cached = {
            engine: cached_tokens(engine, request)
            for engine in (self.prefixes.holder(request), *pool.sample(SAMPLE, self.rng))
            if engine is not None and engine in pool.members and self.load(engine, request, now) <= bearable
        }
        to_beat = cached_tokens(fallback, request)
        holders = sorted((engine for engine in cached if cached[engine] > to_beat), key=lambda e: -cached[e])
        return self.first_admitted(pool, holders, request, "prefix", now) or self.first_admitted(
            pool, [fallback], request, "prefix" if to_beat else "less_loaded", now
        )
