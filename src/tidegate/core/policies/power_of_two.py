"""The less loaded of two engines drawn at random."""

from tidegate.core.policies.contract import Pick, Policy
from tidegate.core.pool import Pool
from tidegate.core.request import Request


class PowerOfTwo(Policy):
    def pick(self, pool: Pool, request: Request, now: float) -> Pick | None:
        engine = self.less_loaded_of_two(pool, request, now)
        return self.first_admitted(pool, [engine], request, "less_loaded", now) if engine else None
