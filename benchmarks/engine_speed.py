"""The embedded engine against llama-server: the same weights, cores and requests, with the servers in turn.

    python -m benchmarks.engine_speed --llama-server PATH --llama "f16 -fa on" --llama "bf16 -fa on"

Each `--llama` is one way to run the peer: the type of its weights, then its flags. Each row is compared with
the peer's best way for that row. Rates are tokens over the wall time that the client sees.
"""

import argparse
import asyncio
import json
import os
import random
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import product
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
DEFAULT_WAYS = ["f16 -fa on", "bf16 -fa on", "bf16 -fa on -kvu"]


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


async def measure(commands, workload_names, runs):
    """The median rate of each row on each server. They take turns, so that a slow spell meets them all."""
    rates = defaultdict(lambda: defaultdict(list))
    async with AsyncExitStack() as stack:
        servers = {}
        for server, command in commands.items():
            servers[server] = Workloads(await stack.enter_async_context(running(command)))
            await servers[server].warm_up()
        for name, (server, workloads) in product(workload_names * runs, servers.items()):
            for row, rate in (await getattr(workloads, name)()).items():
                rates[row][server].append(rate)
                print(f"{row}, {server}: {rate:.1f}", file=sys.stderr)
    return {row: [statistics.median(each) for each in by_server.values()] for row, by_server in rates.items()}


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

    if not shutil.which(options.llama_server):
        parser.error(f"there is no {options.llama_server}. Build llama.cpp, and name it with --llama-server")
    engine = [str(Path(sys.executable).with_name("tidegate")), "engine", MODEL, "--device", "cpu"]
    commands = {"Tidegate": engine, "without a compiler": [*engine, "--enforce-eager"]}
    for way in options.llama or DEFAULT_WAYS:
        commands[f"llama-server {way}"] = llama_command(options.llama_server, way)

    table = Table("tokens/s", *commands, "ratio to its best")
    for row, rates in asyncio.run(measure(commands, options.workloads, options.runs)).items():
        ours, _, *theirs = rates
        table.add_row(row, *(f"{rate:.1f}" for rate in rates), f"{ours / max(theirs):.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
