"""What an outside provider may be sent."""

import math
from dataclasses import dataclass

LONGEST_REST_S = 86_400.0


@dataclass(slots=True)
class Provider:
    """Owns the count of today's tokens there, and the pause that it has asked for."""

    tokens_per_day: float = math.inf
    spent_tokens: int = 0
    rests_until_s: float = 0.0

    @property
    def is_spent(self) -> bool:
        return self.spent_tokens >= self.tokens_per_day

    def rest(self, seconds: float, now: float) -> None:
        self.rests_until_s = max(self.rests_until_s, now + min(seconds, LONGEST_REST_S))
