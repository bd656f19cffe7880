"""The size of a prompt and the hashes of its prefixes, from its decoded text and without a tokenizer."""

from array import array
from collections.abc import Iterable
from io import BytesIO
from itertools import accumulate, count, repeat
from operator import xor
from typing import Any

import msgspec
from msgspec import structs
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from tidegate.core.types.request import Size
from tidegate.wire import lax_json
from tidegate.wire.apis import Api
from tidegate.wire.errors import invalid_json
from tidegate.wire.requests.body import Fields

BLOCK_BYTES = 1024
MAX_HASHED_BYTES = 2 * 2**20
MEDIA_TOKENS = 1024  # an image or a clip, whatever its bytes
_MEDIA_TYPES = {
    "image_url",
    "image",
    "input_image",
    "input_audio",
    "audio_url",
    "video_url",
    "file",
    "input_file",
}
_MARKUP = {"type", "images", "cache_control"}  # not text, and a cache marker moves from turn to turn

_decode = msgspec.json.Decoder(float_hook=float).decode


def measure(api: Api, fields: Fields, model: str) -> Size:
    if not api.is_json:
        return Size(counted_tokens=MEDIA_TOKENS)
    try:
        parts = []
        for name in api.prompt_fields:
            if name == "messages":
                if fields.messages is not None:
                    parts.append(fields.messages)
            elif raw := getattr(fields, name):  # tool definitions enter the prompt as JSON
                parts.append(
                    str(raw, "utf-8", "replace") if name == "tools" else lax_json.decode(_decode, raw)
                )
        if api.prompt_lists and len(parts) == 1 and isinstance(parts[0], list) and parts[0]:
            return _measure_list(parts[0], model)
        return _measure_text(parts[0] if len(parts) == 1 and isinstance(parts[0], list) else parts, model)
    except (ValueError, RecursionError) as error:
        raise invalid_json(error) from None


def _measure_list(items: list[Any], model: str) -> Size:
    if isinstance(items[0], int):
        try:
            data = array("I", items).tobytes()
        except (TypeError, OverflowError):
            return _measure_text(items, model)  # llama-server takes ids and strings mixed
        return _hashed(Size(counted_tokens=len(items), exact=True), data, model)
    if len(items) == 1 and isinstance(items[0], list) and items[0]:
        return _measure_list(items[0], model)
    if isinstance(items[0], dict) or len(items) == 1:
        return _measure_text(items, model)
    lengths = [len(item) if isinstance(item, str | list) else 1 for item in items]
    if all(isinstance(item, list) and not (item and isinstance(item[0], dict)) for item in items):
        size = Size(counted_tokens=sum(lengths), exact=True)
    else:
        size = _measure_text(items, model)
    return structs.replace(size, prompts=len(items), longest_share=max(lengths) / max(sum(lengths), 1))


def _measure_text(parts: list[Any], model: str) -> Size:
    texts: list[str] = []
    media = _collect(parts, texts)
    data = b"\n".join(map(str.encode, texts))  # joined first, one emoji would widen all the text
    return _hashed(Size(len(data), media * MEDIA_TOKENS), data, model)


def _collect(values: Iterable[Any], texts: list[str]) -> int:
    """Gather the strings of a message tree, and count its media. Each stands in by its fingerprint."""
    media = 0
    for value in values:
        if type(value) is str:
            texts.append(value)
        elif type(value) is list:
            media += _collect(value, texts)
        elif type(value) is not dict:
            continue
        elif _MARKUP.isdisjoint(value):
            media += _collect(value.values(), texts)
        elif _is_media(value):
            texts.append(xxh3_64_hexdigest(msgspec.json.encode(value)))
            media += 1
        else:
            media += _collect([child for name, child in value.items() if name not in _MARKUP], texts)
    return media


def _is_media(part: dict[str, Any]) -> bool:
    kind = part.get("type")
    if isinstance(kind, str):
        return kind in _MEDIA_TYPES or kind == "base64"  # the source of an Anthropic document
    return bool(part.get("images"))  # an Ollama message


def _hashed(size: Size, data: bytes, model: str) -> Size:
    if len(data) < BLOCK_BYTES:
        return size
    pieces = map(BytesIO(data).read, repeat(BLOCK_BYTES, min(len(data), MAX_HASHED_BYTES) // BLOCK_BYTES))
    # Each is seeded by its place and its model, and chained to those before it, without a Python loop.
    seeds = count(xxh3_64_intdigest(model.encode()) >> 1)
    blocks = list(accumulate(map(xxh3_64_intdigest, pieces, seeds), xor))
    return structs.replace(size, blocks=blocks, block_share=BLOCK_BYTES / len(data))
