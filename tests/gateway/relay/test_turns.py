"""Agents' turns through the gateway's sockets: they may wait, keep their engine, and are seen."""

import asyncio

import pytest

from tests.support.messages import CHAT
from tests.support.mock_engine import MockEngine
from tests.support.rig import prompts, serving

PACED = "--pacing auto --ttft-slo-ms 300 --max-inflight-requests 1"
AGENT = {"x-session-affinity": "session"}
HISTORY = "A long history. " * 2000


async def test_a_known_clients_turn_outwaits_the_target_that_a_chat_keeps():
    engine = MockEngine(kv_capacity_tokens=50_000)
    async with serving(engine, flags=PACED) as gateway:
        await gateway.occupy(engine)
        turn = await gateway.enqueue(HISTORY, headers=AGENT, stream=True)
        chat = await gateway.ask(stream=True)
        assert (chat.status, chat.json["error"]["reason"]) == (503, "deadline")
        assert await gateway.metric("model_sessions_waiting") == 1
        assert (await gateway.get("/status.json")).json["waiting_sessions"] == 1
        engine.release()
        assert (await turn).status == 200
        assert await gateway.metric("model_sessions_waiting") == 0


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_call_lets_the_next_turn_wait_without_any_header(path, stream):
    engine, request = MockEngine(), {"path": path, "stream": stream, "tools": [{"name": "tide"}]}
    async with serving(engine, flags=PACED) as gateway:
        assert (await gateway.ask(HISTORY, **request)).status == 200
        await gateway.occupy(engine)
        turn = await gateway.enqueue(HISTORY + "The tool's result.", **request)
        await asyncio.sleep(0.6)
        engine.release()
        assert (await turn).status == 200


async def test_each_session_keeps_its_engine_and_counts_as_resident():
    engines = MockEngine(), MockEngine()
    async with serving(*engines, flags="--pacing auto") as gateway:
        for number in range(3):
            for name in "ab":
                text, headers = name + HISTORY + "More. " * number, {"x-session-affinity": name}
                assert (await gateway.ask(text, headers=headers, tools=[{"name": "tide"}])).status == 200
        sessions = [text[0] for text in prompts(engines[0])]
        assert {sessions.count("a"), sessions.count("b")} <= {0, 3}
        engines[0].hold(), engines[1].hold()
        gateway.ask("a" + HISTORY + "More. " * 3, headers={"x-session-affinity": "a"})
        await gateway.until_metric("engine_sessions_resident", lambda sessions: sessions >= 1)
