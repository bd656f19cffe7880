"""The request as an engine gets it. docs/engines.md lists the edits."""

import msgspec
from msgspec import Struct

from tidegate.core.types.request import Arrival
from tidegate.fleet.worker import Worker
from tidegate.gateway.http.messages import HOP_BY_HOP, HttpRequest
from tidegate.gateway.relay.keys import Caller
from tidegate.wire.apis import Api
from tidegate.wire.edits import Changes, Spans, edit
from tidegate.wire.lax_json import Buffer
from tidegate.wire.requests.body import Fields

INCLUDE_USAGE = b'{"include_usage":true}'
_DROPPED = HOP_BY_HOP | {
    *b"host expect accept-encoding x-request-id".split(),
    *b"authorization x-api-key proxy-authorization cookie".split(),
    b"x-vllm-priority",  # it would beat the priority that we allowed, as would SGLang's `x-override-*`
}


def forwarded(headers: dict[bytes, bytes]) -> list[tuple[bytes, bytes]]:
    kept = []
    for header in headers.items():
        if header[0] not in _DROPPED and not header[0].startswith(b"x-override-"):
            kept.append(header)
    return kept


def model_changes(worker: Worker, model: str, asked: str | None, path: bytes) -> Changes:
    """Each engine is sent its own name for the model. Raises `ApiError` if this route cannot take it."""
    card = worker.engine.cards.get(model)
    if card is not None and card.parent is not None:
        fields = worker.dialect.adapter_fields(card, path)
        return {
            name: msgspec.json.encode(value)
            for name, value in fields.items()
            if (name, value) != ("model", asked)
        }
    name = card.name if card is not None else model
    return {} if name == asked else {"model": msgspec.json.encode(name)}


class Outgoing(Struct):
    """Owns a client's request, whole, for as long as it may have to be sent to an engine."""

    http: HttpRequest
    api: Api
    caller: Caller
    fields: Fields
    spans: Spans | None  # where the fields lie in a large body
    arrival: Arrival
    previous_id: str | None = None  # of the response that it continues, as its engine knows it
    prompts: int = 1

    def changes_for(self, worker: Worker) -> Changes:
        fields, arrival, dialect = self.fields, self.arrival, worker.dialect
        if not self.api.is_json:
            return {}
        changes = model_changes(worker, arrival.model, fields.model, self.http.path)
        has_priority = arrival.priority or fields.priority is not None or dialect.needs_priority
        if has_priority and (priority := dialect.priority(arrival.priority)) != fields.priority:
            changes["priority"] = None if priority is None else b"%d" % priority
        if (
            arrival.stream
            and self.api.has_stream_options
            and dialect.streams_usage
            and not fields.stream_options
        ):
            changes["stream_options"] = INCLUDE_USAGE
        if fields.may_name_hosts():
            changes |= fields.without_hosts()
        if self.previous_id != fields.previous_response_id:
            changes["previous_response_id"] = msgspec.json.encode(self.previous_id)
        if fields.request_id and self.api.stores_answers and self.caller.key_digests:
            changes["request_id"] = None  # it becomes the response's id, which could be another tenant's
        return changes

    def message_for(self, worker: Worker, changes: Changes) -> list[Buffer]:
        """Raises `ApiError` if the body cannot be edited."""
        http = self.http
        body: list[Buffer] = edit(http.body, changes, self.spans) if changes else [http.body]
        lines = b""
        for header in forwarded(http.headers):
            lines += b"%b: %b\r\n" % header
        if worker.api_key is not None:
            lines += f"authorization: Bearer {worker.api_key}\r\n".encode()
        if not self.api.takes_priority:
            lines += worker.dialect.priority_line(self.arrival.priority)
        head = b"POST %b%b HTTP/1.1\r\nhost: %b\r\nx-request-id: %b\r\n%bcontent-length: %d\r\n\r\n" % (
            worker.wire_base_path,
            http.target,
            worker.wire_host,
            self.arrival.id.encode(),
            lines,
            sum(map(len, body)) if changes else len(http.body),
        )
        return [head, *body]

    def drop_body(self) -> None:
        self.http.body, self.fields = b"", Fields()
