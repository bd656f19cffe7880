"""One client's connection: it answers requests in turn, and passes backpressure on both ways."""

from __future__ import annotations

import asyncio
import math
from time import monotonic
from typing import TYPE_CHECKING, cast

from tidegate.gateway.messages import STATUS_LINES, Reply, Responder
from tidegate.gateway.request_reader import RequestReader
from tidegate.gateway.steps import SMALL_BODY_BYTES
from tidegate.wire.apis import CHAT, QUEUED
from tidegate.wire.errors import ApiError

if TYPE_CHECKING:
    from tidegate.gateway.gateway import Gateway

MAX_PIPELINED = 8
LINGER_S = 5.0  # a client that is still sending would miss our error if we closed at once
LAST_CHUNK = b"0\r\n\r\n"


class ClientConnection(asyncio.Protocol):
    def __init__(self, gateway: Gateway) -> None:
        self.gateway, self._add_step = gateway, gateway.steps.add
        self.responder: Responder | None = None
        self.deadline_s = math.inf
        self._answering = self._is_full = self._head_only = False
        self._keep_alive = self._chunked = True
        self._unsent = b""

    @property
    def owes_answer(self) -> bool:
        return self._answering or self._reader.is_midway or self.transport.get_write_buffer_size() > 0

    # The transport calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        gateway, self.transport = self.gateway, cast(asyncio.Transport, transport)
        self._reader = RequestReader(gateway, str((transport.get_extra_info("peername") or ("unknown",))[0]))
        gateway.clients.add(self)
        self.deadline_s = monotonic() + gateway.config.client_timeout_secs
        if len(gateway.clients) > gateway.config.max_connections:
            message = f"The limit of {gateway.config.max_connections} connections is reached."
            self._reject(ApiError(503, message, reason="queue_full", retry_after_s=1))

    def data_received(self, data: bytes) -> None:
        reader = self._reader
        reader.feed(data)
        if reader.wants_continue and not (self._answering or reader.requests):
            reader.wants_continue = False
            self._send(b"HTTP/1.1 100 Continue\r\n\r\n")
        if len(reader.body) > SMALL_BODY_BYTES:
            self.transport.pause_reading()
            if not self._answering:  # or whole bodies would pile up behind that answer, uncounted
                self.gateway.turns.add(self._resume)
        if self._answering or len(reader.requests) > 1:
            self._next_request()  # it may have to stop the next read
        else:
            self._add_step(self._next_request)

    def connection_lost(self, exc: Exception | None) -> None:
        self.gateway.clients.discard(self)
        self._reader.stop()
        self._reader.requests.clear()
        responder, self.responder = self.responder, None
        if responder is not None:
            responder.on_client_left()

    def pause_writing(self) -> None:
        self._is_full, self.deadline_s = True, monotonic() + self.gateway.config.client_timeout_secs
        if self.responder is not None:
            self.responder.on_client_full(True)

    def resume_writing(self) -> None:
        self._is_full = False
        if self.responder is not None:
            self.deadline_s = math.inf
            self.responder.on_client_full(False)
        if self._reader.requests and not self._answering:
            self._resume()

    # The gateway calls these.

    def on_deadline(self) -> None:
        if self._reader.is_midway and not self._is_full:
            seconds = self.gateway.config.client_timeout_secs
            self._reject(ApiError(408, f"The request did not arrive within {seconds:g} s."))
        else:
            self.transport.abort()

    def close_with(self, error: ApiError) -> None:
        """Whatever is still owed an answer gets this one."""
        if self.responder is not None:
            self.responder.on_error(error)
        elif self._reader.is_midway:
            self._reject(error)
        self._add_step(self.transport.close)

    # Responders call these.

    def reply(self, reply: Reply) -> None:
        status, body, headers = reply
        head = b"%bcontent-length: %d\r\n\r\n" % (self._head(status, headers), len(body))
        self._finish(head if self._head_only else head + body)

    def start_stream(self, status: int, headers: bytes, data: bytes) -> None:
        framing = b"transfer-encoding: chunked\r\n" if self._chunked else b""
        self._send(self._head(status, headers) + framing + b"\r\n")
        self.write(data)

    def write(self, data: bytes) -> None:
        if data:
            self._send(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def end_stream(self, data: bytes) -> None:
        self.write(data)
        self._finish(LAST_CHUNK if self._chunked else b"")

    # Inside.

    def _head(self, status: int, headers: bytes) -> bytes:
        if self.gateway.stopping:
            self._keep_alive = False
        line = STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        return line + headers if self._keep_alive else line + headers + b"connection: close\r\n"

    def _send(self, data: bytes) -> None:
        self._unsent += data
        if len(self._unsent) > SMALL_BODY_BYTES:
            self._flush()  # at once, so that backpressure is not late
        else:
            self._add_step(self._flush)

    def _flush(self) -> None:
        data, self._unsent = self._unsent, b""
        if data and not self.transport.is_closing():
            self.transport.write(data)

    def _finish(self, last_bytes: bytes) -> None:
        self.responder, self._answering, reader = None, False, self._reader
        if self.transport.is_closing():
            return
        self.deadline_s = monotonic() + self.gateway.config.client_timeout_secs
        self._send(last_bytes)
        if self._keep_alive:
            if reader.requests or reader.is_midway:
                self.gateway.loop.call_soon(self._resume)
            return
        self._flush()
        if reader.has_stopped and self.transport.can_write_eof():
            self.deadline_s = monotonic() + LINGER_S
            reader.requests.clear()
            self.transport.write_eof()
        else:
            self.transport.close()

    def _next_request(self) -> None:
        requests = self._reader.requests
        if not requests or self.transport.is_closing():
            return
        if self._answering or self._is_full:
            if len(requests) >= MAX_PIPELINED or self._reader.has_stopped:
                self.transport.pause_reading()
            return
        http = requests.popleft()
        self._answering, self.deadline_s = True, math.inf
        self._keep_alive, self._chunked, self._head_only = (
            http.keep_alive,
            http.takes_chunks,
            http.method == b"HEAD",
        )
        if http.error is None:
            self.gateway.handle(self, http)
        else:
            self.gateway.reject(self, http, QUEUED.get(http.path, CHAT), http.error)

    def _resume(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()
            self._next_request()

    def _reject(self, error: ApiError) -> None:
        self._reader.fail(error)
        self._next_request()
