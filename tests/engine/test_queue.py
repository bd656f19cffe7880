"""The bounded queue, as clients meet it."""

import asyncio
import logging
from contextlib import asynccontextmanager

import openai
import pytest

from tests.engine.support import load, serve
from tidegate.engine import stats


@asynccontextmanager
async def occupied(folder, max_waiting, **options):
    """An engine whose one slot is held by a long stream."""
    model = load(folder, dtype="float32", max_num_seqs=1, max_waiting_queue_length=max_waiting)
    async with serve(model, **options) as served, await served.chat(max_tokens=None, stream=True) as blocker:
        yield served, blocker


async def refusal_of(request):
    with pytest.raises(openai.InternalServerError) as caught:
        await request
    error = caught.value
    assert (error.status_code, error.type) == (503, "ServiceUnavailableError")
    assert error.response.headers["retry-after"] == "1"
    assert error.response.headers["x-tidegate-reason"] == error.body["reason"]
    return error.body["reason"]


async def test_a_full_queue_refuses_before_tokenizing_and_warns_once(tiny_folder, caplog):
    async with occupied(tiny_folder, max_waiting=0) as (served, _):
        for stream in (False, True):
            assert await refusal_of(served.chat(stream=stream)) == "queue_full"
        assert (
            await refusal_of(served.complete("x" * 40_000)) == "queue_full"
        )  # tokenized, it would get a 400
        metrics = await served.metrics()
    assert metrics["tidegate_requests_rejected_total:queue_full"] == 3
    assert metrics["tidegate_requests_finished_total:rejected"] == 3
    assert caplog.text.count("--max-waiting-queue-length") == 1


async def test_an_urgent_request_displaces_the_worst_and_goes_first(tiny_folder):
    order = []

    async def ask(priority):
        await served.chat(stream=priority == 9, extra={"priority": priority})
        order.append(priority)

    async with occupied(tiny_folder, max_waiting=3) as (served, blocker):
        worst, *others = [asyncio.create_task(ask(priority)) for priority in (9, 2, 1)]
        await served.until_load(waiting=3)
        urgent = asyncio.create_task(ask(-1))
        assert await refusal_of(worst) == "displaced"
        async with asyncio.timeout(30):
            while (await served.get("/load"))["pending_prefill_tokens"] < 3 * len("user: Hello!\nbot:"):
                await asyncio.sleep(0.01)
        await blocker.close()
        await asyncio.gather(urgent, *others)
    assert order == [-1, 1, 2]


async def test_a_waiter_times_out(tiny_folder):
    async with occupied(tiny_folder, max_waiting=1, queue_timeout_s=0.05) as (served, _):
        assert await refusal_of(served.chat(stream=True)) == "queue_timeout"
        await served.until_load(running=1, waiting=0)


async def test_a_client_that_leaves_frees_its_place_or_its_slot(tiny_folder):
    async with occupied(tiny_folder, max_waiting=2) as (served, blocker):
        first, second = [asyncio.create_task(served.chat(max_tokens=None)) for _ in range(2)]
        await served.until_load(running=1, waiting=2)
        second.cancel()
        await served.until_load(running=1, waiting=1)
        await blocker.close()
        await served.until_load(running=1, waiting=0)
        first.cancel()
        await served.until_load(running=0, waiting=0, kv_tokens=0, pending_prefill_tokens=0)
        assert (await served.metrics())["tidegate_requests_finished_total:abort"] == 3


async def test_a_slot_is_free_once_its_answer_has_arrived(tiny_folder):
    async with serve(load(tiny_folder, max_num_seqs=1, max_waiting_queue_length=0)) as served:
        for _ in range(20):
            assert (await served.chat(max_tokens=2)).choices
            assert [chunk async for chunk in await served.chat(max_tokens=2, stream=True)]


async def test_many_requests_with_two_choices_and_one_id(tiny_folder):
    async with serve(load(tiny_folder, max_num_seqs=5)) as served:
        model = (await served.client.models.list()).data[0].id
        calls = [served.chat(model=model, n=2, extra_headers={"x-request-id": "same"}) for _ in range(30)]
        assert [len(answer.choices) for answer in await asyncio.gather(*calls)] == [2] * 30


async def test_a_busy_engine_logs_its_load(tiny_folder, caplog, monkeypatch):
    monkeypatch.setattr(stats, "LOG_INTERVAL_S", 0.02)
    caplog.set_level(logging.INFO, "tidegate")
    async with occupied(tiny_folder, max_waiting=0) as (served, _), asyncio.timeout(30):
        reporting = asyncio.create_task(served.engine.stats.log_while_busy())
        while "tokens/s, running 1, waiting 0, rejected 0, KV usage" not in caplog.text:
            await asyncio.sleep(0.01)
        reporting.cancel()
