"""Unpacks a request's body."""

import gzip
import zlib
from collections.abc import Callable
from io import BytesIO

import zstandard

from tidegate.wire.errors import ApiError


def _gzip(body: bytes, most_bytes: int) -> bytes:
    return gzip.GzipFile(fileobj=BytesIO(body)).read(most_bytes)


def _deflate(body: bytes, most_bytes: int) -> bytes:
    return zlib.decompressobj().decompress(body, most_bytes)


def _zstd(body: bytes, most_bytes: int) -> bytes:
    return zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(most_bytes)


_READERS: dict[str, Callable[[bytes, int], bytes]] = {
    "gzip": _gzip,
    "x-gzip": _gzip,
    "deflate": _deflate,
    "zstd": _zstd,
}


def require_known(coding: str) -> None:
    if coding not in _READERS:
        raise ApiError(415, f"The content encoding `{coding}` is not supported. Use gzip, deflate or zstd.")


def unpack(coding: str, limit_bytes: int, body: bytes) -> bytes:
    try:
        unpacked = _READERS[coding](body, limit_bytes + 1)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise ApiError(400, f"The body is not valid {coding}: {error}.") from None
    if len(unpacked) > limit_bytes:
        raise ApiError(413, f"Unpacked, the request's body exceeds the limit of {limit_bytes} bytes.")
    return unpacked
