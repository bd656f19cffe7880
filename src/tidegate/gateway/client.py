"""One client's connection: llhttp parses, and this keeps the state, the limits and the framing."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, cast

import httptools

from tidegate.gateway.messages import STATUS_LINES, HttpRequest, Reply, Responder, header_lines
from tidegate.gateway.turns import SMALL_BODY_BYTES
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
        self.is_full = False
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._requests: deque[tuple[HttpRequest | ApiError, bool, bool]] = deque()
        self._answering = self._in_head = self._in_body = self._head_only = False
        self._keep_alive = self._chunked = True
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._body: bytes | bytearray = b""
        self._head_bytes = self._wire_bytes = 0
        self._unsent = b""

    @property
    def owes_answer(self) -> bool:
        return self._answering or self._in_head or self._in_body or self.transport.get_write_buffer_size() > 0

    # The transport calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._address = str((transport.get_extra_info("peername") or ("unknown",))[0])
        gateway = self.gateway
        gateway.clients.add(self)
        self.deadline_s = monotonic() + gateway.config.client_timeout_secs
        if len(gateway.clients) > gateway.config.max_connections:
            message = f"The limit of {gateway.config.max_connections} connections is reached."
            self._reject(ApiError(503, message, reason="queue_full", retry_after_s=1))

    def data_received(self, data: bytes) -> None:
        received_bytes = len(data)
        while self._parser is not None:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade(self._parser) + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                cause = error.__context__
                self._reject(
                    cause if isinstance(cause, ApiError) else ApiError(400, f"Invalid HTTP: {error}.")
                )
        if self._in_head or self._in_body:
            self._meter(received_bytes)
        if self._answering or len(self._requests) > 1:
            self._next_request()  # it may have to stop the next read
        else:
            self._add_step(self._next_request)

    def connection_lost(self, exc: Exception | None) -> None:
        self.gateway.clients.discard(self)
        self._stop_reading()
        self._requests.clear()
        responder, self.responder = self.responder, None
        if responder is not None:
            responder.on_client_left()

    def pause_writing(self) -> None:
        self.is_full, self.deadline_s = True, monotonic() + self.gateway.config.client_timeout_secs
        if self.responder is not None:
            self.responder.on_client_full(True)

    def resume_writing(self) -> None:
        self.is_full = False
        if self.responder is not None:
            self.deadline_s = math.inf
            self.responder.on_client_full(False)
        self._next_request()

    def on_deadline(self) -> None:
        if (self._in_head or self._in_body) and not self.is_full:
            seconds = self.gateway.config.client_timeout_secs
            self._reject(ApiError(408, f"The request did not arrive within {seconds:g} s."))
        else:
            self.transport.abort()

    def close_with(self, error: ApiError) -> None:
        """Whatever is still owed an answer gets this one."""
        if self.responder is not None:
            self.responder.on_error(error)
        elif self._in_head or self._in_body:
            self._reject(error)
        self._add_step(self.transport.close)

    # The parser calls these.

    def on_message_begin(self) -> None:
        self._in_head, self._target, self._headers = True, b"", {}
        self._head_bytes = self._wire_bytes = 0

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_head:  # trailers are dropped
            self._head_bytes += len(name) + len(value) + 4
            name, headers = name.lower(), self._headers
            headers[name] = headers[name] + b", " + value if name in headers else value

    def on_headers_complete(self) -> None:
        self._in_head, self._in_body = False, True
        config, headers = self.gateway.config, self._headers
        if self._head_bytes + len(self._target) > config.max_header_bytes:
            raise _head_too_large(config.max_header_bytes)
        if b"transfer-encoding" in headers:
            if headers[b"transfer-encoding"].strip().lower() != b"chunked" or self._version() != "1.1":
                raise ApiError(400, "The only transfer encoding that is accepted is HTTP/1.1's `chunked`.")
            self.gateway.keyring.check_upload(headers)
        elif (length := int(headers.get(b"content-length", 0))) > config.max_body_bytes:
            raise _body_too_large(config.max_body_bytes)
        elif length > SMALL_BODY_BYTES:
            self.gateway.keyring.check_upload(headers)
        if b"expect" in headers and not self._answering:
            self._send(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, piece: bytes) -> None:
        gateway = self.gateway
        if len(self._body) + len(piece) > gateway.config.max_body_bytes:
            raise _body_too_large(gateway.config.max_body_bytes)
        if not self._body:
            self._body = piece
        elif isinstance(self._body, bytearray):
            self._body += piece
        else:
            self._body = bytearray(self._body) + piece
        gateway.intake_bytes += len(piece)

    def on_message_complete(self) -> None:
        parser = self._parser
        assert parser is not None
        if parser.should_upgrade():
            return
        self._in_body, target = False, self._target
        path = target.partition(b"?")[0]
        request = HttpRequest(
            parser.get_method(), target, path, self._headers, self._take_body(), self._address
        )
        chunked = parser.get_http_version() == "1.1"
        self._requests.append((request, chunked and parser.should_keep_alive(), chunked))

    # Responders call these.

    def reply(self, reply: Reply) -> None:
        status, body, headers = reply
        head = b"%bcontent-length: %d\r\n\r\n" % (self._head(status, headers), len(body))
        self._finish(head if self._head_only else head + body)

    def start_stream(self, status: int, headers: bytes, data: bytes) -> None:
        head = self._head(status, headers) + (
            b"transfer-encoding: chunked\r\n\r\n" if self._chunked else b"\r\n"
        )
        self._send(head + self._frame(data))

    def write(self, data: bytes) -> None:
        self._send(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def end_stream(self, data: bytes) -> None:
        self._finish(self._frame(data) + LAST_CHUNK if self._chunked else data)

    # Inside.

    def _head(self, status: int, headers: bytes) -> bytes:
        if self.gateway.stopping:
            self._keep_alive = False
        line = STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        return line + headers if self._keep_alive else line + headers + b"connection: close\r\n"

    def _frame(self, data: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(data), data) if data and self._chunked else data

    def _finish(self, last_bytes: bytes) -> None:
        self.responder, self._answering = None, False
        if self.transport.is_closing():
            return
        self.deadline_s = monotonic() + self.gateway.config.client_timeout_secs
        self._send(last_bytes)
        if self._keep_alive:
            if self._requests or self._in_body:
                self.gateway.loop.call_soon(self._resume)
        elif self._parser is None and self.transport.can_write_eof():
            self.deadline_s = monotonic() + LINGER_S
            self._requests.clear()
            self._flush()
            self.transport.write_eof()
        else:
            self._flush()
            self.transport.close()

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

    def _next_request(self) -> None:
        if not self._requests or self.transport.is_closing():
            return
        if self._answering or self.is_full:
            if len(self._requests) >= MAX_PIPELINED or self._parser is None:
                self.transport.pause_reading()
            return
        request, self._keep_alive, self._chunked = self._requests.popleft()
        self._answering, self.deadline_s = True, math.inf
        if isinstance(request, ApiError):
            self._head_only = False
            unread = HttpRequest(b"", b"", self._target.partition(b"?")[0], self._headers, b"", self._address)
            self.gateway.reject(self, unread, QUEUED.get(unread.path, CHAT), request)
        else:
            self._head_only = request.method == b"HEAD"
            self.gateway.handle(self, request)

    def _resume(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()
            self._next_request()

    def _meter(self, received_bytes: int) -> None:
        """Bound what an unfinished request holds, and make a large upload take turns with the streams."""
        gateway, config = self.gateway, self.gateway.config
        if not self._requests:  # or these bytes were mostly an earlier request's
            self._wire_bytes += received_bytes
        if self._in_head and self._wire_bytes > config.max_header_bytes:
            self._reject(_head_too_large(config.max_header_bytes))
        elif self._wire_bytes > 2 * config.max_body_bytes + 2 * config.max_header_bytes:
            self._reject(_body_too_large(config.max_body_bytes))
        elif len(self._body) > SMALL_BODY_BYTES:
            if gateway.intake_is_full():
                return self._reject(gateway.intake_refusal())
            self.transport.pause_reading()
            if not self._answering:  # or whole bodies would pile up behind that answer, uncounted
                gateway.turns.add(self._resume)

    def _take_body(self) -> bytes | bytearray:
        body, self._body = self._body, b""
        self.gateway.intake_bytes -= len(body)
        return body

    def _stop_reading(self) -> None:
        self._parser, self._in_head, self._in_body = None, False, False
        self._take_body()

    def _reject(self, error: ApiError) -> None:
        """Answer what came before, then this error, and close."""
        self._stop_reading()
        self._requests.append((error, False, True))
        self._next_request()

    def _without_upgrade(self, parser: httptools.HttpRequestParser) -> bytes:
        """Some clients offer HTTP/2 with every request, and llhttp stops there. Read it again without."""
        method = parser.get_method()
        self._parser = httptools.HttpRequestParser(self)
        if method == b"CONNECT":
            self._reject(ApiError(405, "CONNECT is not supported."))
        headers = header_lines(self._headers, frozenset((b"upgrade", b"expect")))
        return b"%b %b HTTP/%b\r\n%b\r\n" % (
            method,
            self._target,
            parser.get_http_version().encode(),
            headers,
        )

    def _version(self) -> str:
        return self._parser.get_http_version() if self._parser else ""


def _head_too_large(limit: int) -> ApiError:
    return ApiError(431, f"The request's headers exceed the limit of {limit} bytes.")


def _body_too_large(limit: int) -> ApiError:
    return ApiError(413, f"The request's body exceeds the limit of {limit} bytes.")
