"""Sends requests that each have a tenant, a user and a session id of their own, and watches the memory.

    python -m benchmarks.many_names [--requests 1000000]

There are more clients than slots, so that the names also pass through the queue's accounts.
"""

import argparse
import asyncio
from collections import Counter

import uvloop

from benchmarks.rig import StubEngine, report
from tests.support.messages import raw_request
from tests.support.rig import started

SLOTS, CLIENTS, STAGES = 32, 64, 10
FLAT_BYTES = 2 * 2**20
TEMPLATE = raw_request(headers="x-tenant-id: tenant-%d\r\nx-user: user-%d\r\nx-session-id: session-%d\r\n")


async def keep_sending(port, numbers, statuses):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for number in numbers:
        writer.write(TEMPLATE % (number, number, number))
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
        statuses[int(head[9:12])] += 1
    writer.close()


async def run(requests):
    statuses, memory_bytes, series = Counter(), [], []
    flags = f"--policy session_aware --user-header x-user --max-inflight-requests {SLOTS} --no-access-log"
    with StubEngine(SLOTS) as engine:
        async with started("--worker-urls", engine.url, *flags.split(), fork=False) as gateway:
            for stage in range(STAGES):
                numbers = iter(range(stage, requests, STAGES))
                await asyncio.gather(*(keep_sending(gateway.port, numbers, statuses) for _ in range(CLIENTS)))
                series.append(sum(s.name.startswith("tidegate_tenant") for s in await gateway.samples()))
                memory_bytes.append(gateway.process.memory_info().rss)
                print(f"{statuses.total()} requests: {memory_bytes[-1] / 2**20:.1f} MiB", flush=True)
    figures = {
        "statuses": dict(statuses),
        "series with a tenant's name": series,
    }
    checks = {
        "every request was answered": statuses == {200: requests},
        "memory is flat over the second half": memory_bytes[-1] - memory_bytes[STAGES // 2 - 1] <= FLAT_BYTES,
        "the series stop growing": series[-1] == series[0],
    }
    return figures, checks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=1_000_000)
    report(*uvloop.run(run(parser.parse_args().requests)))
