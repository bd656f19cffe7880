"""Sessions by the ids that real clients send, and what the request log says of their turns."""

import json

import aiohttp
import pytest

from tests.support.messages import CHAT, chat_body
from tests.support.mock_engine import MockEngine, until
from tests.support.rig import serving
from tidegate.gateway.intake.offload import LARGE_BODY_BYTES

CLAUDE, SUBAGENT = "x-claude-code-session-id", "x-claude-code-agent-id"
HEADERS = (
    *("x-session-id", "x-sgl-routing-key", CLAUDE, "session-id", "session_id", "thread-id"),
    *("x-session-affinity", "X-OpenWebUI-Chat-Id", "x-litellm-session-id"),
)


@pytest.fixture
async def logged(serve, engine, tmp_path):
    """Sends the requests that a function makes, one by one, and gives their lines of the request log."""
    path = tmp_path / "requests.jsonl"
    gateway = await serve(engine, request_log=str(path))

    async def lines_of(requests):
        before, statuses = path.read_text().count("\n"), []
        for request in requests(gateway):
            statuses.append((await request).status)
        assert set(statuses) == {200}
        await until(lambda: path.read_text().count("\n") == before + len(statuses))
        assert "private" not in path.read_text()
        return [json.loads(line) for line in path.read_text().splitlines()[before:]]

    return lines_of


async def test_every_clients_id_names_a_session(logged):
    def requests(gateway):
        for name in ("private-1", "private-2"):
            yield from (gateway.ask(headers={header: name}) for header in HEADERS)
            yield gateway.ask(prompt_cache_key=name)
            yield gateway.ask("x" * (LARGE_BODY_BYTES + 1), prompt_cache_key=name)
            yield gateway.ask(headers={"x-session-id": name, CLAUDE: "other"}, prompt_cache_key="other")

    sessions = [line["session"] for line in await logged(requests)]
    first, second = sessions[0], sessions[-1]
    assert sessions == [first] * (len(HEADERS) + 3) + [second] * (len(HEADERS) + 3)
    assert first != second and all(0 <= session < 2**48 for session in sessions)


async def test_subagents_and_tenants_have_sessions_of_their_own(logged):
    histories = [
        {CLAUDE: "s"},
        {CLAUDE: "s", SUBAGENT: "a"},
        {CLAUDE: "s", SUBAGENT: "b"},
        {CLAUDE: "t", SUBAGENT: "a"},
        {"session-id": "u", "thread-id": "u"},
        {"session-id": "u", "thread-id": "v"},
        {CLAUDE: "s", "x-tenant-id": "one"},
        {CLAUDE: "s", "x-tenant-id": "two"},
    ]
    lines = await logged(lambda gateway: (gateway.ask(headers=each) for each in histories * 2))
    sessions = [line["session"] for line in lines]
    assert sessions == sessions[: len(histories)] * 2 and len(set(sessions)) == len(histories)


async def test_an_id_that_is_empty_or_no_text_names_none(logged):
    def requests(gateway):
        yield from (gateway.ask(headers=each) for each in ({}, {"session-id": ""}, {SUBAGENT: "a"}))
        yield from (gateway.ask(prompt_cache_key=key) for key in ("", None, 123, ["key"]))

    assert {line["session"] for line in await logged(requests)} == {None}


async def test_the_log_says_which_whole_answers_ended_in_a_tool_call(logged, engine):
    def requests(gateway):
        for path in (CHAT, "/v1/responses", "/v1/messages"):
            for stream in (False, True):
                yield gateway.ask(path=path, stream=stream)
                yield gateway.ask(path=path, stream=stream, tools=[{"name": "tide"}])
        engine.fail("dies_mid_stream")
        yield gateway.ask(stream=True, tools=[{"name": "tide"}])

    assert [line["tool_call"] for line in await logged(requests)] == [False, True] * 6 + [False]


async def test_an_agent_keeps_its_engine_from_whichever_address_it_calls():
    async with serving(MockEngine(), MockEngine(), flags="--policy session_aware") as gateway:

        async def homes(address):
            engines = []
            async with aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(local_addr=(address, 0))
            ) as client:
                for name in range(30):
                    headers = {CLAUDE: str(name)}
                    async with client.post(gateway.url + CHAT, json=chat_body(), headers=headers) as answer:
                        engines.append(answer.headers["x-tidegate-engine"])
            return engines

        first = await homes("127.0.0.1")
        assert len(set(first)) == 2 and await homes("127.0.0.2") == first
