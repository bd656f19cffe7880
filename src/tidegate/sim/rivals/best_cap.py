"""Searches for the fixed cap that serves some traffic best, which is the fair rival for pacing."""

from collections.abc import Callable

from tidegate.sim.reports.summary import Run

REFINING_STEPS = (2 ** (1 / 2), 2 ** (1 / 4), 2 ** (1 / 8))  # the last is 9%
SAME_WITHIN = 0.02


def search_caps(play: Callable[[int], Run], starts: list[int], unlimited: Run) -> dict[int, Run]:
    """The run of each cap that was tried. The best has a tried one on both sides, unless it is 1."""
    runs: dict[int, Run] = {}

    def visit(cap: float) -> None:
        whole = max(1, round(cap))
        if all(abs(whole / tried - 1) > SAME_WITHIN for tried in runs):
            runs[whole] = play(whole)

    def climb(step: float) -> None:
        centre = None
        while centre != best_cap(runs):
            centre = best_cap(runs)
            visit(centre / step)
            visit(centre * step)

    runs.update({cap: play(cap) for cap in starts})
    climb(2)
    # Beyond a dip, a cap too high to hold anything back does as well as no limit.
    while _score(runs[best_cap(runs)]) < _score(unlimited) and max(runs) < unlimited.summary.requests:
        visit(2 * max(runs))
    for step in (2, *REFINING_STEPS):
        climb(step)
    return dict(sorted(runs.items()))


def best_cap(runs: dict[int, Run]) -> int:
    """Of those that serve as much, the one with the least waiting, and then the lowest."""

    def rank(cap: int) -> tuple[float, float, int]:
        score = _score(runs[cap])
        waited_s = sum(result.started_s for result in runs[cap].results) if score else 0.0
        return score, -round(waited_s, 3), -cap

    return max(runs, key=rank)


def mean_in_flight(run: Run) -> float:
    """In the whole fleet, by Little's law."""
    return sum(result.end_s - result.started_s for result in run.results) / run.summary.seconds


def _score(run: Run) -> float:
    return run.summary.judged_tokens_s
