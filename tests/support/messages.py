"""Requests as tests send them, and answers as tests read them."""

import http.client
import io
import json
from collections.abc import Mapping
from typing import NamedTuple

CHAT = "/v1/chat/completions"
BODIES = {
    CHAT: lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/completions": lambda text: {"prompt": text},
    "/v1/responses": lambda text: {"input": text},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 64},
    "/v1/embeddings": lambda text: {"input": text},
}
GENERATING = list(BODIES)[:4]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def chat_body(text="Hello", **fields):
    return {"model": "m", **BODIES[CHAT](text), **fields}


def raw_request(body=None, headers="", version="1.1", path=CHAT):
    body = body if isinstance(body, bytes) else json.dumps(body or chat_body()).encode()
    head = f"POST {path} HTTP/{version}\r\nhost: x\r\ncontent-type: application/json\r\n{headers}"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def text(self):
        return self.body.decode()

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.text.splitlines() if line.startswith("data: {")]

    @property
    def engine(self):
        return self.headers.get("x-tidegate-engine")

    @property
    def message(self):
        return self.json["error"]["message"]

    @property
    def reason(self):
        return self.headers.get("x-tidegate-reason")

    @property
    def is_whole_stream(self):
        return self.status == 200 and self.body.endswith(b"data: [DONE]\n\n") and b'"error"' not in self.body


class _Recording(io.BytesIO):
    def makefile(self, mode):
        return self

    def close(self):
        """Stay open: the next answer is read from the same bytes."""


def parse_answers(data, method="POST"):
    """Everything that came on a connection, as the standard library reads it."""
    recording, answers = _Recording(data), []
    while recording.tell() < len(data):
        response = http.client.HTTPResponse(recording, method=method)
        response.begin()
        answers.append(Answer(response.status, response.headers, response.read()))
    return answers
