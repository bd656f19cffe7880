"""Nothing that one tenant sends changes what another gets."""

import json
from random import Random

import openai
import pytest

from tests.support.messages import BODIES, bearer
from tests.support.rig import started
from tidegate.gateway.intake.sessions import SESSION_HEADERS
from tidegate.wire import apis
from tidegate.wire.requests.body import Fields

TENANTS = {"a": {"keys": ["a"], "user_header": "x-user"}, "b": {"keys": ["b"]}}
HEADERS = [
    *[
        "x-tidegate-class",
        "x-tidegate-ttft-slo-ms",
        "x-tidegate-tpot-slo-ms",
        "x-sgl-ttft-slo-ms",
        "x-sgl-tps-slo",
    ],
    *[
        "x-user",
        "x-tenant-id",
        "x-request-id",
        "traceparent",
        "content-type",
        "content-encoding",
        "user-agent",
        "originator",
    ],
    *sorted({name.decode() for pair in SESSION_HEADERS.items() for name in pair if name}),
]
NUMBERS = ["1e-320", "5e-324", "1e-30", "1e308", "1e999", "-1e308", "0", "-0.0", "1", "2147483647", "9" * 400]
TEXTS = ["", "nan", "inf", "batch", "1_0", "٣", "%s{0}\\\"'<b>", "x" * 5000]
VALUES = [
    *NUMBERS,
    *map(
        json.dumps, [*TEXTS, "\ud800", None, True, [], [[]], [[1], "a", {}], [2**70], {}, "resp_" + "A" * 60]
    ),
    *(f'{{"{name}":{number}}}' for name in ("n", "max_new_tokens", "num_predict") for number in NUMBERS),
]


@pytest.mark.parametrize("seed", range(3))
async def test_extreme_values_in_every_header_and_field_harm_nobody(serve, engine, tmp_path, seed):
    rng, engine.script = Random(seed), lambda received: None if b"Hello" in received.raw else (200, {})
    targets = [{}, {"ttft_slo_ms": 5000, "tpot_slo_ms": 500}, {"max_inflight_requests": 2}][seed]
    gateway = await serve(engine, tenants=TENANTS, request_log=str(tmp_path / "log"), **targets)
    paths = [*apis.QUEUED, *(path for method, path in apis.DIRECT if method == b"POST")]
    cases = [({name: value}, {}) for name in HEADERS for value in rng.sample(NUMBERS + TEXTS, 6)]
    cases += [({name: number}, {}) for name in HEADERS[1:5] for number in NUMBERS]
    cases += [({}, {name: value}) for name in Fields.__struct_fields__ for value in rng.sample(VALUES, 8)]
    for number, (headers, fields) in enumerate(rng.sample(cases, len(cases))):
        fields = {"messages": '["Hi"]', "stream": rng.choice(("true", "false"))} | fields
        body = "{%s}" % ",".join(f'"{name}":{value}' for name, value in fields.items())  # noqa: UP031
        path = rng.choice(list(BODIES)) if headers else rng.choice(paths).decode()
        answer = await gateway.post(path, data=body, headers=bearer("a") | headers)
        assert answer.status < 500 or answer.reason == "deadline", (path, headers, body, answer.text)
        if number % 20 == 0:
            assert (await gateway.ask(headers=bearer("b"), stream=True)).is_whole_stream
            assert (await gateway.get("/metrics")).status == 200
            assert (await gateway.admin("GET", "/status.json")).status == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stored_response_is_its_tenants_alone_on_any_gateway(stack, mock, stream):
    engines = [await mock(), await mock()]
    config = {"worker_urls": [engine.url for engine in engines], "tenants": TENANTS, "api_key": "shared"}
    first = await stack.enter_async_context(started(config=config))
    rotated = config | {"tenants": TENANTS | {"a": {"keys": ["newer", "a"]}}, "policy": "round_robin"}
    second = await stack.enter_async_context(started(config=rotated))
    await second.until_metric("engine_ready", 2)

    made = await first.ask(path="/v1/responses", headers=bearer("a"), stream=stream, request_id="resp_mine")
    (stored,) = {each["response"]["id"] for each in made.events if "response" in each} or {made.json["id"]}
    (holder,) = [engine for engine in engines if engine.requests]
    (engine_id,) = holder.stored
    assert engine_id not in made.text and "request_id" not in holder.requests[0].json

    for gateway in (first, second):
        for key, name, status in (
            ("a", stored, 200),
            ("b", stored, 404),
            ("shared", stored, 404),
            ("b", engine_id, 404),
        ):
            for method, suffix in (("GET", ""), ("DELETE", ""), ("GET", "/input_items"), ("POST", "/cancel")):
                answer = await gateway.call(method, f"/v1/responses/{name}{suffix}", headers=bearer(key))
                assert answer.status == status and engine_id not in answer.text, (key, method)
            for path in ("/v1/responses", "/v1/responses/input_tokens"):
                body = {"input": "And?", "previous_response_id": name}
                assert (await gateway.post(path, json=body, headers=bearer(key))).status == status

    async with openai.AsyncOpenAI(base_url=f"{first.url}/v1", api_key="a") as client:
        sequel = await client.responses.create(model="m", input="And?", previous_response_id=stored)
        read = await client.responses.retrieve(sequel.id)
        assert (read.id, read.previous_response_id, sequel.previous_response_id) == (
            sequel.id,
            stored,
            stored,
        )
