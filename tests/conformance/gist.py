"""What two answers to one call must have in common: all but ids, times, and how a stream's text is cut."""

import json
import re
from collections import defaultdict

_VARIES = re.compile(
    r"(^|[._])(id|created|at|duration|seed|slot|timings|ts|time|latency|metrics)($|[._])|cache"
)
_TEXT = ("content", "text", "delta", "response", "arguments", "token_ids", "tokens")


def gist(status, content_type, body):
    """Each leaf's values by its path, the order of a stream's kinds of event, and its last fields."""
    values, kinds, fields = defaultdict(list), [], None
    for payload in _payloads(content_type, body):
        leaves = list(_leaves(payload, ""))
        for path, value in leaves:
            values[path].append("varies" if _VARIES.search(path) else value)
        kind, fields = (
            (payload.get("type"), sorted(payload)) if isinstance(payload, dict) else (payload, fields)
        )
        kinds += [] if kind in kinds[-1:] or isinstance(kind, list) else [kind]
    merged = {
        path: "".join(map(str, each))
        if path.endswith(_TEXT) and "varies" not in each
        else sorted(set(map(str, each)))
        for path, each in values.items()
    }
    return {"status": status, "content type": content_type, "events": kinds, "last fields": fields, **merged}


def _payloads(content_type, body):
    text = body.decode(errors="replace")
    if content_type == "text/event-stream":
        pieces = [line[5:].strip() for line in text.split("\n") if line.startswith("data:")]
    else:
        pieces = text.strip().split("\n") if content_type.endswith("ndjson") else [text]
    for piece in pieces:
        try:
            yield json.loads(piece)
        except ValueError:
            yield piece


def _leaves(value, path):
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _leaves(
                child, f"{path}[{value['index']}].{name}" if "index" in value else f"{path}.{name}"
            )
    elif isinstance(value, list):
        for child in value:
            yield from _leaves(child, path)
    else:
        yield path, round(value, 2) if isinstance(value, float) else value
