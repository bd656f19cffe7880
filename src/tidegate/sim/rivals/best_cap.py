"""Searches for the fixed cap that serves some traffic best, which is the fair rival for pacing."""

from collections.abc import Callable

from tidegate.sim.reports.summary import Run

REFINING_STEPS = (2 ** (1 / 2), 2 ** (1 / 4), 2 ** (1 / 8))  # the last is 9%


def search_caps(play: Callable[[int], Run], starts: list[int], unlimited: Run) -> dict[int, Run]:
    """The run of each cap that was tried. The best has a tried one on both sides, unless it is 1."""
    runs: dict[int, Run] = {}

    def visit(cap: float) -> None:
        if (whole := max(1, round(cap))) not in runs:
            runs[whole] = play(whole)

    def climb(step: float) -> None:
        centre = None
        while centre != best_cap(runs):
            centre = best_cap(runs)
            visit(centre / step)
            visit(centre * step)

    for cap in starts:
        visit(cap)
    climb(2)
    # Beyond a dip, a cap too high to hold anything back does as well as no limit.
    while _score(runs[best_cap(runs)]) < _score(unlimited) and max(runs) < unlimited.summary.requests:
        visit(2 * max(runs))
    for step in (2, *REFINING_STEPS):
        climb(step)
    return dict(sorted(runs.items()))


def best_cap(runs: dict[int, Run]) -> int:
    """Of equals, the lowest."""
    return max(runs, key=lambda cap: (_score(runs[cap]), -cap))


def mean_in_flight(run: Run) -> float:
    """In the whole fleet, by Little's law."""
    return sum(result.end_s - result.started_s for result in run.results) / run.summary.seconds


def _score(run: Run) -> float:
    return run.summary.judged_tokens_s
