"""A plan as one HTML page: how the share in time changes around its answer."""

from matplotlib.ticker import MaxNLocator, PercentFormatter

from tidegate.sim.plan import Curve, Neighbourhood
from tidegate.sim.reports import charts
from tidegate.sim.reports.document import document, figures, section
from tidegate.sim.reports.preface import Preface
from tidegate.sim.reports.terminal import Line


def render_plan_page(preface: Preface, around: Neighbourhood, goal: float, lines: list[list[Line]]) -> str:
    parts = [
        section(
            "In time against engines",
            "Each point is a run at the plan's load.",
            _chart(around.by_engines, "Engines", goal, around.engines),
        ),
        section(
            "In time against load",
            "Each point is a run on the plan's fleet.",
            _chart(around.by_load, around.load_unit, goal, around.load),
        ),
        figures(["The plan"], lines, kind="half"),
    ]
    return document(preface, parts, last_kind="half")


def _chart(curve: Curve, x_label: str, goal: float, chosen: float) -> str:
    with charts.chart(x_label, "In time, of those with a target") as (axes, svg):
        axes.plot(*zip(*sorted(curve.items()), strict=True), "o-", color=charts.RUN_COLOURS[0], markersize=4)
        axes.plot(chosen, curve[chosen], "o", color=charts.RUN_COLOURS[1], markersize=10, fillstyle="none")
        axes.axhline(goal, color=charts.GUIDE, linestyle=":", linewidth=1)
        charts.legend(axes, ["Simulated", "The plan", f"The goal, {goal * 100:g}%"])
        axes.set(xlim=(0, None), ylim=(0, 1.05))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return svg.getvalue()
