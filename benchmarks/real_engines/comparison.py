"""One cell of the table: the same arrivals through every front."""

import asyncio
import math
import sys
from dataclasses import dataclass
from statistics import fmean, stdev

from benchmarks.real_engines.calibration import LONGEST_CHAT, Speed, warm_up
from benchmarks.real_engines.client import Outcome, play
from benchmarks.real_engines.engines import Engine
from benchmarks.real_engines.fronts import FRONTS, OURS
from benchmarks.real_engines.scoring import Score, score
from benchmarks.real_engines.traffic import poisson_arrivals

WARM_UP_S = 3
PATIENCE_ALLOWANCES = 2
"""A client hangs up after so many times what the targets allow the longest answer."""
SLICES_OF_A_LONE_ROUND = 6


@dataclass(frozen=True)
class Schedule:
    scored_s: float
    rounds: int
    seed: int

    @property
    def slices_per_round(self) -> int:
        """Whole rounds show the noise best, since they also show the machine's drift."""
        return SLICES_OF_A_LONE_ROUND if self.rounds == 1 else 1

    @property
    def slice_s(self) -> float:
        return self.scored_s / self.slices_per_round


@dataclass(frozen=True)
class Comparison:
    stream: bool
    load: float
    scores: dict[str, Score]
    better_peer: str
    ratio_to_better_peer: float | None
    ratio_standard_error: float | None


def compare(engine: Engine, speed: Speed, stream: bool, load: float, schedule: Schedule) -> Comparison:
    slices: dict[str, list[list[Outcome]]] = {front: [] for front in FRONTS}
    fronts = list(FRONTS)
    for round_number in range(schedule.rounds):
        for front in fronts:
            print(f"  {'streamed' if stream else 'whole'}, {load:g} times capacity: {front}", file=sys.stderr)
            slices[front] += _run(front, engine, speed, stream, load, schedule, round_number)
        fronts.append(fronts.pop(0))  # so that none always goes first

    targets = speed.targets()
    scores = {
        front: score([each for part in parts for each in part], targets, schedule.scored_s * schedule.rounds)
        for front, parts in slices.items()
    }
    peer = max(
        (front for front in FRONTS if front != OURS), key=lambda front: scores[front].good_tokens_per_s
    )
    ours, theirs = (
        [score(part, targets, schedule.slice_s).good_tokens_per_s for part in slices[front]]
        for front in (OURS, peer)
    )
    return Comparison(stream, load, scores, peer, *_ratio_and_standard_error(ours, theirs))


def _run(
    front: str,
    engine: Engine,
    speed: Speed,
    stream: bool,
    load: float,
    schedule: Schedule,
    round_number: int,
) -> list[list[Outcome]]:
    """The outcomes after the warm-up, in slices by their time of arrival."""
    targets, requests_per_s = speed.targets(), load * speed.capacity_per_s(stream)
    arrivals = poisson_arrivals(requests_per_s, WARM_UP_S + schedule.scored_s, schedule.seed + round_number)
    patience_s = PATIENCE_ALLOWANCES * targets.whole_allowance_s(LONGEST_CHAT.answer_tokens)
    # A fresh engine, as llama-server takes longer than the run to work off requests whose clients are gone.
    with engine.start() as server:
        asyncio.run(warm_up(server.url))
        with FRONTS[front](server.url, targets) as url:
            outcomes = asyncio.run(play(url, arrivals, stream, patience_s))

    slices: list[list[Outcome]] = [[] for _ in range(schedule.slices_per_round)]
    for arrival, outcome in zip(arrivals, outcomes, strict=True):
        if arrival.at_s >= WARM_UP_S:
            slices[int((arrival.at_s - WARM_UP_S) / schedule.slice_s)].append(outcome)
    return slices


def _ratio_and_standard_error(ours: list[float], theirs: list[float]) -> tuple[float | None, float | None]:
    """The slices pair up, having had the same arrivals."""
    if not any(theirs):
        return None, None
    ratio = fmean(ours) / fmean(theirs)
    residuals = [our - ratio * their for our, their in zip(ours, theirs, strict=True)]
    return ratio, stdev(residuals) / math.sqrt(len(residuals)) / fmean(theirs)
