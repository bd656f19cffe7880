"""A body that an engine takes passes, and none takes more memory than is stated."""

import asyncio
import gzip
import json
import zlib

import aiohttp
import psutil
import pytest
import zstandard

from tests.support.messages import CHAT, chat_body
from tests.support.mock_engine import MockEngine
from tests.support.rig import serving, started

JSON = {"content-type": "application/json"}
PACKERS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstandard.compress, "identity": bytes}
ODD_VALUES = [
    *(rb'"cut here \ud83d"', rb'"\ude00 and \uD83D\uD83D\uDE00"', rb'"\\ud83d\ude00"', b'"caf\xe9 \xf0\x9f"'),
    *(b"NaN", b"-Infinity", b"1e999", b"9" * 30),
]


@pytest.mark.parametrize("padding", [0, 2**20], ids=["small", "large"])
async def test_json_that_is_not_quite_valid_is_the_engines_to_judge(padding):
    engine = MockEngine(models=["Infinity"], script=lambda _: (200, {}))
    async with serving(engine) as gateway:
        for value in ODD_VALUES:
            text = b'[{"role":"user","content":%b},{"content":"%b"}]' % (value, b"x" * padding)
            for path, fields in ((CHAT, b'"messages":%b' % text), ("/v1/responses", b'"input":%b' % text)):
                fields += b',"tools":[%b],"other":%b' % (value, value)
                for model in (b',"model":"Infinity"', b""):  # without it, the body is edited
                    answer = await gateway.post(path, data=b"{%b%b}" % (fields, model), headers=JSON)
                    assert answer.status == 200, (value, answer.text)
                    assert engine.requests[-1].raw == b'{%b,"model":"Infinity"}' % fields
        marked = json.dumps(chat_body(model="Infinity")).encode("utf-8-sig")
        assert (await gateway.post(CHAT, data=marked, headers=JSON)).status == 200


@pytest.mark.parametrize("limit", [10**12, 100.0, 7.5, -1, 0, "64"])
async def test_any_limit_on_the_answer_is_the_engines_to_judge(limit):
    engine = MockEngine(script=lambda _: (200, {}))
    async with serving(engine) as gateway:
        assert (await gateway.ask(max_tokens=limit)).status == 200
        assert engine.requests[0].json["max_tokens"] == limit


@pytest.mark.parametrize("coding", PACKERS)
async def test_a_compressed_body_is_served_within_the_limit_once_unpacked(coding):
    def post(data, path=CHAT):
        return gateway.post(path, data=data, headers=JSON | {"content-encoding": coding})

    engine, pack = MockEngine(), PACKERS[coding]
    async with serving(engine, flags=f"--max-body-bytes {2**21}") as gateway:
        for path, length in ((CHAT, 10), (CHAT, 2**20), ("/tokenize", 10)):
            body = json.dumps(chat_body("x" * length)).encode()
            assert (await post(pack(body), path)).status == 200
            assert engine.requests[-1].raw == body and "content-encoding" not in engine.requests[-1].headers
        if coding != "identity":
            assert (await post(pack(b" " * 2**27))).status == 413
            assert f"not valid {coding}" in (await post(b"{}" * 9)).message


async def test_an_unknown_coding_is_named():
    async with serving(MockEngine()) as gateway:
        answer = await gateway.post(CHAT, json=chat_body(), headers={"content-encoding": "lzma"})
        assert (answer.status, "`lzma`" in answer.message) == (415, True)


@pytest.mark.parametrize("size", [100, 2**20])
async def test_a_forms_model_is_read_from_its_field_and_not_from_its_file(size):
    first, second = MockEngine(models=["first"]), MockEngine(models=["second"])
    async with serving(first, second) as gateway:
        decoy = b'Content-Disposition: form-data; name="model"\r\n\r\nfirst\r\n'
        form = aiohttp.FormData()
        form.add_field("file", decoy + bytes(size), filename="model")
        form.add_field("model", "second")
        unquoted = b"--b\r\ncontent-disposition: form-data; name=model\r\n\r\nsecond\r\n--b--\r\n"
        for options in (
            {"data": form},
            {"data": unquoted, "headers": {"content-type": "multipart/form-data; boundary=b"}},
        ):
            assert (await gateway.post("/v1/audio/transcriptions", **options)).engine == second.url
        assert decoy in second.requests[0].raw


def peak_bytes(process):
    def own(each):
        status = open(f"/proc/{each.pid}/status").read()  # noqa: SIM115
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    return sum(map(own, [process, *process.children(recursive=True)]))


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
async def test_a_body_of_countless_small_values_is_refused_before_it_is_decoded(mock):
    def filled(item):
        return b'{"messages":[%b]}' % b",".join([item] * (size_bytes // (len(item) + 1)))

    engine, size_bytes = await mock(script=lambda _: (200, {})), 6 * 2**20
    async with started("--worker-urls", engine.url, fork=False) as gateway:
        await asyncio.gather(*(gateway.ask("x" * 2**20) for _ in range(4)))  # this starts its helpers
        before = peak_bytes(gateway.process)
        for item in (b"[[[[]]]]", b"{}", b'{"a":{}}', b'"ab"', b'["\\"",[]]'):
            assert (await gateway.post(CHAT, data=filled(item))).status == 413
        assert peak_bytes(gateway.process) - before < 10 * size_bytes
        text = json.dumps(chat_body('[{",\\' * 2**20)).encode()
        ids = json.dumps({"prompt": [50_000] * 2**20}, separators=",:").encode()
        assert (await gateway.post(CHAT, data=text)).status == 200
        assert (await gateway.post("/v1/completions", data=ids)).status == 200
