"""The size of a prompt and the hashes of its prefixes, from its decoded text and without a tokenizer."""

from array import array
from collections.abc import Iterable
from itertools import accumulate, count
from operator import xor
from struct import unpack_from
from typing import Any

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from tidegate.wire.apis import Api
from tidegate.wire.body import Fields, invalid_json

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

_decode = msgspec.json.Decoder().decode


class Prompt(Struct, gc=False):
    text_bytes: int = 0
    counted_tokens: int = 0  # token ids, or a tokenizer's count, or what media cost
    count: int = 1  # the prompts in a list
    longest_share: float = 1.0
    exact: bool = False
    blocks: list[int] | tuple[()] = ()
    block_share: float = 0.0  # of the whole prompt


def measure(api: Api, fields: Fields, model: str) -> Prompt:
    if not api.is_json:
        return Prompt(counted_tokens=MEDIA_TOKENS)
    try:
        parts = [
            # Tool definitions enter the prompt as JSON.
            str(raw, "utf-8") if name == "tools" else _decode(raw)
            for name in api.prompt_fields
            if (raw := getattr(fields, name))
        ]
        if api.prompt_lists and len(parts) == 1 and isinstance(parts[0], list) and parts[0]:
            return _measure_list(parts[0], model)
        return _measure_text(parts[0] if len(parts) == 1 and isinstance(parts[0], list) else parts, model)
    except (ValueError, RecursionError) as error:
        raise invalid_json(error) from None


def _measure_list(items: list[Any], model: str) -> Prompt:
    if isinstance(items[0], int):
        try:
            data = array("I", items).tobytes()
        except (TypeError, OverflowError):
            return _measure_text(items, model)  # llama-server takes ids and strings mixed
        return _hashed(Prompt(counted_tokens=len(items), exact=True), data, model)
    if len(items) == 1 and isinstance(items[0], list) and items[0]:
        return _measure_list(items[0], model)
    if isinstance(items[0], dict) or len(items) == 1:
        return _measure_text(items, model)
    lengths = [len(item) if isinstance(item, str | list) else 1 for item in items]
    if all(isinstance(item, list) for item in items):
        prompt = Prompt(counted_tokens=sum(lengths), exact=True)
    else:
        prompt = _measure_text(items, model)
    prompt.count, prompt.longest_share = len(items), max(lengths) / max(sum(lengths), 1)
    return prompt


def _measure_text(parts: list[Any], model: str) -> Prompt:
    texts: list[str] = []
    media = _collect(parts, texts)
    data = "\n".join(texts).encode()
    return _hashed(Prompt(len(data), media * MEDIA_TOKENS), data, model)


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


def _hashed(prompt: Prompt, data: bytes, model: str) -> Prompt:
    if len(data) >= BLOCK_BYTES:
        pieces = unpack_from(f"{BLOCK_BYTES}s" * (min(len(data), MAX_HASHED_BYTES) // BLOCK_BYTES), data)
        # Each is seeded by its place and its model, and chained to those before it, without a Python loop.
        seeds = count(xxh3_64_intdigest(model.encode()) >> 1)
        prompt.blocks = list(accumulate(map(xxh3_64_intdigest, pieces, seeds), xor))
        prompt.block_share = BLOCK_BYTES / len(data)
    return prompt
