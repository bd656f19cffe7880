"""The prefill half of a prefill/decode pair: SGLang's runs beside the decode, and vLLM's before it."""

from __future__ import annotations

import secrets
from time import monotonic
from typing import TYPE_CHECKING

import msgspec

from tidegate.core.engine import Flight
from tidegate.fleet.worker import Worker
from tidegate.gateway.messages import Reply
from tidegate.gateway.outgoing import Changes, changes_for, message_for
from tidegate.wire.answers import read_answer
from tidegate.wire.apis import NATIVE
from tidegate.wire.errors import ApiError

if TYPE_CHECKING:
    from tidegate.gateway.exchange import Exchange

MAX_ANSWER_BYTES = 16 * 2**20
REMOTE_DECODE = msgspec.json.encode(
    {"do_remote_decode": True, "do_remote_prefill": False}
    | dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
)


class PrefillCall:
    def __init__(self, exchange: Exchange, flight: Flight, worker: Worker) -> None:
        self._exchange, self._flight, self._worker = exchange, flight, worker
        self._is_sequential = worker.dialect.pairing != "concurrent"
        self._status = 0
        self._answer = bytearray()
        own = self._one_token_only() if self._is_sequential else self._meeting_place()
        config = exchange.gateway.config
        message = message_for(exchange, worker, changes_for(exchange, worker) | own)
        self.connection = exchange.gateway.upstreams.send(
            worker, message, self, config.connect_timeout_secs, config.first_byte_timeout_secs
        )
        if not self._is_sequential:
            exchange.call_engine(own)

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._status = status

    def on_data(self, data: bytes, complete: bool) -> None:
        self._answer += data[: MAX_ANSWER_BYTES - len(self._answer)]
        if not complete:
            return
        exchange, body = self._exchange, bytes(self._answer)
        exchange.prefill = None
        if body.startswith(b"data:"):
            body = body[len(b"data:") :].partition(b"\n")[0]
        answer = read_answer(body)
        status = self._status if self._status >= 300 else answer.error_status()
        if status is not None:
            return exchange.on_engine_error(Reply(status, body), self._flight)
        if self._is_sequential:
            exchange.call_engine({"kv_transfer_params": bytes(answer.kv_transfer_params) or None})
        exchange.gateway.dispatcher.on_prefill_done(exchange.request, monotonic())
        exchange.gateway.carry_out()

    def on_broken(self, cause: str) -> None:
        self._exchange.gateway.registry.suspect(self._worker)
        self._exchange.on_failure(ApiError(502, f"The prefill engine {cause}."), self._flight)

    def on_timeout(self) -> None:
        self._exchange.on_failure(ApiError(504, "The prefill engine did not answer in time."), self._flight)

    def _one_token_only(self) -> Changes:
        fields = self._exchange.fields
        limits = ["max_output_tokens" if self._exchange.api.stores_answers else "max_tokens"]
        if fields.max_completion_tokens is not None:
            limits.append("max_completion_tokens")
        return {
            "stream": b"false",
            "stream_options": None,
            "min_tokens": None,
            "kv_transfer_params": REMOTE_DECODE,
            **dict.fromkeys(limits, b"1"),
        }

    def _meeting_place(self) -> Changes:
        exchange, worker = self._exchange, self._worker
        count = exchange.prompt.count if exchange.prompt and exchange.api is NATIVE else 1
        place: dict[str, list[object]] = {
            "bootstrap_host": [worker.host] * count,
            "bootstrap_port": [worker.bootstrap_port] * count,
            "bootstrap_room": [secrets.randbits(63) for _ in range(count)],
        }
        return {name: msgspec.json.encode(each if count > 1 else each[0]) for name, each in place.items()}
