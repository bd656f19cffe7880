"""The report as a table on standard output, and progress on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tidegate.sim.reports.summary import Spread, Summary

MOST_TENANTS = 12
LONGEST_NAME = 60
QUIET_S = 5.0  # between two lines of progress, where there is no terminal to draw a bar on
Line = tuple[str, list[str]]


def sections(summaries: list[Summary]) -> list[list[Line]]:
    """The lines of the table, each with one cell for each run."""

    def line(label: str, cell: Callable[[Summary], str]) -> Line:
        return label, [cell(summary) for summary in summaries]

    endings = sorted({name for summary in summaries for name in summary.endings})
    tenants = busiest_tenants(summaries[0], MOST_TENANTS)
    groups = [
        [
            line("Good tokens/s", lambda s: f"{s.good_tokens_s:,.0f}"),
            line("Good requests/s", lambda s: f"{s.good_requests_s:,.2f}"),
            line("In time", lambda s: f"{s.in_time:.1%}"),
            line("Refused", lambda s: f"{s.refused:.1%}"),
            line("Late or lost", lambda s: f"{s.late_or_lost:.1%}"),
        ],
        [
            line("TTFT ms, p50 / p99", lambda s: spread_cell(s.ttft_ms)),
            line("TPOT ms, p50 / p99", lambda s: spread_cell(s.tpot_ms)),
            line("Refusal ms, p50 / p99", lambda s: spread_cell(s.refusal_ms)),
            line("Prompt tokens cached", lambda s: percent(s.cached)),
        ],
        [
            (f"In time: {name}", [f"{s.tenants[name].in_time:.1%}" for s in summaries])
            for name in (tenants if len(tenants) > 1 else ())
        ],
        [(name, [f"{s.endings.get(name, 0):,}" for s in summaries]) for name in endings],
    ]
    return [group for group in groups if group]


def busiest_tenants(summary: Summary, most: int) -> list[str]:
    return sorted(sorted(summary.tenants, key=lambda name: -summary.tenants[name].requests)[:most])


def printable(name: str) -> str:
    """Names come from traces, and may be long or hold control characters."""
    return (name if name.isprintable() else ascii(name))[:LONGEST_NAME]


def offered(summary: Summary) -> str:
    return (
        f"{summary.requests:,} requests, {summary.offered_requests_s:,.2f} a second "
        f"({summary.offered_tokens_s:,.0f} tokens a second)"
    )


def print_table(summaries: list[Summary], setting: str) -> None:
    names = [summary.name for summary in summaries]
    print_sections(f"{setting}\n{offered(summaries[0])}.", names, sections(summaries))


def print_sections(heading: str, names: list[str], groups: list[list[Line]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(overflow="fold")
    for name in names:
        table.add_column(Text(printable(name)), justify="right", overflow="fold")
    for number, section in enumerate(groups):
        if number:
            table.add_row()
        for label, cells in section:
            table.add_row(Text(printable(label)), *cells)
    console = Console(highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(Text(heading), "", table, sep="\n")


@contextmanager
def progress(label: str, total: int, unit: str = "requests") -> Iterator[Callable[[int], None]]:
    """Yields a function that is told how many more of the total are done."""
    console = Console(stderr=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
    )
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, printed_s = bar.add_task(label, total=total), time.monotonic()

        def advance(count: int) -> None:
            nonlocal printed_s
            bar.advance(task, count)
            if not console.is_terminal and time.monotonic() > printed_s + QUIET_S:
                printed_s = time.monotonic()
                console.print(Text(f"{label}: {bar.tasks[0].completed:,.0f} of {total:,} {unit}"))

        yield advance


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def spread_cell(spread: Spread | None) -> str:
    return "-" if spread is None else f"{spread.p50:,.0f} / {spread.p99:,.0f}"
