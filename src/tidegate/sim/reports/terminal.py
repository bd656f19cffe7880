"""The report as a table on standard output, and progress on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tidegate.sim.reports.preface import Preface
from tidegate.sim.reports.summary import Spread, Summary, TenantSummary, told_endings

MOST_TENANTS = 12
LONGEST_NAME = 60
QUIET_S = 5.0  # between two lines of progress, where there is no terminal to draw a bar on
TOKENS_NOTE = "Tokens are those of prompts and answers together."
Line = tuple[str, list[str]]


def sections(summaries: list[Summary]) -> list[list[Line]]:
    """The lines of the table, each with one cell for each run."""

    def line(label: str, cell: Callable[[Summary], str]) -> Line:
        return label, [cell(summary) for summary in summaries]

    endings = [told_endings(summary) for summary in summaries]
    tenants = busiest_tenants(summaries[0], MOST_TENANTS)
    groups = [
        [line(label, cell) for label, cell in _leading_cells(summaries).items()],
        [
            line("TTFT ms, p50 / p99", lambda s: spread_cell(s.ttft_ms)),
            line("TPOT ms, p50 / p99", lambda s: spread_cell(s.tpot_ms)),
            line("Refusal ms, p50 / p99", lambda s: spread_cell(s.refusal_ms)),
            line("Prompt tokens cached", lambda s: percent(s.cached)),
        ],
        [_tenant_line(name, [s.tenants[name] for s in summaries]) for name in tenants if len(tenants) > 1],
        [(name, [f"{own.get(name, 0):,}" for own in endings]) for name in sorted(set().union(*endings))],
    ]
    return [group for group in groups if group]


def _leading_cells(summaries: list[Summary]) -> dict[str, Callable[[Summary], str]]:
    """Only a request with a target is called good or in time."""
    if not any(summary.with_target for summary in summaries):
        return {
            "Completed tokens/s": lambda s: f"{s.good_tokens_s:,.0f}",
            "Completed requests/s": lambda s: f"{s.good_requests_s:,.2f}",
            "Completed": lambda s: percent(s.in_time),
            "Refused": lambda s: percent(s.refused),
            "Lost": lambda s: percent(s.late_or_lost),
        }
    if not any(summary.without_target for summary in summaries):
        return {
            "Good tokens/s": lambda s: f"{s.good_tokens_s:,.0f}",
            "Good requests/s": lambda s: f"{s.good_requests_s:,.2f}",
            "In time": lambda s: percent(s.in_time),
            "Refused": lambda s: percent(s.refused),
            "Late or lost": lambda s: percent(s.late_or_lost),
        }
    return {
        "With a target: good tokens/s": lambda s: f"{s.judged_tokens_s:,.0f}" if s.with_target else "-",
        "With a target: in time": lambda s: percent(s.in_time if s.with_target else None),
        "With a target: refused": lambda s: percent(s.refused if s.with_target else None),
        "With a target: late or lost": lambda s: percent(s.late_or_lost if s.with_target else None),
        "Without a target: completed": lambda s: percent(
            s.completed_without_target / s.without_target if s.without_target else None
        ),
    }


def _tenant_line(name: str, runs: list[TenantSummary]) -> Line:
    if not any(run.with_target for run in runs):
        return f"Completed: {name}", [percent(run.in_time) for run in runs]
    return f"In time: {name}", [percent(run.in_time if run.with_target else None) for run in runs]


def busiest_tenants(summary: Summary, most: int) -> list[str]:
    return sorted(sorted(summary.tenants, key=lambda name: -summary.tenants[name].requests)[:most])


def printable(name: str) -> str:
    """Names come from traces, and may be long or hold control characters."""
    return (name if name.isprintable() else ascii(name))[:LONGEST_NAME]


def offered(summary: Summary) -> str:
    covered = summary.with_target + summary.without_target
    left_out = f" A warm-up of {summary.requests - covered:,} more is left out." * (
        covered < summary.requests
    )
    return (
        f"{covered:,} requests, {summary.offered_requests_s:,.2f} a second, "
        f"with {summary.offered_tokens_s:,.0f} prompt and answer tokens a second.{left_out}"
    )


def heading_of(preface: Preface) -> str:
    result = f"{preface.result}\n{preface.detail}".strip()
    return f"{result}\n\n{preface.traffic}\n{preface.setting}"


def print_table(summaries: list[Summary], heading: str) -> None:
    print_sections(heading, [summary.name for summary in summaries], sections(summaries))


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
    console.print(Text(heading), soft_wrap=True)
    console.print("", table, sep="\n")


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
