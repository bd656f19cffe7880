"""The request as an engine gets it. docs/engines.md lists the edits."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from tidegate.fleet.worker import Worker
from tidegate.gateway.messages import HOP_BY_HOP
from tidegate.wire.body import PAIRING_FIELDS, Buffer, edit

if TYPE_CHECKING:
    from tidegate.gateway.exchange import Exchange

Changes = dict[str, bytes | None]
INCLUDE_USAGE = b'{"include_usage":true}'
_DROPPED = HOP_BY_HOP | {
    *b"host expect accept-encoding x-request-id".split(),
    *b"authorization x-api-key proxy-authorization cookie".split(),
    b"x-vllm-priority",  # it would beat the priority that we allowed, as would SGLang's `x-override-*`
}


def is_forwarded(name: bytes) -> bool:
    return name not in _DROPPED and not name.startswith(b"x-override-")


def changes_for(exchange: Exchange, worker: Worker) -> Changes:
    fields, request, dialect = exchange.fields, exchange.request, worker.dialect
    changes: Changes = {}
    if not exchange.api.is_json:
        return changes
    model = dialect.model_name(exchange.gateway.dispatcher.fleet.models[request.model].card)
    if model != fields.model:
        changes["model"] = msgspec.json.encode(model)
    priority = dialect.priority(request.priority)
    if priority != fields.priority and (
        request.priority or fields.priority is not None or dialect.needs_priority
    ):
        changes["priority"] = None if priority is None else b"%d" % priority
    if (
        request.stream
        and exchange.api.has_stream_options
        and dialect.streams_usage
        and not fields.stream_options
    ):
        changes["stream_options"] = INCLUDE_USAGE
    if fields.names_hosts:
        changes.update(dict.fromkeys(PAIRING_FIELDS))
    return changes


def message_for(exchange: Exchange, worker: Worker, changes: Changes) -> list[Buffer]:
    http = exchange.http
    body: list[Buffer] = edit(http.body, changes, exchange.spans) if changes else [http.body]
    lines = b""
    for name, value in http.headers.items():
        if is_forwarded(name):
            lines += b"%b: %b\r\n" % (name, value)
    if worker.api_key is not None:
        lines += f"authorization: Bearer {worker.api_key}\r\n".encode()
    head = b"POST %b%b HTTP/1.1\r\nhost: %b\r\n%b%bcontent-length: %d\r\n\r\n" % (
        worker.base_path.encode(),
        http.target,
        worker.host_header.encode(),
        exchange.id_header,
        lines,
        sum(map(len, body)),
    )
    return [head, *body]
