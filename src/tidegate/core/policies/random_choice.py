"""Any engine, drawn at random."""

from tidegate.core.policies.contract import Pick, Policy
from tidegate.core.pool import Pool
from tidegate.core.request import Request


class RandomChoice(Policy):
    def pick(self, pool: Pool, request: Request, now: float) -> Pick | None:
        return self.first_admitted(pool, pool.sample(1, self.rng), request, "random", now)
