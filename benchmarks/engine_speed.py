"""The embedded engine against llama-server: the same weights, cores and requests, one server at a time.

    python -m benchmarks.engine_speed --llama-server PATH --llama "f32 -fa on" --llama "f16 -fa on"

Each `--llama` is one way to run the peer: the type of its weights, then its flags. Each row is compared with
the peer's best way for that row. Rates are tokens over the wall time that the client sees.
"""

import argparse
import asyncio
import json
import os
import random
import shlex
import socket
import statistics
import subprocess
import sys
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
from rich.console import Console
from rich.table import Table

from tests.support.gguf import MODEL, gguf_path

STREAMS = 16
CONTEXT_TOKENS = 2304
WORDS = [
    "tide",
    "gate",
    "river",
    "stone",
    "harbor",
    "wind",
    "salt",
    "boat",
    "rope",
    "light",
    "north",
    "field",
    "cloud",
    "sand",
    "bridge",
    "moon",
]
"""Each is one token."""
DEFAULT_WAYS = ["f16 -fa on", "f32 -fa on -ctk f32 -ctv f32", "f32 -fa off -ctk f32 -ctv f32"]
"""float16 suits a build with AVX2. conda-forge's has none, and is much faster in float32."""


class Workloads:
    """Each method gives its rows. Every server gets the same prompts, and none of them twice."""

    def __init__(self, http):
        self._http = http
        self._random = random.Random(0)

    async def one_stream(self):
        return {"1 stream, output": await self._rate([self._chat(16, 128)], "completion_tokens")}

    async def many_streams(self):
        chats = [self._chat(16, 96) for _ in range(STREAMS)]
        return {f"{STREAMS} streams, output": await self._rate(chats, "completion_tokens")}

    async def long_prompts(self):
        return {
            "long prompts, prompt": await self._rate([self._chat(2000, 1) for _ in range(2)], "prompt_tokens")
        }

    async def shared_prompt(self):
        """In the first round the system prompt is new to the server; in the second every slot has seen it."""
        system = self._text(1000)
        return {
            f"shared prompt, {name} round, output": await self._rate(
                [self._chat(16, 32, system) for _ in range(STREAMS)], "completion_tokens"
            )
            for name in ("first", "second")
        }

    async def warm_up(self):
        await self._rate([self._chat(64, 4) for _ in range(2)], "completion_tokens")

    def _text(self, num_words):
        return " ".join(self._random.choices(WORDS, k=num_words))

    def _chat(self, num_words, max_tokens, system="Be brief."):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": self._text(num_words)}]
        sampling = {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True}
        return {"messages": messages, "stream": True, "stream_options": {"include_usage": True}, **sampling}

    async def _rate(self, chats, counted):
        start_s = time.perf_counter()
        usages = await asyncio.gather(*map(self._ask, chats))
        return sum(usage[counted] for usage in usages) / (time.perf_counter() - start_s)

    async def _ask(self, chat):
        async with self._http.post("/v1/chat/completions", json=chat, raise_for_status=True) as response:
            *_, last_event, _done = (await response.text()).strip().split("\n\n")
        usage = json.loads(last_event.removeprefix("data: "))["usage"]
        if usage["completion_tokens"] != chat["max_tokens"]:
            raise RuntimeError(f"Asked for {chat['max_tokens']} tokens, but got {usage}")
        return usage


@asynccontextmanager
async def running(command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    fresh_connections = aiohttp.TCPConnector(force_close=True)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=fresh_connections) as http:
                while not await is_healthy(http):
                    if server.poll() is not None:
                        raise RuntimeError(f"This did not start: {shlex.join(command)}")
                    await asyncio.sleep(0.2)
                yield http
        finally:
            server.kill()


async def is_healthy(http):
    with suppress(aiohttp.ClientConnectionError):
        async with http.get("/health") as response:
            return response.ok
    return False


async def measure(command, workload_names, runs):
    """The median rate of each row."""
    rates = {}
    async with running(command) as http:
        workloads = Workloads(http)
        await workloads.warm_up()
        for name in workload_names * runs:
            for row, rate in (await getattr(workloads, name)()).items():
                rates.setdefault(row, []).append(rate)
                print(f"  {row}: {rate:.1f}", file=sys.stderr)
    return {row: statistics.median(each) for row, each in rates.items()}


def llama_command(binary, way):
    weights, *flags = shlex.split(way)
    size = ["--parallel", STREAMS, "--ctx-size", STREAMS * CONTEXT_TOKENS, "--threads", os.cpu_count()]
    return [binary, "--model", str(gguf_path(weights)), *map(str, size), *flags]


def main():
    workloads = ["one_stream", "many_streams", "long_prompts", "shared_prompt"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-server", default="llama-server", metavar="PATH")
    parser.add_argument("--llama", action="append", metavar="WAY", help=f"Default: {DEFAULT_WAYS}")
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    ways = options.llama or DEFAULT_WAYS
    commands = {
        "Tidegate": [str(Path(sys.executable).with_name("tidegate")), "engine", MODEL, "--device", "cpu"]
    }
    commands |= {f"llama-server {way}": llama_command(options.llama_server, way) for way in ways}
    results = []
    for name, command in commands.items():
        print(name, file=sys.stderr)
        results.append(asyncio.run(measure(command, options.workloads, options.runs)))

    table = Table("tokens/s", *commands, "ratio to its best")
    for row in results[0]:
        ours, *theirs = rates = [result[row] for result in results]
        table.add_row(row, *(f"{rate:.1f}" for rate in rates), f"{ours / max(theirs):.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
