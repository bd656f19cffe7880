"""Connections, timeouts, breakers and retries."""

import asyncio
import math

import pytest

from tests.support.messages import chat_body, parse_answers, raw_request
from tests.support.mock_engine import MockEngine, until
from tests.support.rig import reported, serving
from tests.support.stopped_clock import with_stopped_clock

ROUND_ROBIN = "--policy round_robin"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("closes", ["before_the_request", "as_the_request_arrives"])
async def test_idle_closes_cause_no_error_even_without_retries(mock, closes, stream):
    async def status():
        async with gateway.connection() as (reader, writer):
            writer.write(raw_request(chat_body(stream=stream), "connection: close\r\n"))
            return parse_answers(await reader.read())[0].status

    engine = await mock(keep_alive_s=600)
    async with with_stopped_clock(engine, retry_max_retries=0) as gateway:
        connections = gateway.app.engine_connections
        assert await status() == 200 and connections.idle
        if closes == "before_the_request":
            engine.close_connections()
            await until(lambda: not connections.idle)
        else:
            engine.fail("hangs_up")  # to the gateway, this is an idle close that crossed its request
        assert await status() == 200
        assert len(engine.requests) == (2 if closes == "before_the_request" else 3)


async def test_each_timeout_fires_by_itself_and_a_progressing_stream_survives_them():
    engine = MockEngine()

    async def with_only(timeout, **request):
        await gateway.reload({timeout: 0.2})
        return await gateway.ask(**request)

    async with serving(engine, flags="--retry-max-retries 0") as gateway:
        engine.hold()
        answer = await with_only("first_byte_timeout_secs", stream=True)
        assert (answer.status, "no first token" in answer.text) == (504, True)
        answer = await with_only("request_timeout_secs")
        assert (answer.status, "no answer" in answer.text) == (504, True)
        engine.hold(after_tokens=2)
        answer = await with_only("stream_idle_timeout_secs", stream=True)
        assert (answer.status, answer.events[-1]["error"]["code"]) == (200, 504)
        await until(lambda: engine.disconnects == 3)
        engine.release()
        engine.words, engine.token_gap_s = ["word"] * 60, 0.025
        await gateway.reload(
            {f"{name}_timeout_secs": 0.7 for name in ("connect", "first_byte", "stream_idle")}
        )
        streamed, whole = await asyncio.gather(gateway.ask(stream=True), gateway.ask())
        assert streamed.is_whole_stream
        assert whole.status == 200, "a long answer that does not stream is no failure"


async def test_the_connect_timeout():
    engine = MockEngine()
    async with serving(engine, flags="--retry-max-retries 0 --connect-timeout-secs 0.2") as gateway:
        engine.stop_accepting()
        answer = await gateway.ask()
        assert (answer.status, "within 0.2 s" in answer.text) == (502, True)


async def test_a_silent_engine_stalls_no_other_and_is_soon_left_out():
    silent, sound = MockEngine(), MockEngine()
    flags = f"{ROUND_ROBIN} --first-byte-timeout-secs 1 --cb-threshold 2 --cb-cool-down-secs 100"
    async with serving(silent, sound, flags=flags) as gateway:
        silent.fail("silent", math.inf)
        burst = [gateway.ask(stream=True) for _ in range(6)]
        await until(lambda: sound.completed == 3 and silent.running == 3)
        assert {answer.engine for answer in await asyncio.gather(*burst)} == {sound.url}
        await asyncio.sleep(0.3)
        assert {(await gateway.ask(stream=True)).engine for _ in range(4)} == {sound.url}
        assert len(silent.requests) == 3


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "ollama"])
async def test_client_errors_and_full_queues_open_no_breaker_and_spend_no_retry(dialect):
    engine = MockEngine(dialect)
    async with serving(
        engine, flags="--cb-threshold 1 --cb-cool-down-secs 100 --retry-max-retries 0"
    ) as gateway:
        engine.fail("bad_request", times=3)
        assert [(await gateway.ask()).status for _ in range(4)] == [400, 400, 400, 200]
        for fault in ("busy", "rate_limited", "busy_behind_200")[: 2 if dialect == "ollama" else 3]:
            engine.fail(fault, times=2)
            assert (await gateway.ask(stream=True)).is_whole_stream


async def test_an_engine_that_stays_busy_ends_in_our_own_refusal():
    engine = MockEngine()
    async with serving(engine, flags="--queue-timeout-secs 0.3") as gateway:
        engine.fail("busy_behind_200", math.inf)
        answer = await gateway.ask(stream=True)
        assert (answer.status, answer.reason) == (503, "queue_timeout")
        assert len(engine.requests) <= 5, "it is not hammered meanwhile"


async def test_attempts_share_one_budget_and_prefer_another_engine():
    engines = [MockEngine() for _ in range(2)]
    async with serving(*engines, flags="--policy session_aware --cb-threshold 100") as gateway:
        session = {"x-session-id": "s"}
        url = (await gateway.ask(headers=session)).engine
        home, other = sorted(engines, key=lambda engine: engine.url != url)
        for fault in ("server_error", "server_error_behind_200", "dies_after_opening"):
            home.fail(fault)
            answer = await gateway.ask(headers=session, stream=True)
            assert (answer.is_whole_stream, answer.engine) == (True, other.url)
            assert answer.text.count('"role"') == 1
            home.recover()
        for engine in engines:
            engine.fail("server_error", math.inf)
            engine.requests.clear()
        assert (await gateway.ask()).status == 500
        assert sorted(len(engine.requests) for engine in engines) == [1, 2]


async def test_a_breaker_lets_one_trial_through_and_recovers_after_a_cancelled_one():
    engine, full = MockEngine(), MockEngine()
    flags = f"{ROUND_ROBIN} --cb-threshold 2 --cb-cool-down-secs 0.3 --retry-max-retries 0"
    async with serving(engine, full, flags=f"{flags} --max-running-requests 9") as gateway:
        full.other_load["running"] = 9
        await reported(full)
        engine.fail("server_error", times=2)
        assert [(await gateway.ask()).status for _ in range(2)] == [500, 500]
        (trial,) = await gateway.occupy(engine)
        waiters = [await gateway.enqueue() for _ in range(3)]
        assert engine.running == 1
        trial.cancel()
        await gateway.until_metric("requests_waiting", 2)
        engine.release()
        assert {answer.status for answer in await asyncio.gather(*waiters)} == {200}
        await gateway.occupy(engine, 3)


async def test_a_model_that_lost_its_engine_stays_listed_and_its_requests_wait():
    engine = MockEngine()
    async with serving(engine) as gateway:
        (cut_off,) = await gateway.occupy(engine, stream=True)
        await engine.stop()
        await gateway.until_logged("gets no requests")
        await gateway.until_metric("requests_waiting", 1)
        assert (await gateway.get("/ready")).reason == "no_engine"
        assert (await gateway.get("/v1/models")).json["data"][0]["id"] == "m"
        later = await gateway.enqueue(stream=True)
        engine.release()
        await engine.start()
        assert all(answer.is_whole_stream for answer in await asyncio.gather(cut_off, later))
