"""The flags that `simulate`, `replay`, `plan` and `fit` share."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, Struct, structs

from tidegate.config.errors import ConfigError
from tidegate.config.sources.convert import convert
from tidegate.core.types.numbers import Count, Positive
from tidegate.sim.profile import DEFAULT_PRESET, preset_names
from tidegate.sim.reports.preface import Preface
from tidegate.sim.reports.summary import Run, Summary, summarize
from tidegate.sim.reports.terminal import heading_of, offered, print_table, printable, progress
from tidegate.sim.scenario import Scenario
from tidegate.sim.simulation import Simulation
from tidegate.sim.traces.entries import TimeUnit
from tidegate.sim.traces.reading import read_trace
from tidegate.sim.traces.rows import Row, requests_per_s, sped_up
from tidegate.sim.traces.stamps import DateOrder, StampFormat

TRACE_HELP = "A public trace, sessions or a request log, gzipped or not; - is standard input."
Engines = Annotated[int, Meta(ge=1, le=10_000)]
NotNegative = Annotated[float, Meta(ge=0)]
Factor = Annotated[float, Meta(ge=1e-6, le=1e9)]


def checked_flags(parser: ArgumentParser, title: str) -> Callable[..., None]:
    """A function that adds flags to a group, whose values are checked as the server's are."""
    group = parser.add_argument_group(title)

    def add(flag: str, annotation: Any, metavar: str, help: str, **shape: Any) -> None:
        group.add_argument(
            flag, type=lambda typed: convert(typed, annotation, flag), metavar=metavar, help=help, **shape
        )

    return add


def add_trace_flags(parser: ArgumentParser) -> None:
    add = checked_flags(parser, "traffic")
    add("--speed", Factor, "X", "Play the trace this many times as fast.")
    add("--rate", Factor, "N", "Play it at this many requests a second, on average.")
    add("--max-requests", Count, "N", "Read only the first rows.")
    add("--time-unit", TimeUnit, "|".join(get_args(TimeUnit)), "Of times that are bare numbers.")
    add("--date-order", DateOrder, "|".join(get_args(DateOrder)), "Of dates such as 01/02/2024.")
    add("--patience-secs", Positive, "S", "Clients hang up after this long without a first token.")


def add_profile_flag(parser: ArgumentParser) -> Callable[..., None]:
    add = checked_flags(parser, "modelled engines")
    presets = ", ".join(preset_names())
    summary = f"Profile files or presets ({presets}); engines take them in turn. Default: {DEFAULT_PRESET}."
    add("--profile", str, "PROFILE", summary, nargs="+", default=[DEFAULT_PRESET])
    add("--seed", int, "N", "Fixes every random choice. Default: 0.", default=0)
    return add


def add_report_flags(parser: ArgumentParser) -> None:
    add = checked_flags(parser, "report")
    add("--warm-up-secs", NotNegative, "S", "Leave the requests of the first seconds out of the figures.")
    add_format_flags(parser)


def add_format_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--html", metavar="FILE", help="Also write a self-contained page with charts.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object, and nothing else.")


def read_rows(flags: Namespace) -> list[Row]:
    if flags.trace is None:
        raise ConfigError("Give a TRACE, or --agents to play generated sessions.")
    return read_trace(flags.trace, flags.max_requests, StampFormat(flags.time_unit, flags.date_order), warn)


def warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def at_chosen_rate(rows: list[Row], flags: Namespace) -> list[Row]:
    if flags.rate is None:
        return sped_up(rows, flags.speed or 1)
    if flags.speed is not None:
        raise ConfigError("--rate: give either this or --speed.")
    if (own_rate := requests_per_s(rows)) is None:
        raise ConfigError("--rate: the trace's requests all arrive at once, so it has no rate to scale.")
    return sped_up(rows, flags.rate / own_rate)


def play(scenario: Scenario, rows: list[Row], warm_up_s: float = 0.0) -> Run:
    with progress(f"Simulating {scenario.name}", len(rows)) as advance:
        results = Simulation(scenario, rows).run(advance)
    return summarize(scenario.name, results, scenario.config, warm_up_s)


def trace_name(flags: Namespace) -> str:
    return "standard input" if flags.trace == "-" else printable(Path(flags.trace).name)


def describe(flags: Namespace, summary: Summary, source: str | None = None) -> str:
    pace = ", at a changed pace" if flags.rate or flags.speed else ""
    return f"{source or f'From {trace_name(flags)}'}{pace}: {offered(summary)}"


def check_warm_up(rows: list[Row], flags: Namespace) -> None:
    if flags.warm_up_secs and flags.warm_up_secs >= rows[-1].arrival_s:
        raise ConfigError(f"--warm-up-secs: every request arrives within the first {flags.warm_up_secs:g} s.")


def require_extra(purpose: str, package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise ConfigError(f'{purpose} needs {package}. In a clone of Tidegate, run: pip install ".[{extra}]"')


def check_output(path: str | None, flag: str) -> None:
    """Before a long run, not after it."""
    if path is not None and (Path(path).is_dir() or not Path(path).parent.is_dir()):
        raise ConfigError(f"{flag}: {path} is no file in a folder that exists.")


def check_report_flags(flags: Namespace) -> None:
    check_output(flags.html, "--html")
    if flags.html is not None:
        require_extra("--html", "matplotlib", "plot")


def write_output(path: str, text: str, secret: bool = False) -> None:
    """A new file that holds a secret is for its owner alone."""
    opener = partial(os.open, mode=0o600 if secret else 0o666)
    try:
        with open(path, "w", encoding="utf-8", opener=opener) as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    print(f"Wrote {path}", file=sys.stderr)


def print_json(value: Any) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def report(
    flags: Namespace,
    preface: Preface,
    runs: list[Run],
    curves: Sequence[list[Summary]] = (),
    caps: Mapping[int, Run] = {},
    **more_json: Any,
) -> None:
    """`curves` hold each run's figures at other loads, and `caps` the runs of a search for the best cap."""
    summaries = [run.summary for run in runs]
    if flags.json:
        print_runs_as_json(summaries, curves, more_json)
    else:
        print_table(summaries, heading_of(preface))
        for at_load in zip(*curves, strict=True) if getattr(flags, "sweep", None) else ():
            print_table(list(at_load), f"\n{offered(at_load[0])}")
    if flags.html is not None:
        from tidegate.sim.reports.page import render_page  # matplotlib is an extra

        write_output(flags.html, render_page(preface, runs, list(curves), dict(caps)))


def print_runs_as_json(summaries: Sequence[Struct], curves: Sequence[Any], more: dict[str, Any]) -> None:
    first, *others = summaries
    optional = {"sweep": curves, "compared": others}
    print_json(structs.asdict(first) | more | {key: value for key, value in optional.items() if value})
