"""A real store and real gateways, all on loopback."""

import asyncio
import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

import aiohttp
import redis

from tests.gateway.rig import Gateway
from tests.support.gateway import free_port, running, wait_until
from tests.support.mock_engine import until
from tests.support.programs import require

PASSWORD = "open-sesame"


class Store:
    def __init__(self):
        self.port, self.process = free_port(), None
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        """It keeps nothing on disk, so it always starts empty."""
        program = require("valkey-server", "redis-server")
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--requirepass", PASSWORD]
        self.process = subprocess.Popen([program, *options], stdout=subprocess.DEVNULL)
        wait_until(self._answers, what="the store's answer")

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


@contextlib.asynccontextmanager
async def replicas(store_url, engine, count=2, **config):
    config |= {"worker_urls": [engine.url], "shared_state": store_url, "access_log": False}
    async with contextlib.AsyncExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "tidegate.json"
        path.write_text(json.dumps(config))
        session = await stack.enter_async_context(aiohttp.ClientSession())
        servers = [
            stack.enter_context(running("serve", "--config", path, wait_for=None)) for _ in range(count)
        ]
        gateways = [Gateway(server, session, path) for server in servers]
        for server in servers:
            await asyncio.to_thread(server.wait_for, "/ready")
        try:
            yield gateways
        finally:
            tasks = [task for gateway in gateways for task in gateway.tasks]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        assert not any(PASSWORD in server.log() for server in servers)


async def until_gauge(gateways, name, value):
    async def holds():
        return {await gateway.metric(name) for gateway in gateways} == {value}

    await until(holds)


async def until_joined(*gateways):
    await until_gauge(gateways, "tidegate_shared_state_up", 1)
    await until_gauge(gateways, "tidegate_replicas", len(gateways))


async def statuses(tasks):
    return [answer.status for answer in await asyncio.gather(*tasks)]
