"""The request as an engine gets it. docs/engines.md lists the edits."""

import msgspec
from msgspec import Struct

from tidegate.core.types.reports import ModelCard
from tidegate.core.types.request import Arrival
from tidegate.fleet.dialects import Dialect
from tidegate.fleet.worker import Worker
from tidegate.gateway.http.messages import HOP_BY_HOP, HttpRequest
from tidegate.wire.apis import Api
from tidegate.wire.body import PAIRING_FIELDS, Buffer, Fields, Spans, edit

Changes = dict[str, bytes | None]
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


class Outgoing(Struct):
    """Owns a client's request, whole, for as long as it may have to be sent to an engine."""

    http: HttpRequest
    api: Api
    fields: Fields
    spans: Spans | None  # where the fields lie in a large body
    arrival: Arrival
    prompts: int = 1

    def changes_for(self, dialect: Dialect, card: ModelCard) -> Changes:
        fields, arrival = self.fields, self.arrival
        changes: Changes = {}
        if not self.api.is_json:
            return changes
        model = dialect.model_name(card)
        if model != fields.model:
            changes["model"] = msgspec.json.encode(model)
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
        if fields.names_hosts():
            changes.update(dict.fromkeys(PAIRING_FIELDS))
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
