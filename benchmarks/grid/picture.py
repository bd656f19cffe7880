"""The grid as one picture: each cell by its load and its result, with the seeds of those that lose."""

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from benchmarks.grid.verdict import FITS_IN_TIME, LEAST_RATIO, MOST_SHORTFALL, WORST_RATIO, Verdict

MARKERS = {
    "both": ("o", "Streams and reports"),
    "streams": ("^", "Streams alone"),
    "reports": ("s", "Reports alone"),
    "neither": ("D", "Neither"),
}
PASSES, LOSES = "#2b7bba", "#d1372b"
RATIO_TICKS = (0.25, 0.5, 0.8, 1, 1.5, 2, 4)  # a result beyond them is drawn at the edge


def draw_picture(verdicts: Sequence[Verdict], path: Path) -> None:
    figure = Figure(figsize=(12, 6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(1, 2))
    fitting, others = [each for each in verdicts if each.fits], [each for each in verdicts if not each.fits]

    _plot(left, fitting, lambda each: -100 * each.shortfall, 0, [-100 * MOST_SHORTFALL])
    left.set_title(f"No limit has {FITS_IN_TIME:.0%} in time: {len(fitting)} cells")
    left.set_ylabel("Requests in time: points above no limit")

    low, *_, high = RATIO_TICKS
    _plot(right, others, lambda each: min(max(each.ratio, low), high), 1, [LEAST_RATIO, WORST_RATIO])
    right.set_title(f"The other {len(others)} cells")
    right.set_ylabel("Good tokens: times the best cap's")
    limits = right.get_ylim()
    right.set_yscale("log")
    right.set_yticks(RATIO_TICKS, [f"≤ {low:g}", *(f"{tick:g}" for tick in RATIO_TICKS[1:-1]), f"≥ {high:g}"])
    right.set_ylim(max(limits[0], low * 0.95), limits[1])
    right.yaxis.set_minor_locator(NullLocator())

    keys = [Line2D([], [], ls="", marker=shape, color=PASSES, label=name) for shape, name in MARKERS.values()]
    keys.append(Line2D([], [], ls="", marker="o", color=LOSES, label="Loses, with its seed"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=110)


def _plot(
    axes: Axes, verdicts: list[Verdict], height: Callable[[Verdict], float], par: float, bars: list[float]
) -> None:
    axes.axhline(par, color="0.3", linewidth=0.8)
    for bar in bars:
        axes.axhline(bar, color=LOSES, linewidth=0.8, linestyle=":")
    for each in verdicts:
        point = each.cell.load, height(each)
        axes.plot(*point, MARKERS[each.cell.signals][0], color=LOSES if each.loses else PASSES, alpha=0.75)
        if each.loses:
            axes.annotate(str(each.cell.seed), point, (5, -3), textcoords="offset points", fontsize=7)
    axes.set_xscale("log")
    axes.set_xticks((0.5, 1, 2, 3, 5), ("0.5", "1", "2", "3", "5"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("Load: times capacity")
    axes.spines[["top", "right"]].set_visible(False)
