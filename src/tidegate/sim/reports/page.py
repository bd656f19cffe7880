"""The report as one HTML page that needs no script and fetches nothing."""

from html import escape
from operator import attrgetter

from tidegate.sim.reports import charts
from tidegate.sim.reports.summary import Run, Summary
from tidegate.sim.reports.terminal import Line, offered, sections

_STYLE = """
body { margin: 0 auto; padding: 1.5rem; max-width: 72rem; font: 15px/1.45 system-ui, sans-serif;
       color: #1c2833; background: #fff }
h1 { margin: 0; font-size: 1.5rem }
h2 { margin: 0; font-size: 1.05rem }
p { margin: .15rem 0 .4rem; color: #566573 }
main { display: grid; grid-template-columns: 1fr 1fr; gap: 1.25rem 2rem; margin-top: 1.25rem }
section { min-width: 0; overflow-x: auto }
.wide { grid-column: 1 / -1 }
svg { width: 100%; height: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: right }
tbody { border-top: 1px solid #d5dde4 }
tbody th { text-align: left; font-weight: normal }
@media (max-width: 48rem) { main { grid-template-columns: 1fr } }
"""


def render_page(runs: list[Run], setting: str, curves: list[list[Summary]]) -> str:
    points = "Each point is a run at another load." if curves else "Each point is 5% of the run."
    summaries = [run.summary for run in runs]
    parts = [
        section(
            "Goodput against offered load",
            f"Tokens of answers in time. {points}",
            charts.goodput(runs, curves),
        ),
        section("The queue over time", "In the gateway, and inside the engines.", charts.queue(runs)),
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
        section("Outcomes by tenant and reason", "Of the busiest tenants.", charts.endings(runs), "wide"),
        section("Figures", "", table([summary.name for summary in summaries], sections(summaries)), "wide"),
    ]
    return document(setting, offered(summaries[0]), parts)


def document(setting: str, load: str, parts: list[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Tidegate report</title><style>{_STYLE}</style></head><body><h1>Tidegate report</h1>"
        f"<p>{escape(setting)}<br>{load}.</p><main>{''.join(parts)}</main></body></html>\n"
    )


def section(title: str, note: str, content: str, kind: str = "half") -> str:
    return f'\n<section class="{kind}"><h2>{title}</h2><p>{note}</p>{content}</section>'


def table(names: list[str], groups: list[list[Line]]) -> str:
    head = "".join(f'<th scope="col">{escape(name)}</th>' for name in names)
    bodies = ""
    for lines in groups:
        rows = (f'<tr><th scope="row">{escape(label)}<td>{"<td>".join(cells)}' for label, cells in lines)
        bodies += f"<tbody>{''.join(rows)}</tbody>"
    return f"<table><thead><tr><td>{head}</thead>{bodies}</table>"
