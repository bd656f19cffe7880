"""Tidegate, HAProxy at the right cap, and no limit, in front of llama-server and Ollama.

It measures each engine, derives two targets, and plays the same arrivals through each front. Tidegate is told
only the targets. HAProxy's cap is the engine's slots, and its queue timeout half the first-token target.
The defaults take about 12 minutes, and need two idle cores.
"""

import argparse
import asyncio
import json
import signal
import sys
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.real_engines.calibration import measure_speed
from benchmarks.real_engines.comparison import Schedule, compare
from benchmarks.real_engines.engines import ENGINES, Engine
from benchmarks.real_engines.programs import require
from benchmarks.real_engines.report import EngineResult, Report, show

PROGRAMS = [engine.program for engine in ENGINES]
MODES = ["streamed", "whole"]
MODEL_LAYERS = 30


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_engines", description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=PROGRAMS, default=PROGRAMS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument(
        "--loads", nargs="+", type=float, default=[0.6, 3], help="as multiples of the capacity"
    )
    parser.add_argument("--seconds", type=float, default=24, help="of each run, after its warm-up")
    parser.add_argument("--rounds", type=int, default=1, help="of every run, each with other arrivals")
    parser.add_argument("--layers", type=int, help="of the model to keep. Default: a few, by engine")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    flags = parser.parse_args()
    if min(*flags.loads, flags.seconds, flags.rounds) <= 0:
        parser.error("--loads, --seconds and --rounds must be above 0")
    if flags.layers is not None and not 1 <= flags.layers <= MODEL_LAYERS:
        parser.error(f"--layers must be from 1 to {MODEL_LAYERS}")
    return flags


def run_engine(engine: Engine, schedule: Schedule, modes: list[str], loads: list[float]) -> EngineResult:
    print(engine.program, file=sys.stderr)
    with engine.start() as server:
        speed = asyncio.run(measure_speed(server.url))
    comparisons = [
        compare(engine, speed, mode == "streamed", load, schedule) for mode in modes for load in loads
    ]
    return EngineResult(engine.program, server.version, engine.layers, speed, speed.targets(), comparisons)


def main() -> None:
    flags = parse_flags()
    require([*flags.engines, "llama-quantize", "haproxy"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the servers end too
    engines = [
        replace(engine, layers=flags.layers or engine.layers)
        for engine in ENGINES
        if engine.program in flags.engines
    ]
    schedule = Schedule(flags.seconds, flags.rounds, flags.seed)
    report = Report(schedule, [run_engine(engine, schedule, flags.modes, flags.loads) for engine in engines])
    show(report)
    if flags.json:
        flags.json.write_text(json.dumps(asdict(report), indent=2) + "\n")


if __name__ == "__main__":
    main()
