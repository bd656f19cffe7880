"""What the endurance runs share: processes on loopback, and a client that judges every answer."""

import asyncio
import contextlib
import json
import subprocess
import sys
from pathlib import Path

import aiohttp

from tests.support.messages import CHAT, chat_body
from tests.support.processes import free_port

ROOT = Path(__file__).parents[1]
ANSWER_LIMIT_S = 60


class StubEngine:
    def __init__(self, slots):
        self._port, self._slots = free_port(), slots
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self):
        command = [sys.executable, "-m", "benchmarks.stub_engine", str(self._port), str(self._slots)]
        self._process = subprocess.Popen(command, cwd=ROOT)
        return self

    def kill(self):
        self._process.kill()
        self._process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()


def open_session():
    timeout = aiohttp.ClientTimeout(ANSWER_LIMIT_S)
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)


async def ask(session, url, headers=None, pause_s=0.0, text="Hello", **order):
    """`answered`, `refused` or `error` if the request ended as it may. Anything else says what went wrong.

    With `pause_s`, the answer is left unread for so long.
    """
    try:
        async with session.post(url + CHAT, json=chat_body(text, **order), headers=headers) as answer:
            await asyncio.sleep(pause_s)
            body = await answer.read()
        if answer.status != 200:
            return "refused" if "reason" in json.loads(body)["error"] else "error"
        return _judge_stream(body, order) if order.get("stream") else _judge_whole(body, order)
    except (aiohttp.ClientError, TimeoutError, ValueError, KeyError) as error:
        return f"broken: {type(error).__name__}"


def _judge_stream(body, order):
    *tokens, last = body.removesuffix(b"\n\n").split(b"\n\n")
    if not all(event.startswith(b'data: {"choices"') for event in tokens):
        return "broken: more than one ending"
    if last.startswith(b'data: {"error"'):
        return "error"
    return (
        "answered" if last == b"data: [DONE]" and len(tokens) == order["max_tokens"] else "broken: not whole"
    )


def _judge_whole(body, order):
    text = json.loads(body)["choices"][0]["message"]["content"]
    return (
        "answered" if len(text) == order["max_tokens"] * order.get("token_bytes", 1) else "broken: not whole"
    )


@contextlib.asynccontextmanager
async def in_background(*jobs):
    """They are cancelled on leaving. One that has failed by then fails the run."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in jobs]
        yield
        for task in tasks:
            task.cancel()


def report(figures, checks):
    """Print both, and exit with 1 if a check failed."""
    for name, value in figures.items():
        print(f"{name}: {value}")
    for claim, holds in checks.items():
        print("ok    " if holds else "FAILED", claim)
    sys.exit(not all(checks.values()))
