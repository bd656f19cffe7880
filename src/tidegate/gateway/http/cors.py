"""Lets the pages of some origins call the API from a browser."""

import re
from collections.abc import Iterable

from tidegate.gateway.http.messages import HttpRequest, Reply

PREFLIGHT_AGE_S = 7200  # the most that Chromium keeps one
_EXPOSED = (
    b"retry-after, retry-after-ms, x-request-id, x-tidegate-engine, x-tidegate-model, x-tidegate-reason"
)
_ENGINES_OWN = re.compile(rb"^access-control-.*\n", re.MULTILINE)
_VARY = b"vary: origin\r\n"
_ALLOWING = _VARY + b"access-control-allow-origin: %b\r\n"
_ALLOWING_ANSWER = _ALLOWING + b"access-control-expose-headers: " + _EXPOSED + b"\r\n"


class Cors:
    def __init__(self, origins: Iterable[str]) -> None:
        self._origins = {origin.encode() for origin in origins}

    def header_lines(self, http: HttpRequest) -> bytes:
        """For its answer. The request loses its origin, which an engine would judge by its own list."""
        origin = http.headers.pop(b"origin")
        if origin not in self._origins and b"*" not in self._origins:
            return _VARY
        if http.method != b"OPTIONS":
            return _ALLOWING_ANSWER % origin
        return _ALLOWING % origin + (
            b"access-control-allow-methods: GET, POST, DELETE\r\n"
            b"access-control-allow-headers: %b\r\n"
            b"access-control-allow-private-network: true\r\n"
            b"access-control-max-age: %d\r\n"
        ) % (http.headers.get(b"access-control-request-headers", b""), PREFLIGHT_AGE_S)


def preflight_reply(lines: bytes) -> Reply:
    """It needs no key, since a browser sends none."""
    if lines == _VARY:
        return Reply(403, b"This origin is not in `cors_origins`.", b"content-type: text/plain\r\n")
    return Reply(200, b"", b"")


def with_cors(headers: bytes, lines: bytes) -> bytes:
    """Most engines allow every origin, and ours is the only list that counts."""
    return (_ENGINES_OWN.sub(b"", headers) if b"access-control-" in headers else headers) + lines
