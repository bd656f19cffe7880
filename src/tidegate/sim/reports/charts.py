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

from tidegate.sim.reports.summary import Run, Summary, good_tokens, offered_tokens
from tidegate.sim.reports.terminal import printable
from tidegate.sim.results import Result
from tidegate.sim.rivals.best_cap import best_cap

POINTS = 200
WINDOWS = 20
# Okabe and Ito's colours, which readers with any kind of colour vision can tell apart.
RUN_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
GUIDE = "#8896a3"


def goodput(runs: list[Run], curves: list[list[Summary]]) -> str:
    """With `curves`, a line through each run's loads. Without, a dot for each time window of a run."""
    with chart("Offered tokens a second", _served_label(runs[0].summary)) as (axes, svg):
        for index, (run, colour) in enumerate(zip(runs, cycle(RUN_COLOURS))):
            if curves:
                loads = [run.summary, *curves[index]]
                points = sorted((s.judged_offered_tokens_s, s.judged_tokens_s) for s in loads)
            else:
                points = _by_window(run)
            axes.plot(*zip(*points, strict=True), "o-" if curves else "o", color=colour, markersize=4)
        legend(axes, _names(runs))
        axes.set(xlim=(0, None), ylim=(0, axes.get_ylim()[1] * 1.1))
        axes.axline((0, 0), slope=1, color=GUIDE, linestyle=":", linewidth=1)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(EngFormatter(sep=""))
    return svg.getvalue()


def cap_search(ours: Summary, caps: dict[int, Run]) -> str:
    served = {cap: run.summary.judged_tokens_s for cap, run in caps.items()}
    best, colour = best_cap(caps), RUN_COLOURS[2]
    with chart("Cap, in requests on an engine", _served_label(ours)) as (axes, svg):
        axes.axhline(ours.judged_tokens_s, color=RUN_COLOURS[0])
        axes.plot(list(served), list(served.values()), "o-", color=colour, markersize=4)
        axes.plot(best, served[best], "o", color=colour, markersize=10, fillstyle="none")
        legend(axes, [ours.name, "A fixed cap", f"The best: {best:,}"])
        axes.set_xscale("log", base=2)
        axes.set_ylim(0, 1.15 * max(ours.judged_tokens_s, served[best]) or 1)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    return svg.getvalue()


def distribution(runs: list[Run], label: str, seconds_of: Callable[[Result], float | None]) -> str:
    return cumulative(_names(runs), label, [map(seconds_of, run.results) for run in runs])


def cumulative(names: list[str], label: str, times_s: Iterable[Iterable[float | None]]) -> str:
    with chart(f"{label}, ms", "Share at most this slow") as (axes, svg):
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
        axes.set(xlim=(runs[0].warm_up_s, None), ylim=(0, None))
    return svg.getvalue()


def _served_label(summary: Summary) -> str:
    return f"{'Good' if summary.with_target else 'Completed'} tokens a second"


def _by_window(run: Run) -> list[tuple[float, float]]:
    window_s = (max(result.row.arrival_s for result in run.judged) - run.warm_up_s) / WINDOWS or 1.0
    offered: Counter[int] = Counter()
    good: Counter[int] = Counter()
    for result in run.judged:
        window = min(int((result.row.arrival_s - run.warm_up_s) / window_s), WINDOWS - 1)
        offered[window] += offered_tokens(result)
        good[window] += good_tokens(result)
    return [(offered[window] / window_s, good[window] / window_s) for window in offered]


def _names(runs: list[Run]) -> list[str]:
    return [run.summary.name for run in runs]


def legend(axes: Axes, names: list[str]) -> None:
    names = list(map(printable, names))
    axes.lines[0].set_linewidth(3)  # or a rival that does the same would hide it
    axes.legend(
        axes.lines,
        names,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=3,
        frameon=False,
        borderpad=0,
        handlelength=1.4,
        handletextpad=0.5,
        columnspacing=1.2,
    )


@contextmanager
def chart(x_label: str, y_label: str) -> Iterator[tuple[Axes, io.StringIO]]:
    """Yields axes to draw on, and a buffer that afterwards holds the `<svg>` element."""
    matplotlib.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "tidegate", "text.parse_math": False, "font.size": 10}
    )
    figure, svg, document = Figure(figsize=(5.2, 3.1), layout="constrained"), io.StringIO(), io.StringIO()
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6ebf0")
    yield axes, svg
    figure.savefig(document, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg.write("<svg" + document.getvalue().partition("<svg")[2])
