"""Judges a run as docs/pacing.md defines "in time", without the code under test."""

from collections import Counter
from dataclasses import dataclass

from benchmarks.real_engines.client import Outcome

GRACE_GAPS = 16


@dataclass(frozen=True)
class Targets:
    first_token_ms: int
    gap_ms: int

    def decode_allowance_s(self, output_tokens: int) -> float:
        return self.gap_ms / 1000 * max(output_tokens - 1, GRACE_GAPS)

    def whole_allowance_s(self, output_tokens: int) -> float:
        return self.first_token_ms / 1000 + self.decode_allowance_s(output_tokens)

    def met_by(self, outcome: Outcome) -> bool:
        if outcome.ending != "answered":
            return False
        if outcome.first_token_s is None:
            return outcome.end_s <= self.whole_allowance_s(outcome.output_tokens)
        return (
            outcome.first_token_s <= self.first_token_ms / 1000
            and outcome.end_s - outcome.first_token_s <= self.decode_allowance_s(outcome.output_tokens)
        )


@dataclass(frozen=True)
class Score:
    """A request is in time, refused, late or failed. One that the client gave up on is late."""

    good_tokens_per_s: float
    requests: int
    answers: int
    in_time: int
    refused: int
    late: int
    failed: int


def score(outcomes: list[Outcome], targets: Targets, duration_s: float) -> Score:
    good = [outcome for outcome in outcomes if targets.met_by(outcome)]
    endings = Counter(outcome.ending for outcome in outcomes)
    return Score(
        good_tokens_per_s=sum(outcome.output_tokens for outcome in good) / duration_s,
        requests=len(outcomes),
        answers=endings["answered"],
        in_time=len(good),
        refused=endings["refused"],
        late=endings["answered"] - len(good) + endings["abandoned"],
        failed=endings["failed"],
    )
