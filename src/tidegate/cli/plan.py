"""`tidegate plan`."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from tidegate.cli import crowds, traffic
from tidegate.config.errors import ConfigError
from tidegate.config.load import load
from tidegate.config.options import ModelOptions, ServerOptions
from tidegate.config.secrets import KEY_FIELDS
from tidegate.config.serve import ServeConfig
from tidegate.config.sources.convert import convert
from tidegate.config.sources.files import read_table
from tidegate.config.sources.flags import add_flags
from tidegate.core.types.numbers import Fraction
from tidegate.sim.agents.crowd import Crowd
from tidegate.sim.agents.plan import CrowdPlanner
from tidegate.sim.agents.simulation import CrowdSimulation
from tidegate.sim.plan import Planner
from tidegate.sim.profile import load_profile
from tidegate.sim.reports.crowd_summary import CrowdSummary, summarize_crowd
from tidegate.sim.reports.crowd_table import counted, print_crowd_table
from tidegate.sim.reports.summary import Summary, summarize
from tidegate.sim.reports.terminal import percent, print_table, progress
from tidegate.sim.results import row_terms
from tidegate.sim.scenario import Scenario
from tidegate.sim.simulation import Simulation
from tidegate.sim.traces.entries import HoldsSessionsError
from tidegate.sim.traces.rows import Row

_ENCODERS = {".toml": msgspec.toml.encode, ".yaml": msgspec.yaml.encode, ".yml": msgspec.yaml.encode}
_EMBEDDED_ONLY = set(ModelOptions.__struct_fields__) - set(ServerOptions.__struct_fields__)


class FoundPlan(NamedTuple):
    engines: int
    answer: str
    figures: dict[str, Any]  # for `--json`
    print_table: Callable[[str], None]  # under this heading


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [TRACE] [flags]"
    parser.add_argument("trace", nargs="?", metavar="TRACE", help=traffic.TRACE_HELP)
    add = traffic.checked_flags(parser, "the question")
    add("--engines", traffic.Engines, "N", "Find the most traffic for this fleet, not the fewest engines.")
    add(
        "--in-time",
        Fraction,
        "SHARE",
        "Of the requests or turns, that must meet the targets. Default: 0.99.",
        default=0.99,
    )
    add("--output", str, "FILE", "Where the configuration goes: TOML or YAML. Default: below the answer.")
    traffic.add_json_flag(parser)
    traffic.add_trace_flags(parser)
    crowds.add_crowd_flags(parser, or_most=True)
    traffic.add_profile_flag(parser)
    add_flags(parser, ServeConfig)


def run(flags: Namespace) -> int:
    traffic.check_output(flags.output, "--output")
    encode = _ENCODERS.get(Path(flags.output or "plan.toml").suffix.lower())
    if encode is None:
        raise ConfigError(f"--output: the name must end in one of {', '.join(_ENCODERS)}.")
    config = load(ServeConfig, flags)
    scenario = Scenario(
        config=config,
        profiles=tuple(map(load_profile, flags.profile)),
        engines=flags.engines or 1,
        patience_s=flags.patience_secs,
        seed=flags.seed,
    )
    rows = _rows_unless_sessions(flags)
    plan = _for_agents(flags, scenario) if rows is None else _for_requests(flags, scenario, rows)
    settings = _settings(flags, config)
    text = f"# {plan.answer}\n{encode(settings).decode()}"
    if flags.json:
        traffic.print_json({"engines": plan.engines, **plan.figures, "config": settings})
    else:
        plan.print_table(f"{plan.answer}\n{replace(scenario, engines=plan.engines).describe()}")
        if flags.output is None:
            print(f"\n{text}", end="")
    if flags.output is not None:
        traffic.write_output(flags.output, text)
    return 0


def _rows_unless_sessions(flags: Namespace) -> list[Row] | None:
    if flags.agents is not None:
        return None
    try:
        rows = traffic.read_rows(flags)
    except HoldsSessionsError:
        if flags.engines and Path(flags.trace).is_file():  # a pipe cannot be read again
            return None
        raise ConfigError(
            f"The trace holds sessions. Give --agents N, or --engines N --agents {crowds.MOST}."
        ) from None
    crowds.refuse_crowd_flags(flags)
    return traffic.at_chosen_rate(rows, flags)


def _for_requests(flags: Namespace, scenario: Scenario, rows: list[Row]) -> FoundPlan:
    _require_target(rows, scenario.config)
    planner = Planner(scenario, rows, flags.in_time, _play)
    engines, speed, summary = planner.most_traffic() if flags.engines else planner.fewest_engines()
    fleet = f"{engines} engines serve" if engines > 1 else "One engine serves"
    answer = (
        f"{fleet} {summary.offered_requests_s:,.2f} requests a second "
        f"({speed:.3g} times this traffic), with {summary.in_time:.1%} in time."
    )
    tried = [{"engines": t.engines, "speed": t.speed, "in_time": t.summary.in_time} for t in planner.trials]
    figures = {"speed": speed, **structs.asdict(summary), "tried": tried}
    return FoundPlan(engines, answer, figures, partial(print_table, [summary]))


def _for_agents(flags: Namespace, scenario: Scenario) -> FoundPlan:
    finds_agents = flags.agents in (None, crowds.MOST)
    if finds_agents != bool(flags.engines):
        raise ConfigError(f"Give --agents N to find the engines, or --engines N --agents {crowds.MOST}.")
    crowd = crowds.read_crowd(flags, 1 if finds_agents else flags.agents)
    _require_target((turn.row for session in crowd.sessions for turn in session), scenario.config)
    crowds.warn_of_free_attention(scenario, crowd)
    planner = CrowdPlanner(scenario, crowd, flags.in_time, _play_crowd)
    engines, summary = planner.most_agents() if finds_agents else planner.fewest_engines()
    fleet = f"{engines} engines carry" if engines > 1 else "One engine carries"
    answer = (
        f"{fleet} {counted(summary.agents, 'agent')}: {summary.turns_min:,.1f} turns a minute, "
        f"with {percent(summary.in_time)} in time.{crowds.describe_sessions(flags)}"
    )
    tried = [
        {"engines": t.engines, "agents": t.summary.agents, "in_time": t.summary.in_time}
        for t in planner.trials
    ]
    figures = {**structs.asdict(summary), "tried": tried}
    return FoundPlan(engines, answer, figures, partial(print_crowd_table, [summary]))


def _require_target(rows: Iterable[Row], config: ServeConfig) -> None:
    terms = (row_terms(row, config) for row in rows)
    if not any(each.ttft_target_s or each.tpot_target_s for each in terms):
        raise ConfigError("A plan needs a target. Give --ttft-slo-ms, --tpot-slo-ms or both.")


def _play_crowd(scenario: Scenario, crowd: Crowd) -> CrowdSummary:
    with progress(scenario.name, int(crowd.duration_s), "seconds") as advance:
        turns = CrowdSimulation(scenario, crowd).run(advance)
    summary = summarize_crowd(scenario.name, crowd, scenario.config, turns).summary
    print(f"{scenario.name}: {percent(summary.in_time)} in time", file=sys.stderr)
    return summary


def _play(scenario: Scenario, rows: list[Row]) -> Summary:
    with progress(scenario.name, len(rows)) as advance:
        summary = summarize(scenario.name, Simulation(scenario, rows).run(advance))
    print(f"{scenario.name}: {summary.in_time:.1%} in time", file=sys.stderr)
    return summary


def _settings(flags: Namespace, config: ServeConfig) -> dict[str, Any]:
    """What was simulated, as it was typed: a key that came from elsewhere is not copied into the file."""
    settings = read_table(flags.config) if flags.config else {}
    for field in structs.fields(ServeConfig):
        for_serve = field.name not in KEY_FIELDS and (config.model or field.name not in _EMBEDDED_ONLY)
        if for_serve and (typed := getattr(flags, field.name, None)) is not None:
            settings[field.name] = convert(typed, field.type, field.name)
    if flags.prefill or flags.decode:
        settings.pop("worker_urls", None)
        settings["workers"] = [
            structs.asdict(structs.replace(worker, api_key=None)) for worker in config.workers
        ]
    return {name: _without_nulls(value) for name, value in settings.items() if value is not None}


def _without_nulls(value: Any) -> Any:
    """TOML has none."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
