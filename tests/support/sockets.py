"""A raw connection to a server on loopback."""

import asyncio
import contextlib


@contextlib.asynccontextmanager
async def connection_to(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()
