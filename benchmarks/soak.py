"""Twice what the fleet can serve, with engines killed, reloads, slow readers and clients that leave.

    python -m benchmarks.soak [--seconds 600]

It measures no speed. It checks that every request ends once, and that nothing is left behind.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import uvloop

from benchmarks.rig import StubEngine, ask, in_background, open_session, report
from tests.support.mock_engine import until
from tests.support.rig import started

ENGINES, SLOTS = 3, 8
TOKENS, GAP_S = 10, 0.05
CAPACITY_PER_S = ENGINES * SLOTS / (TOKENS * GAP_S)
CLIENT_TIMEOUT_S = 30
FLAT_BYTES, FLAT_FILES = 2**20, 16
AT_REST = (
    *("requests_waiting", "requests_inflight", "intake_bytes"),
    *("queue_sequences", "queue_bytes", "queue_longest_wait_seconds"),
    *("model_requests_waiting", "model_requests_running", "tenant_requests_waiting"),
    *("engine_inflight_requests", "engine_running_requests", "engine_pending_prefill_tokens"),
    *("engine_limit_used", "engine_utilization_ratio"),
)


class Soak:
    def __init__(self, seconds, seed, folder):
        self.seconds, self.rng, self.config_path = seconds, random.Random(seed), folder / "tidegate.json"
        self.engines = [StubEngine(SLOTS) for _ in range(ENGINES)]
        self.endings = {}  # by request id
        self.events = Counter()
        self.readings = []  # memory, open files and demand

    def write_config(self):
        settings = {
            "worker_urls": [engine.url for engine in self.engines],
            "max_waiting_queue_length": self.rng.choice((16, 32, 64)),
            "queue_timeout_secs": 2,
            "batch_queue_length": 8,
            "policy": self.rng.choice(("auto", "session_aware", "cache_aware", "power_of_two")),
            "client_timeout_secs": CLIENT_TIMEOUT_S,
        }
        self.config_path.write_text(json.dumps(settings))

    async def send(self, session, url, request_id):
        rng = self.rng
        headers = {"x-request-id": request_id, "x-tenant-id": f"t{rng.randrange(8)}"}
        headers["x-session-id"] = f"s{rng.randrange(500)}"
        if rng.random() < 0.05:
            headers["x-tidegate-class"] = "batch"
        order = {
            "max_tokens": TOKENS,
            "gap_s": GAP_S,
            "stream": rng.random() < 0.8,
            "priority": rng.randrange(2),
        }
        text, habit = f"topic {rng.randrange(200)} " * rng.choice((1, 300)), rng.random()
        if habit < 0.01:  # more than the sockets hold, so that the gateway has to stop reading
            order |= {"stream": True, "token_bytes": 2**20, "pause_s": 1.5}
            self.events["slow readers"] += 1
        try:
            async with asyncio.timeout(rng.uniform(0, 1.5) if habit > 0.9 else None):
                self.endings[request_id] = await ask(session, url, headers, text=text, **order)
        except TimeoutError:
            self.endings[request_id] = "left"

    async def offer_load(self, url):
        due_s, end_s = time.monotonic(), time.monotonic() + self.seconds
        async with open_session() as session, asyncio.TaskGroup() as requests:
            for number in itertools.count():
                due_s += self.rng.expovariate(2 * CAPACITY_PER_S)
                if due_s > end_s:
                    break
                await asyncio.sleep(due_s - time.monotonic())
                requests.create_task(self.send(session, url, f"r{number}"))

    async def kill_engines(self):
        while True:
            await asyncio.sleep(min(15, self.seconds / 4))
            engine = self.rng.choice(self.engines)
            engine.kill()
            self.events["engines killed"] += 1
            try:
                await asyncio.sleep(self.rng.uniform(0, min(3, self.seconds / 8)))
            finally:
                engine.start()

    async def reload(self, gateway):
        for number in itertools.count():
            await asyncio.sleep(min(5, self.seconds / 8))
            self.write_config() if number % 4 < 3 else self.config_path.write_text("{ not JSON")
            gateway.process.send_signal(signal.SIGHUP)
            self.events["reloads"] += 1

    async def watch(self, gateway):
        process = gateway.process
        while True:
            await asyncio.sleep(min(1, self.seconds / 24))
            demand = await gateway.metric("demand_ratio") or 0
            self.readings.append((process.memory_info().rss, process.num_fds(), demand))


async def run(seconds, seed=0):
    """Figures and checks. Those on growth come apart, as they mean nothing in a short run."""
    async with contextlib.AsyncExitStack() as stack:
        soak = Soak(seconds, seed, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        for engine in soak.engines:
            stack.enter_context(engine)
        soak.write_config()
        gateway = await stack.enter_async_context(started(config=soak.config_path, fork=False))
        await gateway.until_metric("engine_ready", ENGINES)
        async with in_background(soak.kill_engines(), soak.reload(gateway), soak.watch(gateway)):
            await soak.offer_load(gateway.url)
        left_over = await _left_over(gateway)
        await asyncio.sleep(0.5)  # the log is written in batches
        logged = Counter(line["id"] for line in gateway.access_log())

    endings = Counter(soak.endings.values())
    half, quarter = len(soak.readings) // 2, len(soak.readings) // 4
    third = [statistics.median(column) for column in zip(*soak.readings[half:-quarter], strict=True)]
    fourth = [statistics.median(column) for column in zip(*soak.readings[-quarter:], strict=True)]
    figures = {
        "requests": f"{len(soak.endings)}, {dict(endings)}",
        "events": dict(soak.events),
        "median memory, third and fourth quarter": f"{third[0] / 2**20:.1f} and {fourth[0] / 2**20:.1f} MiB",
        "median open files": f"{third[1]:.0f} and {fourth[1]:.0f}",
        "median demand over capacity": f"{third[2]:.2f} and {fourth[2]:.2f}",
        "gauges that are not at zero": left_over,
    }
    # A client can leave before it has sent its request.
    stayed = [request_id for request_id, ending in soak.endings.items() if ending != "left"]
    checks = {
        "every request got an answer or an explicit error": endings.keys()
        <= {"answered", "refused", "error", "left"},
        "some were answered, some refused and some given up": endings.keys()
        >= {"answered", "refused", "left"},
        "every request was logged once": all(map(logged.get, stayed)) and max(logged.values()) == 1,
        "every gauge returned to zero": not left_over,
    }
    growth = {
        "memory is flat over the second half": fourth[0] - third[0] <= FLAT_BYTES,
        "open files are flat over the second half": fourth[1] - third[1] <= FLAT_FILES,
    }
    return figures, checks, growth


async def _left_over(gateway):
    """Idle connections to engines close by themselves, and the only client left is this one."""
    resting = {f"tidegate_{name}" for name in AT_REST}
    busy = []

    async def at_rest():
        samples = await gateway.samples()
        assert resting <= {sample.name for sample in samples}
        busy[:] = [s[:3] for s in samples if s.name in resting and s.value]
        busy.extend(s[:3] for s in samples if s.labels.get("side") == "engine" and s.value)
        await asyncio.sleep(0.1)
        return not busy

    await gateway.until_metric("engine_ready", ENGINES)
    await gateway.until_metric("engine_report_age_seconds", lambda age_s: age_s < 1)
    with contextlib.suppress(TimeoutError):
        await until(at_rest)
    return busy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    figures, checks, growth = uvloop.run(run(flags.seconds, flags.seed))
    report(figures, checks | growth)
