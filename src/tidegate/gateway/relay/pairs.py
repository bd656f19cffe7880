"""The prefill half of a prefill/decode pair: SGLang's runs beside the decode, and vLLM's before it."""

import secrets
from typing import Protocol

import msgspec

from tidegate.core.decisions import Start
from tidegate.core.engines.state import Flight
from tidegate.fleet.worker import Worker
from tidegate.gateway.http.messages import Reply
from tidegate.gateway.relay.attempt import Blame, Engines, Failure
from tidegate.gateway.relay.outgoing import Changes, Outgoing
from tidegate.wire.answers import read_answer
from tidegate.wire.apis import NATIVE
from tidegate.wire.errors import ApiError

MAX_ANSWER_BYTES = 16 * 2**20
REMOTE_DECODE = msgspec.json.encode(
    {"do_remote_decode": True, "do_remote_prefill": False}
    | dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
)


class PrefillListener(Protocol):
    """A prefill ends with one call of either."""

    def on_prefill_done(self, flight: Flight, pairing: Changes | None) -> None:
        """`pairing` is what the decode half needs, if that half is yet to be sent."""

    def on_failure(self, failure: Failure) -> None: ...


class PrefillAttempt:
    """Owns the connection to the prefill engine, and its answer, which the client never sees."""

    def __init__(
        self,
        engines: Engines,
        worker: Worker,
        start: Start,
        flight: Flight,
        request: Outgoing,
        listener: PrefillListener,
    ) -> None:
        self._engines, self._flight, self._listener = engines, flight, listener
        self._status, self._answer = 0, bytearray()
        self._worker = worker
        # What both halves carry, if they run side by side.
        self.pairing = _meeting_place(request, worker) if worker.dialect.pairing == "concurrent" else None
        changes = request.changes_for(worker.dialect, start.ticket.model.card)
        message = request.message_for(worker, changes | (self.pairing or _one_token_only(request)))
        timeout_s = start.first_output_timeout_s(flight)
        self._connection = engines.connections.send(
            worker, message, self, engines.connect_timeout_s, timeout_s
        )
        self._is_complete = False

    def close(self) -> None:
        if not self._is_complete:  # or the connection has gone back to the idle ones
            self._connection.close()

    # The connection calls these.

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._status = status

    def on_data(self, data: bytes, complete: bool) -> None:
        self._answer += data[: MAX_ANSWER_BYTES - len(self._answer)]
        if not complete:
            return
        self._is_complete, body = True, bytes(self._answer)
        if body.startswith(b"data:"):
            body = body[len(b"data:") :].partition(b"\n")[0]
        answer = read_answer(body)
        status = self._status if self._status >= 300 else answer.error_status()
        if status is not None:
            self._fail(Reply(status, body))
        else:
            handover = {"kv_transfer_params": bytes(answer.kv_transfer_params) or None}
            self._listener.on_prefill_done(self._flight, None if self.pairing else handover)

    def on_broken(self, cause: str) -> None:
        self._engines.suspect(self._worker)
        self._fail(ApiError(502, f"The prefill engine {cause}."))

    def on_timeout(self) -> None:
        self._fail(ApiError(504, "The prefill engine did not answer in time."))

    def _fail(self, error: Reply | ApiError) -> None:
        self._listener.on_failure(Failure(self._flight, Blame.of_status(error.status), error))


def _one_token_only(request: Outgoing) -> Changes:
    limits = ["max_output_tokens" if request.api.stores_answers else "max_tokens"]
    if request.fields.max_completion_tokens is not None:
        limits.append("max_completion_tokens")
    return {
        "stream": b"false",
        "stream_options": None,
        "min_tokens": None,
        "kv_transfer_params": REMOTE_DECODE,
        **dict.fromkeys(limits, b"1"),
    }


def _meeting_place(request: Outgoing, worker: Worker) -> Changes:
    count = request.prompts if request.api is NATIVE else 1
    place: dict[str, list[object]] = {
        "bootstrap_host": [worker.host] * count,
        "bootstrap_port": [worker.bootstrap_port] * count,
        "bootstrap_room": [secrets.randbits(63) for _ in range(count)],
    }
    return {name: msgspec.json.encode(each if count > 1 else each[0]) for name, each in place.items()}
