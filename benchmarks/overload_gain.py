"""What Tidegate gains over no limit at three times capacity, on a real model and the embedded engine.

It measures the engine's capacity, and replays the same overload against `tidegate engine`, which takes
everything, and against `tidegate serve` with nothing but two targets. Beside each figure stands the
simulator's, from a profile that is fitted to the idle engine. The whole run counts, from a cold start.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random
from typing import Any

TIDEGATE = [sys.executable, "-m", "tidegate"]
START_LIMIT_S = 300
CAPACITY_REQUESTS = 32
PATIENCE_S = 10


def write_trace(path: Path, rate: float | None, count: int, seed: int) -> Path:
    """Chats of 50 to 400 tokens with answers of 16 to 64. Poisson arrivals, or all at once without a rate."""
    rng, now_ms, lines = Random(seed), 0.0, []
    for _ in range(count):
        lengths = {"input_length": rng.randint(50, 400), "output_length": rng.randint(16, 64)}
        lines.append(json.dumps({"timestamp": now_ms, **lengths}) + "\n")
        now_ms += 1000 * rng.expovariate(rate) if rate else 0
    path.write_text("".join(lines))
    return path


@contextmanager
def server(command: str, model: str, *flags: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [command, model, "--port", str(port), "--log-level", "warning", *flags]
    with subprocess.Popen([*TIDEGATE, *words], stdout=subprocess.DEVNULL) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            wait_until_ready(process, url + ("/ready" if command == "serve" else "/health"))
            yield url
        finally:
            process.terminate()


def wait_until_ready(process: subprocess.Popen[bytes], url: str) -> None:
    deadline = time.monotonic() + START_LIMIT_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urllib.request.urlopen(url, timeout=5):
            return
        time.sleep(0.2)
    raise SystemExit(f"{url} did not become ready.")


def report(*words: object) -> Any:
    return json.loads(subprocess.check_output([*TIDEGATE, *map(str, words), "--json"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--load", type=float, default=3, help="as a multiple of the capacity")
    parser.add_argument("--seconds", type=float, default=50, help="of overload")
    parser.add_argument("--ttft-slo-ms", default="3000")
    parser.add_argument("--tpot-slo-ms", default="250")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    targets = ["--ttft-slo-ms", flags.ttft_slo_ms, "--tpot-slo-ms", flags.tpot_slo_ms]
    scoring = [*targets, "--patience-secs", PATIENCE_S]
    with tempfile.TemporaryDirectory() as folder:
        trace, profile = Path(folder, "trace.jsonl"), Path(folder, "profile.toml")
        with server("engine", flags.model) as url:
            subprocess.run([*TIDEGATE, "fit", "--url", url, "--output", profile], check=True)
            burst = report("replay", write_trace(trace, None, CAPACITY_REQUESTS, flags.seed), "--url", url)
            capacity = CAPACITY_REQUESTS / burst["last_end_s"]
            rate = capacity * flags.load
            write_trace(trace, rate, round(rate * flags.seconds), flags.seed)
            unlimited = report("replay", trace, "--url", url, *scoring)
        with server("serve", flags.model, *targets) as url:
            paced = report("replay", trace, "--url", url, *scoring)
        simulated = report("simulate", trace, "--profile", profile, *scoring, "--compare", "no-limit")
        print(f"The fitted profile:\n{profile.read_text()}")
    print(f"Capacity {capacity:.2f} requests a second; offered {rate:.2f}.")
    print(f"{'':10}{'good tokens/s':>15}{'simulated':>11}{'in time':>9}{'refused':>9}{'late or lost':>14}")
    for name, real, modelled in (
        ("no limit", unlimited, simulated["compared"][0]),
        ("Tidegate", paced, simulated),
    ):
        print(
            f"{name:10}{real['good_tokens_s']:15.0f}{modelled['good_tokens_s']:11.0f}"
            f"{real['in_time']:9.1%}{real['refused']:9.1%}{real['late_or_lost']:14.1%}"
        )
    if unlimited["good_tokens_s"]:
        print(f"Gain: {paced['good_tokens_s'] / unlimited['good_tokens_s']:.1f} times.")
    else:
        print("Gain: there is no ratio, as without a limit no answer was in time.")


if __name__ == "__main__":
    main()
