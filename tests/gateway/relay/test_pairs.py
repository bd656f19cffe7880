"""Prefill/decode pairs, in SGLang's concurrent form and vLLM's sequential one."""

import asyncio

import pytest

from tests.support.mock_engine import MockEngine, until
from tests.support.rig import serving

both_forms = pytest.mark.parametrize("dialect", ["sglang", "vllm"])
ORIGINALS = {"max_tokens": 50, "max_completion_tokens": 50, "min_tokens": 5, "stream": True}


def pair(dialect, **prefill_fields):
    return MockEngine(dialect, role="prefill", **prefill_fields), MockEngine(dialect, role="decode")


async def test_sglangs_halves_get_one_body_with_a_new_room_each_time():
    prefill, decode = pair("sglang", server_info={"disaggregation_bootstrap_port": 9001})
    async with serving(prefill, decode, flags="--pd-disaggregation") as gateway:
        for _ in range(2):
            answer = await gateway.ask(bootstrap_host="elsewhere", bootstrap_room=1, **ORIGINALS)
            assert (answer.is_whole_stream, answer.engine) == (True, decode.url)
            sent = decode.requests[-1].json
            assert sent == prefill.requests[-1].json
            assert (
                sent.items() >= {**ORIGINALS, "bootstrap_host": "127.0.0.1", "bootstrap_port": 9001}.items()
            )
        assert len({1, *(received.json["bootstrap_room"] for received in decode.requests)}) == 3


async def test_vllms_prefill_makes_one_token_and_decode_keeps_the_originals():
    prefill, decode = pair("vllm")
    async with serving(prefill, decode, flags="--vllm-pd-disaggregation --kv-connector nixl") as gateway:
        originals = {**ORIGINALS, "stream_options": {"include_usage": True}}
        answer = await gateway.ask(kv_transfer_params={"remote_host": "elsewhere"}, **originals)
        assert (
            "".join(c["delta"].get("content", "") for e in answer.events for c in e["choices"]) == decode.text
        )
        (first,), (second,) = prefill.requests, decode.requests
        assert first.json.items() >= {"max_tokens": 1, "max_completion_tokens": 1, "stream": False}.items()
        assert not {"min_tokens", "stream_options"} & first.json.keys()
        assert (
            first.json["kv_transfer_params"].items()
            >= {"do_remote_decode": True, "remote_host": None}.items()
        )
        assert second.json.items() >= originals.items()
        assert second.json["kv_transfer_params"] == {"do_remote_prefill": True, "remote_port": prefill.port}
        assert first.headers["x-request-id"] == second.headers["x-request-id"]


@both_forms
async def test_both_stages_have_limits_and_prefill_waits_for_room_in_decode(dialect):
    prefill, decode = pair(dialect)
    limits = {"prefill": 1, "decode": 2}
    groups = {role: {"admission": {"max_inflight_requests": cap}} for role, cap in limits.items()}
    async with serving(prefill, decode, config={"buckets": [{"id": "pair", **groups}]}) as gateway:
        decode.hold()
        tasks = [*await gateway.occupy(prefill), await gateway.enqueue(), await gateway.enqueue()]
        prefill.release()
        await until(lambda: decode.running == 2 and prefill.completed == 2)
        await gateway.until_metric("requests_waiting", 1)
        assert len(prefill.requests) == 2
        decode.release()
        assert {answer.status for answer in await asyncio.gather(*tasks)} == {200}
        assert (prefill.peak, decode.peak) == (1, 2)


@both_forms
async def test_when_either_half_fails_the_client_hears_and_both_slots_free(dialect):
    prefill, decode = engines = pair(dialect)
    early = {"bad_request": 400, "server_error": 500, "server_error_behind_200": 500, "hangs_up": 502}
    cases = [(half, fault, status) for half in engines for fault, status in early.items()]
    async with serving(*engines, flags="--max-inflight-requests 1 --retry-max-retries 0") as gateway:
        for half, fault, status in [*cases, (decode, "dies_mid_stream", 200)]:
            if half is prefill:
                decode.hold()  # a real one has nothing to say until the prompt's blocks arrive
            half.fail(fault, times=2)
            async with asyncio.timeout(5):
                answer = await gateway.ask(stream=True)
            assert (half.role, fault, answer.status, answer.is_whole_stream) == (
                half.role,
                fault,
                status,
                False,
            )
            await until(lambda: not prefill.running and not decode.running)
            half.recover()
            decode.release()
            assert (await gateway.ask(stream=True)).is_whole_stream
        for half in engines:
            decode.hold()
            (leaves,) = await gateway.occupy(half, stream=True)
            leaves.cancel()
            await until(lambda: not prefill.running and not decode.running)
            half.release()


@both_forms
async def test_a_failed_prefill_is_retried_on_another(dialect):
    prefill, decode = pair(dialect)
    broken = MockEngine(dialect, role="prefill")
    async with serving(prefill, broken, decode, flags="--prefill-policy round_robin") as gateway:
        broken.fail("server_error", times=4)
        for _ in range(4):
            assert (await gateway.ask(stream=True)).is_whole_stream
        assert broken.requests


async def test_short_prompts_skip_the_pair():
    prefill, decode = pair("vllm")
    plain = MockEngine()
    buckets = [
        {"id": "short", "max_input_tokens": 100, "plain": {}},
        {"id": "long", "min_input_tokens": 101, "prefill": {}, "decode": {}},
    ]
    async with serving(plain, prefill, decode, config={"buckets": buckets}) as gateway:
        assert [(await gateway.ask("word " * n)).engine for n in (5, 500)] == [plain.url, decode.url]
        assert len(prefill.requests) == 1
