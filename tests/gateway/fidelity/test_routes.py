"""Every route is accounted for, and goes to the engines that have it."""

import asyncio
import json

import pytest

from tests.support.messages import CHAT
from tests.support.mock_engine import MockEngine, until
from tests.support.mock_engine_answers import event
from tests.support.rig import serving
from tidegate.wire import apis

META = {"meta_info": {"prompt_tokens": 700, "completion_tokens": 50}}
CACHED = {"input_tokens": 8, "cache_read_input_tokens": 192, "cache_creation_input_tokens": 500}
MESSAGE = {"type": "message", "stop_reason": "end_turn", "usage": CACHED | {"output_tokens": 50}}
MESSAGE_EVENTS = [
    {"type": "message_start", "message": {"usage": CACHED}},
    {"type": "content_block_delta"},
    {"type": "message_delta", "usage": {"input_tokens": 8, "output_tokens": 50}},
    {"type": "message_stop"},
]
LLAMA = {"content": "a", "tokens_evaluated": 700, "tokens_predicted": 50}
TWO_SAMPLES = {"sampling_params": {"n": 2}}


@pytest.mark.parametrize(
    ("path", "fields", "answer", "output_tokens"),
    [
        ("/v1/messages", {}, (200, MESSAGE), 50),
        ("/v1/messages", {}, [event(each, named=True) for each in MESSAGE_EVENTS], 50),
        ("/generate", {}, (200, META), 50),
        ("/generate", TWO_SAMPLES, (200, [META, META]), 100),
        ("/generate", TWO_SAMPLES, [event(META | {"index": index}) for index in (0, 1, 0, 1)], 100),
        ("/completion", {}, (200, LLAMA), 50),
        ("/completion", {"n_cmpl": 3}, (200, [LLAMA] * 3), 150),
        ("/completion", {}, [event({"content": "a"}), 0.02, event(LLAMA)], 50),
        ("/api/generate", {}, (200, {"prompt_eval_count": 700, "eval_count": 50}), 50),
    ],
)
async def test_usage_is_read_on_every_route(path, fields, answer, output_tokens):
    async with serving(MockEngine(script=lambda _: answer)) as gateway:
        body = {"messages": [], "stream": isinstance(answer, list), **fields}
        assert (await gateway.post(path, json=body)).status == 200
        await gateway.until_metric("model_prompt_tokens_total", 700)
        assert await gateway.metric("model_output_tokens_total") == output_tokens


async def test_sequences_are_counted_however_they_are_spelled():
    conversations = [[{"role": "user", "content": "a"}]] * 5
    async with serving(MockEngine(), flags="--max-sequences-per-request 4") as gateway:
        for path, body in (
            ("/generate", {"text": "a", "sampling_params": {"n": 5}}),
            ("/generate", {"text": ["a", "b"], "sampling_params": [{"n": 1}, {"n": "3"}]}),
            ("/inference/v1/generate", {"token_ids": [1], "n": 1, "sampling_params": {"n": 5.0}}),
            ("/completion", {"prompt": "a", "n_cmpl": 5}),
            (CHAT, {"messages": [], "n_cmpl": 5}),
            ("/v1/chat/completions/batch", {"messages": conversations}),
        ):
            answer = await gateway.post(path, json=body)
            assert (answer.status, "the limit is 4" in answer.text) == (400, True), body


async def test_the_limit_on_an_answer_is_read_however_it_is_spelled(tmp_path):
    bodies = {
        "/generate": {"sampling_params": {"max_new_tokens": 7}},
        "/inference/v1/generate": {"sampling_params": {"max_tokens": 7}},
        "/completion": {"n_predict": 7},
        "/api/generate": {"options": {"num_predict": 7}, "stream": False},
    }
    async with serving(MockEngine(), flags=f"--request-log {(log := tmp_path / 'log')}") as gateway:
        for path, body in bodies.items():
            await gateway.post(path, json={"prompt": "a", **body})
        await until(lambda: log.read_text().count("\n") == len(bodies))
    assert {json.loads(line)["max_output_tokens"] for line in log.read_text().splitlines()} == {7}


async def test_no_field_that_names_a_host_passes_on_any_route():
    host = {"remote_host": "elsewhere.invalid"}
    nested = {"kv_transfer_params": host, "ec_transfer_params": host, "kept": 1.50}
    body = {
        **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "bootstrap_host"), host),
        "encoder_urls": ["http://elsewhere.invalid"],
        "sampling_params": {"extra_args": nested, "top_k": 3},
        "vllm_xargs": nested,
    }
    engine = MockEngine(script=lambda _: (200, {}))
    async with serving(engine) as gateway:
        paths = [path for path, api in apis.QUEUED.items() if api.is_json]
        for path in (*paths, *(path for method, path in apis.DIRECT if method == b"POST")):
            for text in ("a", "a" * 2**20)[: 1 + path.endswith(b"/generate")]:
                answer = await gateway.post(path.decode(), json=body | {"messages": [text]})
                sent = engine.requests[-1]
                assert (answer.status, sent.path, b"elsewhere" in sent.raw) == (200, path.decode(), False)
                assert sent.json["sampling_params"] == {"extra_args": {"kept": 1.5}, "top_k": 3}


async def test_sglangs_adapter_is_selected_on_each_route_or_the_request_is_refused():
    engine = MockEngine("sglang", adapters=["pirate"])
    async with serving(engine) as gateway:
        for name in ("pirate", "m:pirate"):
            assert (await gateway.ask(model=name)).status == 200
            assert engine.requests[-1].json["model"] == "m:pirate"
        await gateway.post("/generate", json={"model": "pirate", "text": "a"})
        assert engine.requests[-1].json["lora_path"] == "pirate"
        answer = await gateway.post("/api/chat", json={"model": "pirate", "messages": []})
        assert (answer.status, len(engine.requests)) == (400, 3) and "adapter" in answer.json["error"]


@pytest.mark.parametrize(
    ("dialect", "header", "sent"), [("vllm", "x-vllm-priority", "3"), ("sglang", "x-override-priority", "-3")]
)
async def test_priority_reaches_the_engine_on_messages_too(dialect, header, sent):
    engine = MockEngine(dialect, server_info={"enable_priority_scheduling": True})
    async with serving(engine) as gateway:
        await gateway.ask(path="/v1/messages", priority=3, headers={header: "-99"})
        assert engine.requests[0].headers.getall(header) == [sent]


@pytest.mark.parametrize(
    "request_", [{"n": 3}, {"path": "/v1/completions", "prompt": ["a", "b"]}, {"path": "/v1/embeddings"}]
)
async def test_a_vllm_pair_hands_over_only_what_is_one_sequence(request_):
    prefill, decode = MockEngine(role="prefill"), MockEngine(role="decode")
    async with serving(prefill, decode, flags="--vllm-pd-disaggregation") as gateway:
        assert (await gateway.ask("long " * 999, **request_)).status == 200
        assert not prefill.requests and "kv_transfer_params" not in decode.requests[0].json


async def test_a_vllm_prefill_makes_one_token_on_its_own_route_too():
    prefill, decode = MockEngine(role="prefill"), MockEngine(role="decode")
    async with serving(prefill, decode, flags="--vllm-pd-disaggregation") as gateway:
        sampling = {"max_tokens": 99, "min_tokens": 9, "top_k": 3}
        await gateway.post("/inference/v1/generate", json={"token_ids": [1], "sampling_params": sampling})
        assert prefill.requests[0].json["sampling_params"] == {"max_tokens": 1, "top_k": 3}
        assert decode.requests[0].json["sampling_params"] == sampling


@pytest.mark.parametrize(
    ("path", "lack"),
    [
        ("/api/chat", (404, {"error": {"message": "File Not Found"}})),
        ("/v1/embeddings", (501, {"error": {"message": "This server does not support embeddings."}})),
        (CHAT, (400, {"error": {"message": "model is not loaded"}})),
    ],
)
async def test_a_request_goes_to_the_engine_that_has_its_route(path, lack):
    lacking = MockEngine("llama-server", script=lambda received: lack if received.path == path else None)
    ollama = MockEngine("ollama")
    async with serving(lacking, ollama, flags="--policy round_robin --retry-max-retries 0") as gateway:
        for _ in range(8):
            answer = await gateway.post(path, json={"messages": [], "input": "a", "stream": False})
            assert (answer.status, answer.engine) == (200, ollama.url)
        assert len(lacking.requests) == 1
        assert len({(await gateway.ask(path="/v1/completions")).engine for _ in range(2)}) == 2
        await ollama.stop()
        await gateway.until_logged("gets no requests")
        assert (await gateway.post(path, json={"messages": []}))[::2] == (
            lack[0],
            json.dumps(lack[1]).encode(),
        )


async def test_a_model_with_and_without_its_tag_is_one_pool_and_each_engine_gets_its_own_name():
    llama, ollama = MockEngine("llama-server", models=["chat"]), MockEngine("ollama", models=["chat:latest"])
    async with serving(llama, ollama, flags="--policy round_robin") as gateway:
        for name in ("chat", "chat:latest", None):
            assert len({(await gateway.ask(model=name)).engine for _ in range(2)}) == 2
        for engine in (llama, ollama):
            assert {received.json["model"] for received in engine.requests} == set(engine.models)


async def test_ollamas_lists_are_merged_and_forget_only_what_was_dropped():
    async def names(path):
        return sorted(entry["name"] for entry in (await gateway.get(path)).json["models"])

    first, second = MockEngine("ollama", models=["a", "both"]), MockEngine("ollama", models=["b", "both"])
    async with serving(first, second, MockEngine()) as gateway:
        assert (await names("/api/tags"), await names("/api/ps")) == (["a", "b", "both"], ["a", "b"])
        assert (await gateway.get("/api/version")).json == {"version": "0.33.0"}
        assert (await gateway.call("HEAD", "/")).status == 200
        assert (await gateway.post("/api/show", json={"model": "", "name": "b"})).engine == second.url
        await second.stop()
        first.models = ["both"]
        assert (await names("/api/tags"), await names("/api/ps")) == (["b", "both"], ["both"])


async def test_after_a_rollout_the_old_model_is_gone_from_lists_metrics_and_defaults():
    async def is_forgotten():
        await asyncio.sleep(0.1)
        return not any("old" in sample.labels.values() for sample in await gateway.samples())

    engine = MockEngine(models=["old"])
    async with serving(engine) as gateway:
        assert (await gateway.ask(model=None)).status == 200
        engine.models = ["new"]
        await until(is_forgotten)
        assert [entry["id"] for entry in (await gateway.get("/models")).json["data"]] == ["new"]
        assert [(await gateway.ask(model=name)).status for name in (None, "old")] == [200, 404]


async def test_a_trailing_slash_is_no_other_route():
    engine = MockEngine()
    async with serving(engine) as gateway:
        assert (await gateway.post(f"{CHAT}/?a=1", json={"messages": []})).status == 200
        assert engine.requests[0].path == CHAT
