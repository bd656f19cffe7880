"""A busy engine, a broken one and a bad request are told apart, in every API and behind any status."""

import asyncio
import json

import pytest

from tests.support.messages import CHAT, GENERATING
from tests.support.mock_engine import MockEngine, until
from tests.support.mock_engine_answers import DONE, aborted, event, sglang_refusal
from tests.support.rig import serving

ROUND_ROBIN = "--policy round_robin"
NO_MERCY = f"{ROUND_ROBIN} --retry-max-retries 0 --cb-threshold 1 --cb-cool-down-secs 100"
both_ways = pytest.mark.parametrize("stream", [False, True])


def ask(gateway, path, stream):
    if path in GENERATING:
        return gateway.ask(path=path, stream=stream)
    return gateway.post(path, json={"text": "Hello", "stream": stream})


def without_tokenizer(received):
    return 500, {"error": {"message": "cannot schedule new futures after shutdown", "code": 500}}


def void_response(received):
    whole = {"id": "r", "status": "completed", "output": [], "usage": {"input_tokens": 5, "output_tokens": 0}}
    return (
        [event({"type": "response.completed", "response": whole})]
        if received.json["stream"]
        else (200, whole)
    )


@both_ways
@pytest.mark.parametrize(
    ("path", "script"),
    [*((path, aborted) for path in GENERATING), (CHAT, without_tokenizer), ("/v1/responses", void_response)],
)
async def test_a_stopping_engine_loses_no_request_and_draws_few(path, script, stream):
    stopping, sound = MockEngine(script=script), MockEngine(token_gap_s=0.002)
    async with serving(stopping, sound, flags="--retry-max-retries 0") as gateway:
        for _ in range(15):
            answers = await asyncio.gather(*(ask(gateway, path, stream) for _ in range(2)))
            assert {(answer.status, answer.engine) for answer in answers} == {(200, sound.url)}
        assert 1 <= len(stopping.requests) <= 8


@pytest.mark.parametrize("path", GENERATING)
async def test_an_abort_after_output_ends_in_an_error_event(path):
    engine = MockEngine(script=lambda received: aborted(received, words=["The"]))
    async with serving(engine) as gateway:
        answer = await ask(gateway, path, stream=True)
        assert "The" in answer.text and "aborted the request" in answer.events[-1]["error"]["message"]
        assert "[DONE]" not in answer.text and "message_stop" not in answer.text
        await gateway.until_metric("requests_total", 1, outcome="failed")


@pytest.mark.parametrize("path", [*GENERATING, "/generate"])
@pytest.mark.parametrize("nothing", [[], [b": ping\n\n"], [DONE], (200, b"")], ids=str)
async def test_an_answer_with_nothing_in_it_is_no_success(path, nothing):
    async with serving(MockEngine(script=lambda _: nothing)) as gateway:
        assert (await ask(gateway, path, stream=isinstance(nothing, list))).status == 502


@both_ways
async def test_empty_text_unknown_shapes_and_talk_of_aborts_pass(stream):
    engine = MockEngine()
    async with serving(engine, flags=NO_MERCY) as gateway:
        for engine.words in ([""], ['"finish_reason":"abort"', '"stop_reason":null', '{"error":1}']):
            for path in GENERATING:
                assert (await ask(gateway, path, stream)).status == 200
        for shape in ({"novel": [1]}, [], 7, {"choices": 3, "usage": "none"}):
            engine.script = lambda _, shape=shape: [event(shape), DONE] if stream else (200, shape)
            answer = await gateway.ask(stream=stream)
            assert (answer.status, json.dumps(shape) in answer.text) == (200, True)
        await gateway.until_metric("requests_total", 12, outcome="completed")


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/generate"])
async def test_sglangs_full_queue_is_no_fault_on_any_route(path):
    def script(received):
        if len(engine.requests) <= 3:
            return sglang_refusal(received)
        return [event({"text": "tide"}), DONE] if path == "/generate" else None

    engine = MockEngine("sglang", script=script)
    async with serving(engine, flags=NO_MERCY) as gateway:
        answer = await ask(gateway, path, stream=True)
        assert (answer.status, "queue is full" in answer.text, len(engine.requests)) == (200, False, 4)


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages", "/generate"])
async def test_a_prefills_error_behind_a_200_is_seen_at_once_on_any_route(path):
    prefill, decode = MockEngine("sglang", role="prefill"), MockEngine("sglang", role="decode")
    prefill.script = lambda received: [*sglang_refusal(received), 60]
    async with serving(prefill, decode, flags="--pd-disaggregation --queue-timeout-secs 0.3") as gateway:
        assert (await ask(gateway, path, stream=True)).reason == "queue_timeout"
        assert len(prefill.requests) > 1
        await until(lambda: not decode.running)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("fault", [500, 501, "mid_stream"])
async def test_requests_that_no_engine_can_serve_shut_none(count, fault):
    def script(received):
        if b"poison" not in received.raw:
            return None
        error = {"error": {"code": 500, "message": "Failed to parse input at pos 0"}}
        token = event({"choices": [{"delta": {"content": "a"}}]})
        return [token, event(error)] if fault == "mid_stream" else (fault, error)

    engines = [MockEngine("llama-server", script=script) for _ in range(count)]
    async with serving(*engines, flags=f"{ROUND_ROBIN} --cb-cool-down-secs 100") as gateway:
        answers = await asyncio.gather(*(gateway.ask("poison" + "!" * n, stream=True) for n in range(16)))
        assert {answer.status for answer in answers} == {200 if fault == "mid_stream" else fault}
        assert all("Failed to parse" in answer.text for answer in answers)
        assert len({(await gateway.ask()).engine for _ in range(count)}) == count


async def test_llama_servers_full_context_is_retried_and_a_clients_echo_of_it_is_not():
    def script(received):
        if b"echo" in received.raw:
            return 400, {"error": {"message": "Unknown role: The request queue is full."}}
        return (
            (500, {"error": {"message": "Context size has been exceeded."}})
            if len(engine.requests) == 1
            else None
        )

    engine = MockEngine("llama-server", script=script)
    async with serving(engine) as gateway:
        assert [(await gateway.ask(text)).status for text in ("Hello", "echo")] == [200, 400]
        assert len(engine.requests) == 3
