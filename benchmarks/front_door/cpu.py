"""CPU a request with aliases, fallbacks, access, budgets, usage and CORS on, over that with all of them off.

    python -m benchmarks.front_door.cpu

It needs `wrk`, `taskset` and two cores. Both gateways run at once on one core, so that a noisy machine slows
them alike. The requests have a key and come from a browser, and the engine knows the model by another name.
"""

import argparse
import json
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.relay_cpu import TIDEGATE, cpu_us, gateway
from benchmarks.rig import StubEngine, report

HEADERS = {"authorization": "Bearer key", "origin": "https://chat.example.com", "x-user": "ada"}
OFF = {"tenants": {"t": {"keys": ["key"], "user_header": "x-user"}}}
SIZES = {"1 KB": 1000, "32 KB": 32_000}


def all_on(folder):
    tenant = {"keys": {"2026": "key"}, "models": ["chat", "hosted"], "user_header": "x-user"}
    return {
        "database": f"sqlite:///{folder}/db",
        "cors_origins": [HEADERS["origin"]],
        "models": {"chat": {"aliases": ["m"], "fallbacks": ["hosted"]}, "hosted": {}},
        "tenants": {"t": tenant | {"tokens_per_day": 10**12, "tokens_per_month": 10**13}},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=7)
    rounds, ratios = parser.parse_args().rounds, {}
    os.sched_setaffinity(0, {1})
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        folder, servers = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for model, config in (("m", OFF), ("chat", all_on(folder))):
            (path := folder / f"{model}.json").write_text(json.dumps(config))
            urls = [stack.enter_context(StubEngine(1024)).url]
            servers[model] = stack.enter_context(gateway(f"{TIDEGATE} --config {path}", urls, HEADERS))
        for name, size in SIZES.items():
            load = partial(cpu_us, prompt_bytes=size, headers=HEADERS, max_tokens=200)
            for _ in range(rounds):
                off, on = (threads.submit(load, server, model=model) for model, server in servers.items())
                ratios.setdefault(name, []).append(on.result() / off.result())
    medians = {name: statistics.median(each) for name, each in ratios.items()}
    figures = {
        name: f"{medians[name]:.2f} ({min(each):.2f} to {max(each):.2f})" for name, each in ratios.items()
    }
    report(figures, {"all on costs at most 15% more": max(medians.values()) <= 1.15})


if __name__ == "__main__":
    main()
