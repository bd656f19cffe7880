"""From a sample of answers' timings to the targets that are feasible."""

from collections.abc import Iterable, Sequence

from tidegate.core import tuning
from tidegate.core.diagnosis.feasible import FEASIBLE_SHARE, FeasibleTargets, Pace, feasible_targets
from tidegate.core.recent.window import Timing


def targets_of(timings: Sequence[Timing]) -> FeasibleTargets | None:
    if len(timings) < tuning.FEW_SAMPLES:
        return None
    first_s, gaps_s, idle_first_s, idle_gaps_s = zip(*timings, strict=True)
    idle = Pace(_quantile(idle_first_s, FEASIBLE_SHARE), _quantile(idle_gaps_s, 0.5))
    return feasible_targets(idle, Pace(_quantile(first_s, FEASIBLE_SHARE), _quantile(gaps_s, FEASIBLE_SHARE)))


def _quantile(times_s: Iterable[float | None], share: float) -> float | None:
    known_s = sorted(filter(None, times_s))
    return known_s[int(share * len(known_s))] if known_s else None
