"""The calls that an engine is sent directly and through Tidegate. Each engine lacks some of the routes."""

import gzip
import json
from typing import NamedTuple

from tidegate.wire import apis

TEXT = "The capital of France is"
MESSAGES = [{"role": "user", "content": TEXT}]
GREEDY = {"temperature": 0, "max_tokens": 6}
OPTIONS = {"options": {"temperature": 0, "num_predict": 6}}
TOOL = {"name": "tide", "description": "The tide.", "parameters": {"type": "object", "properties": {}}}


class Call(NamedTuple):
    name: str
    path: str
    body: bytes | None
    headers: dict[str, str] = {"content-type": "application/json"}
    direct_body: bytes | None = None  # where only Tidegate takes `body`


def calls(model):
    def call(name, path, **fields):
        return Call(f"{path} {name}", path, json.dumps({"model": model, **fields}, separators=",:").encode())

    for path in map(bytes.decode, apis.QUEUED):
        if (fields := _usual_fields(path)) is None:
            yield _upload(path, model)
            continue
        yield call("whole", path, **fields, stream=False)
        if apis.QUEUED[path.encode()].generates:
            yield call("streamed", path, **fields, stream=True)
        yield call(
            "too long", path, **json.loads(json.dumps(fields).replace(TEXT, "tide " * 9000)), stream=False
        )
    for method, path in apis.DIRECT:
        fields = {"messages": MESSAGES} if path.endswith((b"_tokens", b"template")) else {"prompt": TEXT}
        fields |= {"content": TEXT, "input": TEXT, "tokens": [504, 3575]}
        yield (
            call("", path.decode(), **fields)
            if method == b"POST"
            else Call(path.decode(), path.decode(), None)
        )
    yield from (Call(path, path, None) for path in ("/api/tags", "/api/ps", "/v1/responses/resp_none"))

    chat, path = {"messages": MESSAGES, **GREEDY}, "/v1/chat/completions"
    variations = {
        "two samples": {"n": 2},
        "tools": {"tools": [{"type": "function", "function": TOOL}]},
        "logprobs": {"logprobs": True, "top_logprobs": 2},
        "an unknown field": {"novel": {"a": [1.50]}},
        "half an emoji": {"messages": [{"role": "user", "content": "cut here \ud83d"}]},
        "an image": {
            "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
        },
        "no message": {"messages": []},
        "a wrong type": {"top_p": "most"},
        "one token": {"max_tokens": 1},
    }
    for name, fields in variations.items():
        for stream in (False, True):
            yield call(f"{name}, {stream=}", path, **chat | fields, stream=stream)
    yield call("with usage", path, **chat, stream=True, stream_options={"include_usage": True})
    yield call("a list", "/v1/completions", prompt=[TEXT, "One two"], **GREEDY)
    plain = call("", path, **chat)
    yield Call(
        "gzip", path, gzip.compress(plain.body), plain.headers | {"content-encoding": "gzip"}, plain.body
    )


def _usual_fields(path):
    api = apis.QUEUED[path.encode()]
    if api is apis.OLLAMA:
        return {"messages": MESSAGES, **OPTIONS} if path.endswith("chat") else {"prompt": TEXT, **OPTIONS}
    if api is apis.CHAT_BATCH:
        return {"messages": [MESSAGES] * 2, **GREEDY}
    if api is apis.RESPONSES:
        return {"input": TEXT, "temperature": 0, "max_output_tokens": 6}
    if path == "/generate":
        return {"text": TEXT, "sampling_params": {"temperature": 0, "max_new_tokens": 6}}
    if path == "/inference/v1/generate":
        return {"token_ids": [504, 3575], "sampling_params": GREEDY}
    if path == "/infill":
        return {"input_prefix": TEXT, "input_suffix": ".", **GREEDY}
    if api.generates and api.is_json:
        return {"messages": MESSAGES, **GREEDY} if api.needs_messages else {"prompt": TEXT, **GREEDY}
    if "rank" in path:
        return {"query": TEXT, "documents": ["Paris", "Rome"]}
    return {"prompt" if path == "/api/embeddings" else "input": TEXT} if api.is_json else None


def _upload(path, model):
    parts = [f'name="model"\r\n\r\n{model}', 'name="file"; filename="a.wav"\r\n\r\nRIFF']
    body = "".join(f"--edge\r\nContent-Disposition: form-data; {part}\r\n" for part in parts) + "--edge--\r\n"
    return Call(path, path, body.encode(), {"content-type": "multipart/form-data; boundary=edge"})
