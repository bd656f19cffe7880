"""One request, from the core's decision to its last byte.

Nothing reaches the client before the first good event. Until then a busy or failed engine costs the
request nothing: it returns to its place in the queue, and errors have the same status, streaming or not.
"""

from __future__ import annotations

import asyncio
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from tidegate.core.engine import Flight
from tidegate.core.outcomes import COMPLETED, Outcome, Usage
from tidegate.core.request import Request
from tidegate.gateway.messages import HOP_BY_HOP, HttpRequest, Reply, error_reply, header_lines
from tidegate.gateway.outgoing import INCLUDE_USAGE, Changes, changes_for, message_for
from tidegate.gateway.pairs import PrefillCall
from tidegate.gateway.refusals import refusal_error
from tidegate.gateway.upstream import EngineConnection
from tidegate.wire.answers import read_answer
from tidegate.wire.apis import Api
from tidegate.wire.body import Fields, Spans
from tidegate.wire.errors import ApiError
from tidegate.wire.prompts import Prompt
from tidegate.wire.streams import EventStream, EventTooLarge

if TYPE_CHECKING:
    from tidegate.gateway.client import ClientConnection
    from tidegate.gateway.gateway import Gateway

MAX_HELD_BYTES = 4 * 2**20  # a longer answer is passed on unread
OPENING_HELD_S = 0.5  # a bare opening event waits this long for a token, or an error, to follow
BUSY_STATUSES = (429, 503)
_DROPPED = HOP_BY_HOP | {b"x-request-id", b"x-tidegate-engine", b"server"}


class Exchange:
    # Defaults, so that a refusal sets up none of the relay's state.
    prompt: Prompt | None = None
    usage: Usage | None = None
    prefill: PrefillCall | None = None
    engine_name: str | None = None
    started_s: float | None = None
    status = 0
    _connection: EngineConnection | None = None
    _stream: EventStream | None = None
    _opening_timer: asyncio.TimerHandle | None = None
    _is_relaying = False

    def __init__(
        self,
        gateway: Gateway,
        client: ClientConnection,
        http: HttpRequest,
        api: Api,
        fields: Fields,
        spans: Spans | None,
        request: Request,
    ) -> None:
        self.gateway, self.client, self.http, self.api = gateway, client, http, api
        self.fields, self.spans, self.request = fields, spans, request
        self.id_header = b"x-request-id: %b\r\n" % request.id.encode()
        request.owner = client.responder = self

    # The core's decisions.

    def refuse(self) -> None:
        assert self.request.refusal is not None
        error = refusal_error(self.request.refusal, self.gateway.config.refusal_status)
        self._reply(error_reply(error, self.api, self.id_header), Outcome.REFUSED)

    def start(self) -> None:
        flight, first_half = self.request.flight, self.request.prefill_flight
        assert flight is not None
        workers = self.gateway.registry.workers
        self.started_s, self._worker = monotonic(), workers[flight.engine.name]
        try:
            if first_half is None:
                self.call_engine({})
            else:
                self.prefill = PrefillCall(self, first_half, workers[first_half.engine.name])
        except ApiError as error:  # its body cannot be edited; whoever freed its slot must not hear of that
            self.gateway.loop.call_soon(self.on_error, error)

    def call_engine(self, pairing: Changes) -> None:
        gateway, config, worker = self.gateway, self.gateway.config, self._worker
        changes = changes_for(self, worker) | pairing
        self.engine_name = worker.url
        self._hides_usage = changes.get("stream_options") is INCLUDE_USAGE
        self._held = bytearray()
        answer_s = config.first_byte_timeout_secs if self.request.stream else config.request_timeout_secs
        message = message_for(self, worker, changes)
        self._connection = gateway.upstreams.send(
            worker, message, self, config.connect_timeout_secs, answer_s
        )

    # The engine's side.

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status, self._headers = status, header_lines(headers, _DROPPED)
        kind = headers.get(b"content-type", b"")
        if status == 200 and kind.startswith((b"text/event-stream", b"application/x-ndjson")):
            self._stream = EventStream(self.api, kind.startswith(b"application"), self._hides_usage)

    def on_data(self, data: bytes, complete: bool) -> None:
        stream, connection, now = self._stream, self._connection, monotonic()
        assert connection is not None
        if complete:
            self._connection = None
        elif stream is None or stream.started:
            connection.deadline_s = now + self.gateway.config.stream_idle_timeout_secs
        if stream is None:
            return self._on_plain_data(data, complete)
        try:
            events = stream.feed(data)
        except EventTooLarge:
            return self.on_broken("sent an event without end")
        if not self._is_relaying or complete or stream.error:
            return self._on_unusual_events(stream, events, complete, now)
        if events:
            self.client.write(events)
        if stream.tokens:
            self.gateway.dispatcher.on_tokens(self.request, stream.tokens, now)
            if self.gateway.dispatcher.decisions:
                self.gateway.carry_out()

    def on_broken(self, cause: str) -> None:
        if self._is_relaying and self._has_whole_stream():
            return self._end_stream(b"", COMPLETED)
        self.gateway.registry.suspect(self._worker)
        self.on_failure(ApiError(502, f"The engine {cause}."), self.request.flight)

    def on_timeout(self) -> None:
        config, stream = self.gateway.config, self._stream
        if stream.started if stream else self._held or self._is_relaying:
            cause = f"was silent for {config.stream_idle_timeout_secs:g} s in the middle of its answer"
        elif self.request.stream:
            cause = f"sent no first token within {config.first_byte_timeout_secs:g} s"
        else:
            cause = f"sent no answer within {config.request_timeout_secs:g} s"
        self.on_failure(ApiError(504, f"The engine {cause}."), self.request.flight)

    def on_engine_error(self, reply: Reply, flight: Flight | None) -> None:
        """The engine answered with an error. If that is the last word, the client gets it unchanged."""
        busy = reply.status in BUSY_STATUSES
        if self._is_relaying:
            self.on_failure(ApiError(502, f"The engine failed with status {reply.status}."), flight)
        elif reply.status < 500 and not busy:
            self._reply(reply._replace(headers=reply.headers + self._own_headers()), Outcome.INVALID)
        elif not self._retry(flight, busy):
            self._reply(reply._replace(headers=reply.headers + self._own_headers()), Outcome.FAILED, flight)

    def on_failure(self, error: ApiError, culprit: Flight | None) -> None:
        if not self._is_relaying:
            if not self._retry(culprit, busy=False):
                outcome = Outcome.FAILED if error.status >= 500 else Outcome.INVALID
                self._reply(error_reply(error, self.api, self._own_headers()), outcome, culprit)
        elif self._stream is not None:
            self._end_stream(self.api.error_event(error), Outcome.FAILED, culprit)
        else:
            self.client.responder = None
            self.client.transport.abort()  # all that is left to say that the body is not whole
            self._finish(Outcome.FAILED, culprit)

    # The client's side.

    def on_client_left(self) -> None:
        # OpenAI's clients hang up at `[DONE]`, which can be before the body's last chunk.
        self._finish(COMPLETED if self._has_whole_stream() else Outcome.CANCELLED)

    def on_client_full(self, full: bool) -> None:
        if self._connection is not None:
            now = monotonic()
            self._connection.pause(full)
            self._connection.deadline_s = now + self.gateway.config.stream_idle_timeout_secs
            self.gateway.dispatcher.on_slow_reader(self.request, now)

    def on_error(self, error: ApiError) -> None:
        self.on_failure(error, None)

    # Inside.

    def _on_plain_data(self, data: bytes, complete: bool) -> None:
        outcome = COMPLETED if self.status < 300 else Outcome.FAILED
        if self._is_relaying:
            return self._end_stream(data, outcome) if complete else self.client.write(data)
        if not complete:
            self._held += data
            return self._start_relaying() if len(self._held) > MAX_HELD_BYTES else None
        body = bytes(self._held) + data if self._held else data
        if self.status >= 300:
            return self.on_engine_error(Reply(self.status, body, self._headers), self.request.flight)
        answer = read_answer(body)
        if (status := answer.error_status()) is not None:
            return self.on_engine_error(Reply(status, body), self.request.flight)
        self.usage = answer.token_usage()
        if self.api.stores_answers:
            self.gateway.stored_answers.add(answer.id, self.engine_name, self.request.tenant)
        self._reply(Reply(self.status, body, self._headers + self._own_headers()), outcome)

    def _on_unusual_events(self, stream: EventStream, events: bytes, complete: bool, now: float) -> None:
        """The first events, the last ones, or an error."""
        request, tokens = self.request, stream.tokens
        if complete:
            events += stream.flush()
        if not self._is_relaying:
            if stream.error is not None and not stream.started:
                return self.on_engine_error(Reply(*stream.error), request.flight)
            if complete and not stream.started and not stream.is_whole:
                return self.on_broken("ended its stream without an answer")
            self._held += events if stream.has_data else b""
            if not (stream.started or complete or len(self._held) > MAX_HELD_BYTES):
                if stream.has_data and self._opening_timer is None:
                    self._opening_timer = self.gateway.loop.call_later(OPENING_HELD_S, self._start_relaying)
                return None
            self._start_relaying()
            events = b""
        if tokens:
            self.gateway.dispatcher.on_tokens(request, tokens, now)
        if stream.error is not None:
            self._end_stream(events, Outcome.FAILED, request.flight if stream.error[0] >= 500 else None)
        elif complete and stream.is_whole:
            self._end_stream(events, COMPLETED)
        elif complete:
            error = ApiError(502, "The engine ended its stream before the answer was complete.")
            self._end_stream(events + self.api.error_event(error), Outcome.FAILED, request.flight)
        else:
            if self._connection is not None and stream.started:
                self._connection.deadline_s = now + self.gateway.config.stream_idle_timeout_secs
            self.gateway.carry_out()

    def _start_relaying(self) -> None:
        if self._is_relaying:
            return
        self._is_relaying = True
        self.http.body, self.fields = b"", Fields()  # there will be no other attempt
        if self.api.stores_answers and self._stream is not None:
            self.gateway.stored_answers.add(self._stream.answer_id, self.engine_name, self.request.tenant)
        self.client.start_stream(self.status, self._headers + self._own_headers(), bytes(self._held))
        self._held.clear()

    def _has_whole_stream(self) -> bool:
        return self._stream is not None and self._stream.has_ended

    def _own_headers(self) -> bytes:
        if self.engine_name is None:
            return self.id_header
        return b"%bx-tidegate-engine: %b\r\n" % (self.id_header, self.engine_name.encode())

    def _retry(self, culprit: Flight | None, busy: bool) -> bool:
        self._hang_up()
        if culprit is None or not self.gateway.dispatcher.retry(self.request, culprit, busy, monotonic()):
            return False
        self._stream = self.engine_name = self.started_s = None
        self.gateway.carry_out()
        return True

    def _hang_up(self) -> None:
        if self._connection is not None:
            self._connection.close()
        if self.prefill is not None:
            self.prefill.connection.close()
        if self._opening_timer is not None:
            self._opening_timer.cancel()
        self._connection = self.prefill = self._opening_timer = None

    def _reply(self, reply: Reply, outcome: Outcome, culprit: Flight | None = None) -> None:
        self.status = reply.status
        self.client.reply(reply)
        self._finish(outcome, culprit)

    def _end_stream(self, events: bytes, outcome: Outcome, culprit: Flight | None = None) -> None:
        self.client.end_stream(events)
        self._finish(outcome, culprit)

    def _finish(self, outcome: Outcome, culprit: Flight | None = None) -> None:
        if self.request.owner is not None:
            self.request.owner = None
            self._hang_up()
            self.gateway.steps.add(partial(self._settle, outcome, culprit))

    def _settle(self, outcome: Outcome, culprit: Flight | None) -> None:
        gateway, request, prompt, now = self.gateway, self.request, self.prompt, monotonic()
        usage = self.usage = self._stream.usage if self._stream else self.usage
        if usage is not None and prompt is not None and not prompt.counted_tokens:
            gateway.dispatcher.fleet.models[request.model].calibrate(prompt.text_bytes, usage.prompt_tokens)
        gateway.dispatcher.finish(request, outcome, now, usage, culprit)
        if gateway.dispatcher.decisions:
            gateway.carry_out()
        gateway.steps.add(partial(gateway.telemetry.on_end, self, now))
