"""The report of a trace as one HTML page. Its charts and its table cover the same requests."""

from html import escape
from itertools import cycle
from operator import attrgetter

from tidegate.sim.reports import charts
from tidegate.sim.reports.document import document, figures, section
from tidegate.sim.reports.preface import Preface
from tidegate.sim.reports.summary import COMPLETED, IN_TIME, LATE, Run, Summary, told_endings
from tidegate.sim.reports.terminal import TOKENS_NOTE, busiest_tenants, printable, sections

MOST_BARS = 24
_ENDING_COLOURS = {IN_TIME: "#009e73", COMPLETED: "#56b4e9", LATE: "#e69f00", "cancelled": "#d55e00"}
_OTHER_COLOURS = ("#b8c4cf", "#7d8fa0", "#cc79a7", "#44525f", "#f0e442", "#0072b2")


def render_page(preface: Preface, runs: list[Run], curves: list[list[Summary]], caps: dict[int, Run]) -> str:
    summaries = [run.summary for run in runs]
    which = "in time" if summaries[0].with_target else "completed"
    points = "a run" if curves else "5% of the run"
    parts = [
        section(
            "Served against offered",
            f"Prompt and answer tokens {which}. Each point is {points}.",
            charts.goodput(runs, curves),
        )
    ]
    if caps:
        note = f"Each point is a run of this traffic with another cap, from {min(caps):,} to {max(caps):,}."
        parts.append(section("The search for the best cap", note, charts.cap_search(summaries[0], caps)))
    parts += [
        section(
            "Time to the first token",
            "Of the streams that got one.",
            charts.distribution(runs, "TTFT", attrgetter("first_token_s")),
        ),
        section(
            "Time per output token",
            "The mean gap within each complete stream.",
            charts.distribution(runs, "TPOT", attrgetter("tpot_s")),
        ),
        section(
            "The queue over time",
            "In the gateway and the engines, without those of a warm-up.",
            charts.queue(runs),
        ),
        section("Outcomes by tenant", "Shares of each of the busiest tenants' requests.", _bars(summaries)),
        figures([summary.name for summary in summaries], sections(summaries), TOKENS_NOTE),
    ]
    return document(preface, parts)


def _bars(summaries: list[Summary]) -> str:
    """Not a picture, so that long names wrap."""
    bars = {
        f"{printable(summary.name)}: " * (len(summaries) > 1) + printable(name): told_endings(
            summary.tenants[name]
        )
        for name in busiest_tenants(summaries[0], max(1, MOST_BARS // len(summaries)))
        for summary in summaries
    }
    seen = {ending for counts in bars.values() for ending in counts}
    colours = {ending: colour for ending, colour in _ENDING_COLOURS.items() if ending in seen}
    colours.update(zip(sorted(seen - set(colours)), cycle(_OTHER_COLOURS)))
    key = "".join(f'<span><i style="background:{c}"></i>{escape(name)}</span>' for name, c in colours.items())
    lines = ""
    for label, counts in bars.items():
        parts = "".join(
            f'<i title="{escape(name)}" style="flex:{counts[name]};background:{colour}"></i>'
            for name, colour in colours.items()
            if name in counts
        )
        lines += f'<span>{escape(label)}</span><span class="bar">{parts}</span>'
    return f'<p class="key">{key}</p><div class="bars">{lines}</div>'
