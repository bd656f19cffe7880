"""A gateway process, seen from the event loop on which its mock engines run."""

import asyncio
import contextlib
import http.client
import io
import json
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.gateway import running
from tests.support.mock_engine import until

CHAT = "/v1/chat/completions"
ADMIN_KEY = "admin-secret"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def chat_body(text="Hello", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **fields}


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
        """The next answer follows."""


def parse_answers(data, method="POST"):
    """Everything that came on a connection, as the standard library reads it."""
    recording, answers = _Recording(data), []
    while recording.tell() < len(data):
        response = http.client.HTTPResponse(recording, method=method)
        response.begin()
        answers.append(Answer(response.status, response.headers, response.read()))
    return answers


class Gateway:
    def __init__(self, server, session):
        self.server, self.url, self._session = server, server.url, session
        self.process = psutil.Process(server.process.pid)

    async def call(self, method, path, **options):
        async with self._session.request(method, self.url + path, **options) as answer:
            return Answer(answer.status, answer.headers, await answer.read())

    async def get(self, path, headers=None):
        return await self.call("GET", path, headers=headers)

    async def admin(self, method, path, **options):
        return await self.call(method, path, headers=bearer(ADMIN_KEY), **options)

    def chat(self, text="Hello", headers=None, **fields):
        """It starts at once. Await it for the answer, or cancel it to hang up."""
        return asyncio.create_task(self.call("POST", CHAT, json=chat_body(text, **fields), headers=headers))

    @contextlib.asynccontextmanager
    async def connection(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()

    async def send(self, data):
        """The answers to these bytes, up to the gateway's closing the connection."""
        async with self.connection() as (reader, writer), asyncio.timeout(15):
            writer.write(data)
            return parse_answers(await reader.read())

    async def samples(self):
        page = (await self.get("/metrics")).body.decode()
        return [sample for family in text_string_to_metric_families(page) for sample in family.samples]

    async def metric(self, name, **labels):
        """The sum of the series that have these labels, or `None` if there is none."""
        named = [s for s in await self.samples() if s.name == f"tidegate_{name}"]
        values = [s.value for s in named if labels.items() <= s.labels.items()]
        return sum(values) if values else None

    async def until_metric(self, name, wanted, **labels):
        """`wanted` is a value, or a test of one."""

        async def holds():
            await asyncio.sleep(0.02)
            value = await self.metric(name, **labels)
            return value is not None and wanted(value) if callable(wanted) else value == wanted

        await until(holds)

    async def until_status(self, path, status):
        async def holds():
            assert self._poll() is None, self.server.log()
            with contextlib.suppress(aiohttp.ClientConnectorError):
                return (await self.get(path)).status == status

        await until(holds, 60)

    async def until_logged(self, text):
        await until(lambda: text in self.server.log())

    def access_log(self):
        lines = self.server.log().splitlines()
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]

    async def exit_code(self):
        await until(lambda: self._poll() is not None)
        return self._poll()

    def _poll(self):
        process = self.server.process
        return process.poll() if isinstance(process, subprocess.Popen) else process.exitcode


@contextlib.asynccontextmanager
async def connected(starting, wait_for="/ready", tls=None):
    """The server that `starting` gives. With `tls`, the client's context, it is called by https."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=tls or True)) as session:
        with starting as server:
            gateway = Gateway(server, session)
            if tls:
                gateway.url = gateway.url.replace("http:", "https:")
            await gateway.until_status(wait_for, 200)
            yield gateway


def serving(*arguments, port=None):
    """`tidegate serve`, started as a user would."""
    return connected(running("serve", *arguments, wait_for=None, port=port))
