"""An engine process that costs next to nothing, for loads that the tests' mock engine cannot carry.

    python -m benchmarks.stub_engine PORT SLOTS

A request says what it wants: `max_tokens` tokens of `token_bytes` each, `gap_s` apart.
"""

import asyncio
import sys

import httptools
import msgspec
import uvloop

STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
MODELS = {"data": [{"id": "m", "owned_by": "tidegate"}]}


class Order(msgspec.Struct):
    stream: bool = False
    max_tokens: int = 1
    token_bytes: int = 1
    gap_s: float = 0.0


def chunk(event):
    return b"%x\r\ndata: %b\n\n\r\n" % (len(event) + 8, event)


class Connection(asyncio.Protocol):
    def __init__(self, running, slots):
        self._running, self._slots = running, slots
        self._parser = httptools.HttpRequestParser(self)
        self._writable = asyncio.Event()
        self._writable.set()
        self._body = b""
        self._task = None

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def connection_lost(self, error):
        self._running.discard(self)
        if self._task is not None:
            self._task.cancel()

    def pause_writing(self):
        self._writable.clear()

    def resume_writing(self):
        self._writable.set()

    def on_url(self, path):
        self._path = path

    def on_body(self, piece):
        self._body += piece

    def on_message_complete(self):
        body, self._body = self._body, b""
        if body:
            self._running.add(self)
            self._task = asyncio.create_task(self._generate(msgspec.json.decode(body, type=Order)))
        elif self._path == b"/load":
            load = {"running": len(self._running), "waiting": 0, "kv_tokens": 0, "pending_prefill_tokens": 0}
            self._reply(
                load | {"max_num_seqs": self._slots, "kv_capacity_tokens": 2**30, "active_adapters": []}
            )
        else:
            self._reply(MODELS)

    async def _generate(self, order):
        word = b"x" * order.token_bytes
        if order.stream:
            self._transport.write(STREAM_HEAD)
            for _ in range(order.max_tokens):
                self._transport.write(chunk(b'{"choices":[{"delta":{"content":"%b"}}]}' % word))
                await asyncio.sleep(order.gap_s)
                await self._writable.wait()
            self._transport.write(chunk(b"[DONE]") + b"0\r\n\r\n")
        else:
            await asyncio.sleep(order.gap_s * order.max_tokens)
            usage = {"prompt_tokens": 16, "completion_tokens": order.max_tokens}
            self._reply(
                {"choices": [{"message": {"content": word.decode() * order.max_tokens}}], "usage": usage}
            )
        self._running.discard(self)

    def _reply(self, value):
        body = msgspec.json.encode(value)
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
        self._transport.write(head + body)


async def serve(port, slots):
    running = set()
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(running, slots), "127.0.0.1", port, backlog=8192)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(*map(int, sys.argv[1:])))
