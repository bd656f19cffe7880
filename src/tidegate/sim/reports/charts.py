"""The report's charts, as SVG."""

import io
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, cycle

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter, StrMethodFormatter

from tidegate.sim.reports.summary import IN_TIME, LATE, Run, Summary, good_tokens, offered_tokens
from tidegate.sim.reports.terminal import busiest_tenants, printable
from tidegate.sim.results import Result

POINTS = 200
WINDOWS = 20
MOST_BARS = 24
# Okabe and Ito's colours, which readers with any kind of colour vision can tell apart.
RUN_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_ENDING_COLOURS = {IN_TIME: "#009e73", LATE: "#e69f00", "cancelled": "#d55e00"}
_OTHER_ENDINGS = ("#b8c4cf", "#7d8fa0", "#56b4e9", "#cc79a7", "#44525f", "#f0e442")
_GUIDE = "#8896a3"


def goodput(runs: list[Run], curves: list[list[Summary]]) -> str:
    """With `curves`, a line through each run's loads. Without, a dot for each time window of a run."""
    with chart("Offered tokens a second", "Good tokens a second") as (axes, svg):
        for index, (run, colour) in enumerate(zip(runs, cycle(RUN_COLOURS))):
            if curves:
                points = sorted((s.offered_tokens_s, s.good_tokens_s) for s in [run.summary, *curves[index]])
            else:
                points = _by_window(run.results)
            axes.plot(*zip(*points, strict=True), "o-" if curves else "o", color=colour, markersize=4)
        legend(axes, _names(runs))
        axes.set(xlim=(0, None), ylim=(0, axes.get_ylim()[1] * 1.1))
        axes.axline((0, 0), slope=1, color=_GUIDE, linestyle=":", linewidth=1)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(EngFormatter(sep=""))
    return svg.getvalue()


def distribution(runs: list[Run], label: str, seconds_of: Callable[[Result], float | None]) -> str:
    return cumulative(_names(runs), label, [map(seconds_of, run.results) for run in runs])


def cumulative(names: list[str], label: str, times_s: Iterable[Iterable[float | None]]) -> str:
    with chart(f"{label}, ms", "Share of answers at most this slow") as (axes, svg):
        for own_s, colour in zip(times_s, cycle(RUN_COLOURS)):
            known = sorted(seconds * 1000 for seconds in own_s if seconds)
            ranks = range(POINTS + 1) if known else ()
            values = [known[(len(known) - 1) * rank // POINTS] for rank in ranks]
            axes.plot(values, [rank / POINTS for rank in ranks], color=colour)
        legend(axes, names)
        axes.set(xscale="log", ylim=(0, 1.01))
        least, most = axes.dataLim.intervalx if axes.dataLim.x1 > axes.dataLim.x0 else axes.get_xlim()
        axes.set_xlim(10 ** math.floor(math.log10(least)), 10 ** math.ceil(math.log10(most)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return svg.getvalue()


def queue(runs: list[Run]) -> str:
    with chart("Seconds", "Requests not yet started") as (axes, svg):
        last_s = max(result.row.arrival_s + result.started_s for run in runs for result in run.results)
        step_s = (last_s or 1) / POINTS
        for run, colour in zip(runs, cycle(RUN_COLOURS)):
            changes = [0] * (POINTS + 2)
            for result in run.results:
                changes[math.ceil(result.row.arrival_s / step_s)] += 1
                changes[math.ceil((result.row.arrival_s + result.started_s) / step_s)] -= 1
            axes.plot(
                [index * step_s for index in range(len(changes))], list(accumulate(changes)), color=colour
            )
        legend(axes, _names(runs))
        axes.set(xlim=(0, None), ylim=(0, None))
    return svg.getvalue()


def endings(runs: list[Run]) -> str:
    tenants = busiest_tenants(runs[0].summary, max(1, MOST_BARS // len(runs)))
    bars = {
        printable(f"{run.summary.name}: {name}" if len(runs) > 1 else name): run.summary.tenants[name]
        for run in runs
        for name in tenants
    }
    names = sorted({name for bar in bars.values() for name in bar.endings}, key=lambda n: (n != IN_TIME, n))
    with chart("Share of the tenant's requests", "", size=(11, 1.4 + 0.26 * len(bars))) as (axes, svg):
        lefts, others, drawn = [0.0] * len(bars), cycle(_OTHER_ENDINGS), []
        for name in names:
            shares = [bar.endings.get(name, 0) / bar.requests for bar in bars.values()]
            colour = _ENDING_COLOURS.get(name) or next(others)
            drawn.append(axes.barh(range(len(bars)), shares, left=lefts, color=colour))
            lefts = [left + share for left, share in zip(lefts, shares, strict=True)]
        axes.legend(
            drawn, list(map(printable, names)), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
        )
        axes.set_yticks(range(len(bars)), list(bars))
        axes.set(xlim=(0, 1), ylim=(len(bars) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(False)
    return svg.getvalue()


def _by_window(results: list[Result]) -> list[tuple[float, float]]:
    window_s = max(result.row.arrival_s for result in results) / WINDOWS or 1.0
    offered: Counter[int] = Counter()
    good: Counter[int] = Counter()
    for result in results:
        window = min(int(result.row.arrival_s / window_s), WINDOWS - 1)
        offered[window] += offered_tokens(result)
        good[window] += good_tokens(result)
    return [(offered[window] / window_s, good[window] / window_s) for window in offered]


def _names(runs: list[Run]) -> list[str]:
    return [run.summary.name for run in runs]


def legend(axes: Axes, names: list[str]) -> None:
    names = list(map(printable, names))
    axes.legend(
        axes.lines, names, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, borderpad=0
    )


@contextmanager
def chart(
    x_label: str, y_label: str, size: tuple[float, float] = (5.4, 3.3)
) -> Iterator[tuple[Axes, io.StringIO]]:
    """Yields axes to draw on, and a buffer that afterwards holds the `<svg>` element."""
    matplotlib.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "tidegate", "text.parse_math": False, "font.size": 9}
    )
    figure, svg, document = Figure(figsize=size, layout="constrained"), io.StringIO(), io.StringIO()
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6ebf0")
    yield axes, svg
    figure.savefig(document, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg.write("<svg" + document.getvalue().partition("<svg")[2])
