"""`tidegate plan`."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from tidegate.cli import traffic
from tidegate.config.convert import convert
from tidegate.config.errors import ConfigError
from tidegate.config.files import read_table
from tidegate.config.flags import add_flags
from tidegate.config.load import load
from tidegate.config.options import ModelOptions, ServerOptions
from tidegate.config.secrets import KEY_FIELDS
from tidegate.config.serve import ServeConfig
from tidegate.core.types.numbers import Fraction
from tidegate.sim.plan import Planner
from tidegate.sim.profile import load_profile
from tidegate.sim.reports.summary import Summary, summarize
from tidegate.sim.reports.terminal import print_table, progress
from tidegate.sim.results import row_terms
from tidegate.sim.scenario import Scenario
from tidegate.sim.simulation import Simulation
from tidegate.sim.traces.rows import Row

_ENCODERS = {".toml": msgspec.toml.encode, ".yaml": msgspec.yaml.encode, ".yml": msgspec.yaml.encode}
_EMBEDDED_ONLY = set(ModelOptions.__struct_fields__) - set(ServerOptions.__struct_fields__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s TRACE [flags]"
    parser.add_argument("trace", metavar="TRACE", help=traffic.TRACE_HELP)
    add = traffic.checked_flags(parser, "the question")
    add("--engines", traffic.Engines, "N", "Find the most traffic for this fleet, not the fewest engines.")
    add(
        "--in-time",
        Fraction,
        "SHARE",
        "Of the requests, that must meet the targets. Default: 0.99.",
        default=0.99,
    )
    add("--output", str, "FILE", "Where the configuration goes: TOML or YAML. Default: below the answer.")
    traffic.add_json_flag(parser)
    traffic.add_trace_flags(parser)
    traffic.add_profile_flag(parser)
    add_flags(parser, ServeConfig)


def run(flags: Namespace) -> int:
    traffic.check_output(flags.output, "--output")
    encode = _ENCODERS.get(Path(flags.output or "plan.toml").suffix.lower())
    if encode is None:
        raise ConfigError(f"--output: the name must end in one of {', '.join(_ENCODERS)}.")
    config = load(ServeConfig, flags)
    rows = traffic.at_chosen_rate(traffic.read_rows(flags), flags)
    terms = (row_terms(row, config) for row in rows)
    if not any(each.ttft_target_s or each.tpot_target_s for each in terms):
        raise ConfigError("A plan needs a target. Give --ttft-slo-ms, --tpot-slo-ms or both.")
    profiles = tuple(map(load_profile, flags.profile))
    scenario = Scenario(
        config=config,
        profiles=profiles,
        engines=flags.engines or 1,
        patience_s=flags.patience_secs,
        seed=flags.seed,
    )
    planner = Planner(scenario, rows, flags.in_time, _play)
    engines, speed, summary = planner.most_traffic() if flags.engines else planner.fewest_engines()
    fleet = f"{engines} engines serve" if engines > 1 else "One engine serves"
    answer = (
        f"{fleet} {summary.offered_requests_s:,.2f} requests a second "
        f"({speed:.3g} times this traffic), with {summary.in_time:.1%} in time."
    )
    settings = _settings(flags, config)
    text = f"# {answer}\n{encode(settings).decode()}"
    if flags.json:
        tried = [
            {"engines": t.engines, "speed": t.speed, "in_time": t.summary.in_time} for t in planner.trials
        ]
        traffic.print_json(
            {
                "engines": engines,
                "speed": speed,
                **structs.asdict(summary),
                "tried": tried,
                "config": settings,
            }
        )
    else:
        print_table([summary], f"{answer}\n{replace(scenario, engines=engines).describe()}")
        if flags.output is None:
            print(f"\n{text}", end="")
    if flags.output is not None:
        traffic.write_output(flags.output, text)
    return 0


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
