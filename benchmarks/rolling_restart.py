"""Restarts every gateway and engine in turn, under load behind HAProxy. No request may fail.

    python -m benchmarks.rolling_restart [--rounds 3] [--clients 32]

HAProxy runs with deploy/haproxy.cfg, and the clients do not retry.
"""

import argparse
import asyncio
import contextlib
import os
import subprocess
from collections import Counter

import uvloop

from benchmarks.rig import ROOT, StubEngine, ask, open_session, report
from tests.support.mock_engine import until
from tests.support.processes import free_port
from tests.support.rig import ADMIN_KEY, started

GATEWAYS = ENGINES = 2
SHUTDOWN_DELAY_S = 1.0  # HAProxy needs two checks, 250 ms apart
STREAM = {"stream": True, "max_tokens": 15, "gap_s": 0.1}  # outlasts the delay
SHORT = {"max_tokens": 2, "gap_s": 0.02}


class Replica:
    def __init__(self, engines):
        self.port = free_port()
        self._flags = ["--worker-urls", *(engine.url for engine in engines), "--admin-key", ADMIN_KEY]
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        starting = started(
            *self._flags, "--shutdown-delay-secs", SHUTDOWN_DELAY_S, port=self.port, fork=False
        )
        self.gateway = await self._stack.enter_async_context(starting)
        await self.gateway.until_metric("engine_ready", ENGINES)
        return self

    async def __aexit__(self, *error):
        await self._stack.__aexit__(*error)

    async def restart(self):
        """Returns once HAProxy sends it requests again."""
        self.gateway.process.terminate()
        assert await self.gateway.exit_code() == 0
        await self._stack.aclose()
        await self.__aenter__()
        await self.gateway.until_metric("requests_total", bool)


async def restart_engine(engine, gateways):
    named = {"url": engine.url}
    for gateway in gateways:
        await gateway.admin("POST", "/admin/engines/drain", params=named)
    for gateway in gateways:
        await gateway.until_metric("engine_inflight_requests", 0, engine=engine.url)
    engine.kill()
    engine.start()
    for gateway in gateways:  # before it is back: until then, a request that is sent there is retried
        await gateway.admin("POST", "/admin/engines/resume", params=named)
    for gateway in gateways:
        await gateway.until_metric("engine_inflight_requests", bool, engine=engine.url)
        await gateway.until_metric("engine_ready", ENGINES)


@contextlib.contextmanager
def haproxy(replicas):
    port = free_port()
    addresses = {f"GATEWAY_{n}": f"127.0.0.1:{replica.port}" for n, replica in enumerate(replicas, 1)}
    command = ["haproxy", "-db", "-q", "-f", ROOT / "deploy/haproxy.cfg"]
    with subprocess.Popen(command, env=os.environ | addresses | {"LISTEN": f"127.0.0.1:{port}"}) as process:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


async def run(rounds, clients):
    endings, restarts, done = Counter(), Counter(), asyncio.Event()
    async with contextlib.AsyncExitStack() as stack:
        engines = [stack.enter_context(StubEngine(clients // 2)) for _ in range(ENGINES)]
        replicas = [await stack.enter_async_context(Replica(engines)) for _ in range(GATEWAYS)]
        url = stack.enter_context(haproxy(replicas))
        session = await stack.enter_async_context(open_session())

        async def is_serving():
            return await ask(session, url, **SHORT) == "answered"

        async def keep_asking(order):
            while not done.is_set():
                endings[await ask(session, url, **order)] += 1

        await until(is_serving)
        async with asyncio.TaskGroup() as load:
            for number in range(clients):
                load.create_task(keep_asking(STREAM if number % 2 else SHORT))
            await until(endings.total)
            for _ in range(rounds):
                for replica in replicas:
                    await replica.restart()
                    restarts["gateways"] += 1
                for engine in engines:
                    await restart_engine(engine, [replica.gateway for replica in replicas])
                    restarts["engines"] += 1
            done.set()
    figures = {"restarts": dict(restarts), "requests": dict(endings)}
    return figures, {"every request was answered in full": endings.keys() == {"answered"}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clients", type=int, default=32)
    flags = parser.parse_args()
    report(*uvloop.run(run(flags.rounds, flags.clients)))
