"""`tidegate serve` as a process, in front of mock engines that run on the test's own event loop."""

import asyncio
import contextlib
import json
import os
import signal
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from tests.gateway.forked import forked_gateway
from tests.support.mock_engine import mock_fleet, until
from tests.support.mock_engine_probes import LOAD_PATHS

CHAT = "/v1/chat/completions"
BODIES = {
    CHAT: lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/completions": lambda text: {"prompt": text},
    "/v1/responses": lambda text: {"input": text},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 64},
    "/v1/embeddings": lambda text: {"input": text},
}
GENERATING = list(BODIES)[:4]


@dataclass
class Answer:
    status: int
    headers: Mapping[str, str]
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.text.splitlines() if line.startswith("data: {")]

    @property
    def is_whole_stream(self):
        return self.status == 200 and self.text.endswith("data: [DONE]\n\n") and '"error"' not in self.text

    @property
    def reason(self):
        return self.headers.get("x-tidegate-reason")

    @property
    def engine(self):
        return self.headers.get("x-tidegate-engine")


def prompts(engine):
    """The chat prompts that an engine got, in order."""
    return [received.json["messages"][0]["content"] for received in engine.requests]


async def reported(*engines):
    """Wait until the gateway has read a report that was made after now."""

    def asked(engine):
        return sum(engine.probes[path] for path in LOAD_PATHS)

    before = {engine: asked(engine) for engine in engines}
    await until(lambda: all(asked(engine) >= count + 2 for engine, count in before.items()))


class Gateway:
    def __init__(self, server, session, config_path):
        self.server, self.url, self.session = server, server.url, session
        self.config_path = config_path
        self.tasks = []

    async def send(self, path, method="POST", **request):
        async with self.session.request(method, self.url + path, **request) as response:
            return Answer(response.status, response.headers, await response.text())

    def ask(self, text="Hello", path=CHAT, headers=None, **fields):
        """A task, which is under way at once. Cancelling it hangs up."""
        body = {"model": "m", **BODIES[path](text), **fields}
        self.tasks.append(asyncio.create_task(self.send(path, json=body, headers=headers)))
        return self.tasks[-1]

    async def occupy(self, engine, count=1, **request):
        """Requests that the engine has, and holds until it is told to release them."""
        engine.hold()
        expected = engine.running + count
        tasks = [self.ask("occupant", **request) for _ in range(count)]
        await until(lambda: engine.running == expected)
        return tasks

    async def enqueue(self, *args, **request):
        """A request that has taken its place in the queue."""
        before = await self.metric("tidegate_requests_waiting")
        task = self.ask(*args, **request)
        await self.until_waiting(before + request.get("n", 1))
        return task

    async def metric(self, name, **labels):
        return await asyncio.to_thread(self.server.metric, name, **labels)

    async def until_waiting(self, count):
        async def holds():
            return await self.metric("tidegate_requests_waiting") == count

        await until(holds)

    async def until_idle(self):
        await asyncio.to_thread(self.server.wait_until_idle)

    async def until_logged(self, text, times=1):
        def is_logged():
            assert self.server.process.is_alive(), self.server.log()
            return self.server.log().count(text) >= times

        await until(is_logged, timeout_s=60)

    async def reload(self, config):
        self.config_path.write_text(json.dumps(config))
        reloads = self.server.log().lower().count("reloaded")
        os.kill(self.server.process.pid, signal.SIGHUP)
        await until(lambda: self.server.log().lower().count("reloaded") > reloads)


@contextlib.asynccontextmanager
async def serving(*engines, flags="", config=None):
    """Starts the mocks and a gateway. `config` may be a function, to name the mocks' URLs.

    Pacing is off unless a test asks for it. At the end, every gauge must return to zero.
    """
    async with mock_fleet(*engines), contextlib.AsyncExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "tidegate.json"
        path.write_text(json.dumps(config() if callable(config) else config or {}))
        words = ["--config", path, "--pacing", "off", "--probe-interval-secs", "0.02"]
        for engine in engines:
            words += ["--worker-urls" if engine.role == "plain" else f"--{engine.role}", engine.url]
        server = stack.enter_context(forked_gateway([*words, *flags.split()], path.with_name("log")))
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        gateway = Gateway(server, await stack.enter_async_context(session), path)
        for engine in engines:
            await gateway.until_logged(f"{engine.url} is up")
        try:
            async with asyncio.timeout(90):
                yield gateway
        finally:
            for task in gateway.tasks:
                task.cancel()
            await asyncio.gather(*gateway.tasks, return_exceptions=True)
        await gateway.until_idle()
