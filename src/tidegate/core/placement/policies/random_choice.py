"""Any engine, drawn at random."""

from collections.abc import Iterator

from tidegate.core.placement.policies.contract import Candidate, Policy
from tidegate.core.types.ticket import Ticket


class RandomChoice(Policy):
    def rank(self, ticket: Ticket, now: float) -> Iterator[Candidate]:
        for engine in self.pool.sample(1, self.rng):
            yield Candidate(engine, "random")
