"""Codex CLI, Claude Code and OpenCode each do a task with a tool call, after being held back.

    python -m benchmarks.coding_agents [--hold-secs 120] [--clients codex] [--flags="--keep-alive-secs 20"]

Each agent has a gateway and a mock engine of its own, whose one slot is taken until the hold is over.
"""

import argparse
import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from aiohttp.test_utils import TestServer

from benchmarks.coding_agents.clients import CLIENTS, INSTALL, KEY, MODEL, bare_environment
from benchmarks.coding_agents.engine import BLOCKER, LAST_WORDS, WORD, ScriptedEngine
from benchmarks.rig import report
from tests.support.messages import CHAT, bearer, chat_body
from tests.support.mock_engine import until
from tests.support.rig import started

START_LIMIT_S = FINISH_LIMIT_S = 90
LOG_FLUSH_S = 1.5
OUTPUT_TAIL_CHARACTERS = 1500


@contextlib.asynccontextmanager
async def agent(name, url, folder):
    """The program at work in `folder`. Its output goes to a file there."""
    (home := folder / "home").mkdir()
    (project := folder / "project").mkdir()
    launch = CLIENTS[name](url, home)
    with (folder / "output").open("w") as output:
        process = await asyncio.create_subprocess_exec(
            name,
            *launch.arguments,
            env=bare_environment(home) | launch.environment,
            cwd=project,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def hold_back(name, folder, options):
    """The agent's exit code, or `None` if it had to be stopped."""
    engine = ScriptedEngine(options.engine_failures)
    flags = options.flags.split()
    config = {"api_key": KEY, "max_inflight_requests": 1, "request_log": str(folder / "requests.jsonl")}
    async with (
        TestServer(engine.app, host="127.0.0.1") as server,
        started("--worker-urls", f"127.0.0.1:{server.port}", *flags, config=config, fork=False) as gateway,
    ):
        body = chat_body(model=MODEL, user=BLOCKER)
        blocker = asyncio.create_task(gateway.post(CHAT, json=body, headers=bearer(KEY), timeout=None))
        await engine.is_blocked.wait()

        async def is_waiting():
            await asyncio.sleep(0.2)
            return await gateway.metric("requests_waiting")

        async with agent(name, gateway.url, folder) as process:
            with contextlib.suppress(TimeoutError):
                await until(is_waiting, START_LIMIT_S)
                await asyncio.wait_for(process.wait(), options.hold_secs)
            engine.release.set()
            await blocker
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), FINISH_LIMIT_S)
            exit_code = process.returncode
        await asyncio.sleep(LOG_FLUSH_S)
    return exit_code


async def judge(name, options):
    """Its figures and its checks."""
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        version = subprocess.check_output(
            [name, "--version"], stderr=subprocess.DEVNULL, env=bare_environment(folder), text=True
        ).strip()
        exit_code = await hold_back(name, folder, options)
        output, proof = (folder / "output").read_text(), folder / "project/proof.txt"
        has_run_tool = proof.exists() and WORD in proof.read_text()
        lines = map(json.loads, (folder / "requests.jsonl").read_text().splitlines())
    _blocker, *turns = sorted(lines, key=lambda line: line["arrival_s"])
    sessions = {turn["session"] for turn in turns}
    checks = {
        f"{name} ran the tool": has_run_tool,
        f"{name} finished": exit_code == 0 and LAST_WORDS in output,
        f"{name} hung up on no request": all(turn["outcome"] != "cancelled" for turn in turns),
        f"{name}'s turns are logged as one session": len(sessions) == 1 and None not in sessions,
        f"{name}'s tool call is logged": sum(turn["tool_call"] for turn in turns) == 1,
    }
    endings = Counter(turn["outcome"] + ("" if turn["stream"] else " unstreamed") for turn in turns)
    longest_wait_s = max((turn["wait_s"] for turn in turns), default=0)
    summary = f"{version}; requests {dict(endings)}; longest wait {longest_wait_s:.0f} s"
    return {
        name: summary if all(checks.values()) else f"{summary}\n{output[-OUTPUT_TAIL_CHARACTERS:]}"
    }, checks


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--hold-secs", type=float, default=120)
    parser.add_argument("--engine-failures", type=int, default=0, help="connections that it then cuts")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument(
        "--flags", default="--keep-alive-secs 20 --queue-timeout-secs 300", help="the gateway's"
    )
    options = parser.parse_args()
    if missing := [name for name in options.clients if not shutil.which(name)]:
        raise SystemExit(f"Not on PATH: {', '.join(missing)}. To install:\n  {INSTALL}")
    figures, checks = {}, {}
    runs = [judge(name, options) for name in options.clients]
    for own_figures, own_checks in await asyncio.gather(*runs):
        figures |= own_figures
        checks |= own_checks
    return figures, checks


if __name__ == "__main__":
    report(*asyncio.run(main()))
