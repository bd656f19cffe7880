"""Seeded ways to cut and to damage bytes."""

import json
from itertools import pairwise

AWKWARD_WORDS = ("tide", " 高", "\n\n", '"error"', '"total_tokens"', "\\", "\u2028", "🌊", "}", ": ping")
HTTP_TOKENS = (
    *(b"\r\n", b"\n", b"\r\n\r\n", b"\0", b"\xff", b" ", b":", b"0\r\n\r\n", b"ffffffffffffffff", b"-1"),
    *(b"content-length: 5\r\n", b"transfer-encoding: chunked\r\n", b"expect: 100-continue\r\n"),
    *(b"connection: upgrade\r\nupgrade: h2c\r\n", b"connection: close\r\n", b"HTTP/1.1 100 Continue\r\n\r\n"),
    *(b"CONNECT ", b"HEAD ", b"HTTP/1.0", b"%ff", b"data:", b"\n\n", b"[DONE]"),
)
JSON_TOKENS = (b"{", b"}", b"[", b"]", b'"', b",", b"\\", b"\\ud800", b"\xff", b"null", b"1e999", b"9" * 5000)
ODD_VALUES = (None, True, -1, 0, 2**70, 1.5, "", "x", "503", "\u0663\u0663\u0663", [], [[]], [None], {}, [{}])


def cut(data, rng, most=400):
    """Pieces of any size, down to single bytes."""
    count = min(most, rng.choice((1, 3, 10, 40, len(data))))
    places = sorted(rng.sample(range(1, len(data)), min(count, len(data) - 1))) if data else []
    return [data[start:end] for start, end in pairwise([0, *places, len(data)])]


def damage(data, rng, tokens):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        if rng.random() < 0.3:
            start = data.rfind(b"\n", 0, start) + 1  # where a header or an event's line begins
        end = start + rng.choice((0, 0, 1, 4, 40))
        data[start:end] = rng.choice((b"", rng.choice(tokens), rng.randbytes(1), data[start:end] * 3))
    return bytes(data)


def confuse(value, rng):
    """Valid JSON of the wrong shape: some of its values are swapped for odd ones."""
    if rng.random() < 0.12:
        return rng.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {name: confuse(child, rng) for name, child in value.items()}
    return [confuse(child, rng) for child in value] if isinstance(value, list) else value


def encode(value, rng):
    style = rng.choice(({}, {"separators": (",", ":")}, {"indent": 1}, {"ensure_ascii": False}))
    return json.dumps(value, **style).encode()
