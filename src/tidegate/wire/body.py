"""Reading the few top-level fields that matter, and the one place that edits a body."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from tidegate.wire.apis import Api
from tidegate.wire.errors import ApiError

Buffer = bytes | bytearray | memoryview
Spans = dict[str, tuple[int, int]]
ABSENT = Raw()
MAX_FIELDS = 256  # at the top of a body that is taken apart, where each costs a search
INT32 = Meta(ge=-(2**31) + 1, le=2**31 - 1)

# They name hosts that an engine will contact, so a client's own are dropped.
PAIRING_FIELDS = ("bootstrap_host", "bootstrap_port", "bootstrap_room", "kv_transfer_params")
_KEPT_IN_OUTLINE = ("prompt_cache_key", "stream_options")
_MULTIPART_MODEL = re.compile(rb'name="model"\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{1,512})\r\n')


class Fields(Struct, gc=False):
    """Prompts stay raw, except `messages`: skipping a long history costs as much as decoding it."""

    model: str | None = None
    stream: bool | None = None
    priority: Annotated[int, INT32] | None = None
    n: Annotated[int, Meta(ge=1)] | None = None
    max_tokens: Annotated[int, INT32] | None = None
    max_completion_tokens: Annotated[int, INT32] | None = None
    max_output_tokens: Annotated[int, INT32] | None = None
    previous_response_id: str | None = None
    prompt_cache_key: Raw = ABSENT  # raw, so that the engine alone judges it
    stream_options: Raw = ABSENT
    bootstrap_host: Raw = ABSENT
    bootstrap_port: Raw = ABSENT
    bootstrap_room: Raw = ABSENT
    kv_transfer_params: Raw = ABSENT
    tools: Raw = ABSENT
    system: Raw = ABSENT
    instructions: Raw = ABSENT
    messages: Any = None  # until the prompt has been measured
    prompt: Raw = ABSENT
    input: Raw = ABSENT
    text: Raw = ABSENT
    content: Raw = ABSENT
    query: Raw = ABSENT
    documents: Raw = ABSENT
    input_ids: Raw = ABSENT
    token_ids: Raw = ABSENT
    input_prefix: Raw = ABSENT
    input_suffix: Raw = ABSENT

    def output_limit(self) -> int | None:
        limit = self.max_completion_tokens or self.max_tokens or self.max_output_tokens
        return limit if limit is not None and limit > 0 else None  # llama-server spells "no limit" as -1

    def names_hosts(self) -> bool:
        return bool(
            self.bootstrap_host or self.bootstrap_port or self.bootstrap_room or self.kv_transfer_params
        )


_decode_fields = msgspec.json.Decoder(Fields, strict=False).decode
_decode_top_level = msgspec.json.Decoder(dict[str, Raw]).decode


def read_fields(api: Api, body: Buffer) -> Fields:
    if not api.is_json:
        match = _MULTIPART_MODEL.search(body)
        return Fields(model=match[1].decode(errors="replace") if match else None)
    try:
        fields = _decode_fields(body)
    except (ValueError, RecursionError) as error:
        raise invalid_json(error) from None
    if api.needs_messages and type(fields.messages) is not list:
        raise ApiError(400, "`messages` is required, and must be an array.", "messages")
    return fields


def invalid_json(error: Exception) -> ApiError:
    if isinstance(error, RecursionError):
        return ApiError(400, "The body's JSON is nested too deeply.")
    if isinstance(error, msgspec.ValidationError):
        field = re.search(r"`\$\.(\w+)", str(error))
        return ApiError(400, f"Invalid body: {error}.", field[1] if field else None)
    return ApiError(400, f"The body is not valid JSON: {error}.")


def outline(api: Api, body: bytes) -> tuple[Fields, Spans]:
    """The fields of a large body without its prompts, and where each top-level value lies in it."""
    fields = read_fields(api, body)
    fields.messages = None
    spans: Spans = {}
    for name, value in _top_level(body).items() if api.is_json else ():
        start = body.find(value)  # any place that holds the same bytes will do
        spans[name] = (start, start + len(value))
        if isinstance(getattr(fields, name, None), Raw):
            setattr(fields, name, value.copy() if name in _KEPT_IN_OUTLINE else Raw(b"0"))
    return fields, spans


def edit(body: Buffer, changes: Mapping[str, bytes | None], spans: Spans | None = None) -> list[Buffer]:
    """Set or remove top-level fields. The order and every other value's bytes are kept."""
    values: dict[str, Buffer | None]
    if spans is None:
        values = {name: memoryview(value) for name, value in _top_level(body).items()}
    else:
        values = {name: memoryview(body)[start:end] for name, (start, end) in spans.items()}
    values.update(changes)
    pieces: list[Buffer] = []
    for name, value in values.items():
        if value is not None:
            pieces += (b"%b%b:" % (b"," if pieces else b"{", msgspec.json.encode(name)), value)
    pieces.append(b"}" if pieces else b"{}")
    return pieces


def _top_level(body: Buffer) -> dict[str, Raw]:
    """It can fail where `read_fields` did not: it decodes every name, and runs deeper in the stack."""
    try:
        values = _decode_top_level(body)
    except (ValueError, RecursionError) as error:
        raise invalid_json(error) from None
    if len(values) > MAX_FIELDS:
        raise ApiError(400, f"The body has {len(values)} top-level fields; the limit is {MAX_FIELDS}.")
    return values
