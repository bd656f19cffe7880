"""Each engine in turn."""

from tidegate.core.policies.contract import Pick, Policy
from tidegate.core.pool import Pool
from tidegate.core.request import Request


class RoundRobin(Policy):
    def pick(self, pool: Pool, request: Request, now: float) -> Pick | None:
        engine = next(iter(pool.members), None)
        if engine is None:
            return None
        pool.members[engine] = pool.members.pop(engine)  # to the back of the line
        return self.first_admitted(pool, [engine], request, "in_turn", now)
