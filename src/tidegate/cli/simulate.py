"""`tidegate simulate`."""

import sys
import traceback
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from random import Random

from tidegate.cli import crowds, traffic
from tidegate.config.errors import ConfigError
from tidegate.config.load import load
from tidegate.config.serve import ServeConfig
from tidegate.config.sources.flags import add_flags
from tidegate.sim.agents.crowd import MOST_AGENTS
from tidegate.sim.agents.simulation import CrowdSimulation
from tidegate.sim.chaos import ChaosError, run_chaos
from tidegate.sim.faults import parse_fault
from tidegate.sim.profile import load_profile
from tidegate.sim.reports.crowd_summary import CrowdRun, summarize_crowd
from tidegate.sim.reports.summary import Run, summarize
from tidegate.sim.reports.terminal import progress
from tidegate.sim.rivals import STICKY, USUAL_RIVALS, USUAL_SESSION_RIVALS, rival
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
    crowds.add_crowd_flags(parser)
    add = traffic.add_profile_flag(parser)
    add("--engines", traffic.Engines, "N", "Default: the configuration's workers, or one for each profile.")
    help = "stall, die, mute or busy, as in die:0@30+10: engine 0 dies at 30 s, for 10 s."
    add("--fault", str, "KIND:ENGINE@START[+S]", help, nargs="+", action="extend", default=[])
    add = traffic.checked_flags(parser, "further runs")
    help = (
        f"no-limit, cap=N, sticky, KEY=VALUE[,...] or a configuration file. Alone: {' '.join(USUAL_RIVALS)}, "
        f"or with --agents {' '.join(USUAL_SESSION_RIVALS)}."
    )
    add("--compare", str, "OTHER", help, nargs="*", action="extend")
    help = f"Repeat at these multiples of the load. With --html: {' '.join(map(str, PAGE_LOADS))}."
    add("--sweep", traffic.Factor, "X", help, nargs="*")
    traffic.add_report_flags(parser)
    help = "Check the core under the random settings, traffic and faults of --seed."
    parser.add_argument("--chaos", action="store_true", help=help)
    add_flags(parser, ServeConfig)


def run(flags: Namespace) -> int:
    traffic.check_report_flags(flags)
    if flags.agents is not None and not flags.chaos:
        return _crowd(flags)
    crowds.refuse_crowd_flags(flags)
    if STICKY in (flags.compare or ()):
        raise ConfigError(f"--compare {STICKY} needs --agents, since only their requests have sessions.")
    if flags.chaos:
        return _chaos(flags)
    config = load(ServeConfig, flags)
    rows = traffic.read_rows(flags) if flags.trace else _demo(flags, config)
    rows = traffic.at_chosen_rate(rows, flags)
    traffic.check_warm_up(rows, flags)
    scenarios = _scenarios(flags, config, USUAL_RIVALS)
    loads = sorted({*(PAGE_LOADS if flags.html and flags.sweep is None else flags.sweep or ())} - {1})
    with progress("Simulating", len(rows) * len(scenarios) * (1 + len(loads))) as advance:

        def play(scenario: Scenario, load: float) -> Run:
            results = Simulation(scenario, sped_up(rows, load)).run(advance)
            return Run(summarize(scenario.name, results, (flags.warm_up_secs or 0) / load), results)

        runs = [play(scenario, 1) for scenario in scenarios]
        curves = [[play(scenario, load).summary for load in loads] for scenario in scenarios] if loads else []
    traffic.report(flags, runs, scenarios[0].describe(), curves, **({"sweep": curves} if curves else {}))
    return 0


def _crowd(flags: Namespace) -> int:
    scenarios = _scenarios(flags, load(ServeConfig, flags), USUAL_SESSION_RIVALS)
    crowd = crowds.read_crowd(flags, flags.agents)
    crowds.warn_of_free_attention(scenarios[0], crowd)
    sizes = sorted({max(1, round(crowd.agents * load)) for load in flags.sweep or ()} - {crowd.agents})
    if sizes and sizes[-1] > MOST_AGENTS:
        raise ConfigError(f"--sweep: a crowd has at most {MOST_AGENTS:,} agents.")
    total_s = int(crowd.duration_s) * len(scenarios) * (1 + len(sizes))
    with progress("Simulating", total_s, "seconds") as advance:

        def play(scenario: Scenario, agents: int) -> CrowdRun:
            sized = replace(crowd, agents=agents)
            turns = CrowdSimulation(scenario, sized).run(advance)
            return summarize_crowd(scenario.name, sized, scenario.config, turns)

        runs = [play(scenario, crowd.agents) for scenario in scenarios]
        curves = [[play(scenario, size).summary for size in sizes] for scenario in scenarios] if sizes else []
    crowds.report(flags, runs, scenarios[0].describe(), curves, **({"sweep": curves} if curves else {}))
    return 0


def _scenarios(flags: Namespace, config: ServeConfig, usual_rivals: tuple[str, ...]) -> list[Scenario]:
    """The one that the flags describe, and then its rivals."""
    profiles = tuple(map(load_profile, flags.profile))
    base = Scenario(
        config=config,
        profiles=profiles,
        engines=flags.engines or default_engines(config, profiles),
        faults=tuple(map(parse_fault, flags.fault)),
        patience_s=flags.patience_secs,
        seed=flags.seed,
    )
    rivals = () if flags.compare is None else flags.compare or usual_rivals
    return [base, *(rival(base, name) for name in dict.fromkeys(rivals))]


def _demo(flags: Namespace, config: ServeConfig) -> list[Row]:
    for name, value in DEMO_FLAGS.items():
        if getattr(flags, name) is None:
            setattr(flags, name, value)
    config.ttft_slo_ms = config.ttft_slo_ms or DEMO_TTFT_MS
    config.tpot_slo_ms = config.tpot_slo_ms or DEMO_TPOT_MS
    return chat_traffic(DEMO_RATE, DEMO_SECONDS, Random(flags.seed))[: flags.max_requests]


def _chaos(flags: Namespace) -> int:
    if flags.trace is not None or flags.agents is not None:
        raise ConfigError("--chaos makes its own traffic, and takes no TRACE and no --agents.")
    try:
        results = run_chaos(flags.seed)
    except ChaosError as error:
        traceback.print_exception(error.__cause__)
        print(error, file=sys.stderr)
        return 1
    setting = "The books balanced after every event, and the healed fleet drained."
    traffic.report(flags, [Run(summarize(f"seed {flags.seed}", results), results)], setting, [])
    return 0
