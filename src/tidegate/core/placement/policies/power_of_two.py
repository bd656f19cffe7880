"""The less loaded of two engines drawn at random."""

from collections.abc import Iterator

from tidegate.core.placement.policies.contract import Candidate, Policy
from tidegate.core.types.ticket import Ticket


class PowerOfTwo(Policy):
    def rank(self, ticket: Ticket, now: float) -> Iterator[Candidate]:
        yield Candidate(self.less_loaded_of_two(ticket, now), "less_loaded")
