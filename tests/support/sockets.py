"""Raw connections to servers on loopback."""

import asyncio
import contextlib
from types import SimpleNamespace


@contextlib.asynccontextmanager
async def connection_to(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


@contextlib.asynccontextmanager
async def forwarding(target_port):
    """An address whose new connections lead to its `target_port`, as a service's name does."""

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def join(reader, writer):
        async with connection_to(address.target_port) as (far_reader, far_writer):
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    server = await asyncio.start_server(join, "127.0.0.1", 0)
    address = SimpleNamespace(port=server.sockets[0].getsockname()[1], target_port=target_port)
    with contextlib.closing(server):
        yield address
