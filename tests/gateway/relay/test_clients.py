"""The official `openai` and `anthropic` clients, streaming or not."""

import base64
import json
import random

import anthropic
import openai
import pytest

from tests.support.mock_engine import MockEngine
from tests.support.rig import serving

QUESTION = "北京今天的潮水有多高?🌊"
HELLO = [{"role": "user", "content": QUESTION}]
IMAGE = base64.b64encode(random.Random(0).randbytes(5 * 2**20)).decode()
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CITY = {"city": "北京"}


def openai_client(gateway):
    return openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="key", max_retries=0)


def anthropic_client(gateway):
    return anthropic.AsyncAnthropic(base_url=gateway.url, api_key="key", max_retries=0)


async def test_openai_chat_completions_and_embeddings():
    engine = MockEngine()
    picture = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE}"}}]
    tools = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]
    async with serving(engine, flags="--api-key key") as gateway, openai_client(gateway) as client:

        async def streamed(**request):
            async with client.chat.completions.stream(**request) as stream:
                return await stream.get_final_completion()

        assert [model.id async for model in client.models.list()] == ["m"]
        for create in (client.chat.completions.create, streamed):
            for messages in (HELLO, [*HELLO, {"role": "user", "content": picture}]):
                assert (await create(model="m", messages=messages)).choices[0].message.content == engine.text
                assert engine.requests[-1].json["messages"] == messages
            (call,) = (await create(model="m", messages=HELLO, tools=tools)).choices[0].message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("tide", CITY)
        assert (await client.completions.create(model="m", prompt=QUESTION)).choices[0].text == engine.text
        chunks = await client.completions.create(model="m", prompt=QUESTION, stream=True)
        assert "".join([chunk.choices[0].text async for chunk in chunks]) == engine.text
        vectors = await client.embeddings.create(model="m", input=[QUESTION, "b"], encoding_format="float")
        assert [item.embedding for item in vectors.data] == [[0.5, -0.25]] * 2


async def test_anthropic_messages():
    engine = MockEngine()
    picture = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": IMAGE}}]
    async with serving(engine, flags="--api-key key") as gateway, anthropic_client(gateway) as client:

        async def streamed(**request):
            async with client.messages.stream(**request) as stream:
                return await stream.get_final_message()

        for create in (client.messages.create, streamed):
            for messages in (HELLO, [*HELLO, {"role": "user", "content": picture}]):
                message = await create(model="m", max_tokens=64, messages=messages)
                assert (message.content[0].text, message.usage.output_tokens) == (engine.text, 4)
                assert engine.requests[-1].json["messages"] == messages
            tools = [{"name": "tide", "input_schema": SCHEMA}]
            (call,) = (await create(model="m", max_tokens=64, messages=HELLO, tools=tools)).content
            assert (call.name, call.input) == ("tide", CITY)
        assert (await client.messages.count_tokens(model="m", messages=HELLO)).input_tokens == 3


async def test_a_stored_responses_id_leads_back_to_its_engine():
    engines = [MockEngine() for _ in range(3)]
    tools = [{"type": "function", "name": "tide", "parameters": SCHEMA}]
    async with serving(*engines, flags="--policy round_robin") as gateway, openai_client(gateway) as client:

        async def streamed(**request):
            return [event async for event in await client.responses.create(stream=True, **request)][
                -1
            ].response

        for create in (client.responses.create, streamed):
            assert (
                json.loads((await create(model="m", input=QUESTION, tools=tools)).output[0].arguments) == CITY
            )
            for engine in engines:
                engine.requests.clear()
            response = await create(model="m", input=QUESTION)
            for _ in range(3):
                response = await create(model="m", input="And then?", previous_response_id=response.id)
            assert (await client.responses.retrieve(response.id)).output_text == engines[0].text
            assert (await client.responses.cancel(response.id)).id == response.id
            assert sorted(len(engine.requests) for engine in engines) == [0, 0, 6]
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve("resp_unknown")


async def test_each_client_raises_on_a_refusal_and_on_a_broken_stream():
    engine = MockEngine()
    async with (
        serving(engine, flags="--max-inflight-requests 1", config={"max_waiting_queue_length": 0}) as gateway,
        openai_client(gateway) as client,
        anthropic_client(gateway) as other,
    ):
        streams = [
            (openai, lambda: client.chat.completions.create(model="m", messages=HELLO, stream=True)),
            (openai, lambda: client.responses.create(model="m", input=QUESTION, stream=True)),
            (anthropic, lambda: other.messages.create(model="m", max_tokens=9, messages=HELLO, stream=True)),
        ]
        (occupant,) = await gateway.occupy(engine)
        for library, start in streams:
            with pytest.raises(library.APIStatusError, match="max_inflight_requests") as refusal:
                await start()
            assert refusal.value.status_code == 503
        assert refusal.value.body["error"]["type"] == "overloaded_error"
        engine.release()
        await occupant
        await gateway.reload({"max_waiting_queue_length": 1})
        for library, start in streams:
            engine.fail("dies_mid_stream")
            stream = await start()
            with pytest.raises(library.APIError, match="closed the connection"):
                [event async for event in stream]
