"""Engines' pings and extra fields reach the client, and hide no stall."""

import asyncio

import pytest

from tests.support.messages import chat_body, raw_request
from tests.support.mock_engine import MockEngine
from tests.support.mock_engine_answers import DONE, event
from tests.support.rig import serving

PING = b":\n\n"
TOKEN = event({"choices": [{"delta": {"content": "tide"}, "finish_reason": None}]})


async def test_an_engines_pings_pass_while_it_reads_a_long_prompt():
    engine = MockEngine(script=lambda _: [PING, 0.1] * 600)
    async with serving(engine) as gateway, gateway.connection() as (reader, writer), asyncio.timeout(15):
        writer.write(raw_request(chat_body(stream=True)))
        head = await reader.readuntil(b"\r\n\r\n")
        assert b" 200 " in head and b"x-tidegate-engine" in head
        for _ in range(3):
            await reader.readuntil(PING)


async def test_a_stream_that_pings_have_opened_is_still_retried():
    engine = MockEngine()
    failure = event({"error": {"message": "No.", "code": 500}})
    engine.script = lambda _: [PING, 0.8, failure] if len(engine.requests) == 1 else None
    async with serving(engine) as gateway:
        answer = await gateway.ask(stream=True)
        assert answer.body.startswith(PING) and answer.is_whole_stream


@pytest.mark.parametrize("ping", [PING, b": keep-alive\r\n\r\n", b'event: ping\ndata: {"type": "ping"}\n\n'])
async def test_pings_do_not_keep_a_stuck_generation_alive(ping):
    delta = {"type": "content_block_delta", "delta": {"text": "a"}}
    engine = MockEngine(script=lambda _: [event(delta, named=True), *[ping, 0.05] * 1200])
    async with serving(engine, flags="--stream-idle-timeout-secs 0.4") as gateway:
        answer = await gateway.ask(path="/v1/messages", stream=True)
        assert ping in answer.body and answer.events[-1]["error"]["type"] == "timeout_error"


@pytest.mark.parametrize("gap_s", [0, 0.05])
@pytest.mark.parametrize("extra", [{"timings": {"predicted_n": 1}}, {"system_fingerprint": "b1"}, {}])
async def test_what_rides_on_the_hidden_usage_event_moves_to_the_last_one_shown(extra, gap_s):
    finish = {"choices": [{"delta": {}, "finish_reason": "stop"}], "system_fingerprint": None}
    usage = {"choices": [], "usage": {"prompt_tokens": 70, "completion_tokens": 1}, **extra}
    engine = MockEngine("llama-server", script=lambda _: [TOKEN, event(finish), gap_s, event(usage), DONE])
    async with serving(engine) as gateway:
        answer = await gateway.ask(stream=True)
        assert answer.is_whole_stream and answer.events[1:] == [finish | extra]
        await gateway.until_metric("model_prompt_tokens_total", 70)
