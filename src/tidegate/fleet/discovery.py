"""Sources of engines that change by themselves: a watched file, and DNS."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from tidegate.config.errors import ConfigError
from tidegate.config.serve import WorkerConfig
from tidegate.config.sources.files import read_text
from tidegate.config.urls import authority, canonical_urls, service_name
from tidegate.fleet.worker import Listing

log = logging.getLogger(__name__)
INTERVAL_S = 1.0
MAX_ENGINES = 4096  # from one source
LookUp = Callable[[str], Awaitable[list[Listing]]]


async def read_file(path: str) -> list[Listing]:
    text = await asyncio.to_thread(read_text, path)
    return [
        Listing(WorkerConfig(url=url))
        for number, line in enumerate(text.splitlines(), 1)
        for url in canonical_urls([line.partition("#")[0]], f"{path}: line {number}")
    ]


async def resolve(url: str) -> list[Listing]:
    parts = urlsplit(url)
    found = await asyncio.get_running_loop().getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_STREAM)
    # An engine with addresses in both families is still one engine.
    found = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return [
        Listing(
            WorkerConfig(url=f"{parts.scheme}://{address}{parts.path}"),
            service=service_name(url),
            dns_name=parts.hostname,
        )
        for address in sorted({authority(str(entry[4][0]), int(entry[4][1])) for entry in found})
    ]


async def watch(look_up: LookUp, target: str, on_change: Callable[[list[Listing]], None]) -> None:
    """Report each change in the engines found. A look-up that fails changes nothing."""
    last: list[Listing] | None = None
    last_failure = None
    while True:
        try:
            found = (await look_up(target))[:MAX_ENGINES]
        except (ConfigError, OSError, UnicodeError) as error:
            if str(error) != last_failure:
                log.warning("The engines of %s stay as they were: %s", target, error)
            last_failure = str(error)
        else:
            last_failure = None
            if found != last:
                last = found
                on_change(found)
        await asyncio.sleep(INTERVAL_S)
