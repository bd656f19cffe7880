"""`tidegate simulate`."""

import sys
import traceback
from argparse import ArgumentParser, Namespace
from random import Random

from tidegate.cli import traffic
from tidegate.config.errors import ConfigError
from tidegate.config.flags import add_flags
from tidegate.config.load import load
from tidegate.config.serve import ServeConfig
from tidegate.sim.chaos import ChaosError, run_chaos
from tidegate.sim.faults import parse_fault
from tidegate.sim.profile import load_profile
from tidegate.sim.reports.summary import Run, summarize
from tidegate.sim.reports.terminal import progress
from tidegate.sim.rivals import USUAL_RIVALS, rival
from tidegate.sim.scenario import Scenario, default_engines
from tidegate.sim.simulation import Simulation
from tidegate.sim.traces.rows import Row, sped_up
from tidegate.sim.traces.synthetic import chat_traffic

PAGE_LOADS = (0.125, 0.25, 0.35, 0.5, 1.5)
# Without a trace: about three times what two engines of the default profile can serve.
DEMO_RATE, DEMO_SECONDS = 40.0, 50.0
DEMO_FLAGS = {"engines": 2, "patience_secs": 10.0, "warm_up_secs": 10.0, "compare": list(USUAL_RIVALS)}
DEMO_TTFT_MS, DEMO_TPOT_MS = 2000.0, 100.0


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [TRACE] [flags]"
    help = f"{traffic.TRACE_HELP} Without one, an overload is generated."
    parser.add_argument("trace", nargs="?", metavar="TRACE", help=help)
    traffic.add_trace_flags(parser)
    add = traffic.add_profile_flag(parser)
    add("--engines", traffic.Engines, "N", "Default: the configuration's workers, or one for each profile.")
    help = "stall, die, mute or busy, as in die:0@30+10: engine 0 dies at 30 s, for 10 s."
    add("--fault", str, "KIND:ENGINE@START[+S]", help, nargs="+", action="extend", default=[])
    add = traffic.checked_flags(parser, "further runs")
    help = f"no-limit, cap=N, KEY=VALUE[,...] or a configuration file. Alone: {' '.join(USUAL_RIVALS)}."
    add("--compare", str, "OTHER", help, nargs="*", action="extend")
    help = f"Repeat at these multiples of the load. With --html: {' '.join(map(str, PAGE_LOADS))}."
    add("--sweep", traffic.Factor, "X", help, nargs="*")
    traffic.add_report_flags(parser)
    help = "Check the core under the random settings, traffic and faults of --seed."
    parser.add_argument("--chaos", action="store_true", help=help)
    add_flags(parser, ServeConfig)


def run(flags: Namespace) -> int:
    traffic.check_report_flags(flags)
    if flags.chaos:
        return _chaos(flags)
    config = load(ServeConfig, flags)
    rows = traffic.read_rows(flags) if flags.trace else _demo(flags, config)
    rows = traffic.at_chosen_rate(rows, flags)
    traffic.check_warm_up(rows, flags)
    profiles = tuple(map(load_profile, flags.profile))
    base = Scenario(
        config=config,
        profiles=profiles,
        engines=flags.engines or default_engines(config, profiles),
        faults=tuple(map(parse_fault, flags.fault)),
        patience_s=flags.patience_secs,
        seed=flags.seed,
    )
    rivals = () if flags.compare is None else flags.compare or USUAL_RIVALS
    scenarios = [base, *(rival(base, name) for name in dict.fromkeys(rivals))]
    loads = sorted({*(PAGE_LOADS if flags.html and flags.sweep is None else flags.sweep or ())} - {1})
    with progress("Simulating", len(rows) * len(scenarios) * (1 + len(loads))) as advance:

        def play(scenario: Scenario, load: float) -> Run:
            results = Simulation(scenario, sped_up(rows, load)).run(advance)
            return Run(summarize(scenario.name, results, (flags.warm_up_secs or 0) / load), results)

        runs = [play(scenario, 1) for scenario in scenarios]
        curves = [[play(scenario, load).summary for load in loads] for scenario in scenarios] if loads else []
    traffic.report(flags, runs, base.describe(), curves, **({"sweep": curves} if curves else {}))
    return 0


def _demo(flags: Namespace, config: ServeConfig) -> list[Row]:
    for name, value in DEMO_FLAGS.items():
        if getattr(flags, name) is None:
            setattr(flags, name, value)
    config.ttft_slo_ms = config.ttft_slo_ms or DEMO_TTFT_MS
    config.tpot_slo_ms = config.tpot_slo_ms or DEMO_TPOT_MS
    return chat_traffic(DEMO_RATE, DEMO_SECONDS, Random(flags.seed))[: flags.max_requests]


def _chaos(flags: Namespace) -> int:
    if flags.trace is not None:
        raise ConfigError("--chaos makes its own traffic, and takes no TRACE.")
    try:
        results = run_chaos(flags.seed)
    except ChaosError as error:
        traceback.print_exception(error.__cause__)
        print(error, file=sys.stderr)
        return 1
    setting = "The books balanced after every event, and the healed fleet drained."
    traffic.report(flags, [Run(summarize(f"seed {flags.seed}", results), results)], setting, [])
    return 0
