"""Who goes next, as the engine sees it."""

import asyncio

import pytest

from tests.support.mock_engine import MockEngine
from tests.support.rig import prompts, serving

ONE_SLOT = "--max-inflight-requests 1"


@pytest.mark.parametrize(("policy", "expected"), [("priority", "cbdae"), ("fcfs", "abcde")])
async def test_priority_goes_first_and_ties_keep_their_order(policy, expected):
    engine = MockEngine()
    async with serving(engine, flags=f"{ONE_SLOT} --scheduling-policy {policy}") as gateway:
        await gateway.occupy(engine)
        priorities = {"a": 5, "b": 0, "c": -1, "d": 0, "e": 5}
        waiters = [await gateway.enqueue(name, priority=priority) for name, priority in priorities.items()]
        engine.release()
        await asyncio.gather(*waiters)
        assert "".join(prompts(engine)[1:]) == expected


async def test_backlogged_tenants_share_tokens_by_weight():
    engine = MockEngine()
    config = {"tenants": {"heavy": {"weight": 3}, "light": {"weight": 1}}}
    async with serving(engine, flags=ONE_SLOT, config=config) as gateway:
        await gateway.occupy(engine)
        sizes = {"light": 1000, "heavy": 3000}  # so their requests should take turns one for one
        waiters = [
            gateway.ask(f"{name} {number}".ljust(size, "."), headers={"x-tenant-id": name}, max_tokens=4)
            for name, size in sizes.items()
            for number in range(40)
        ]
        await gateway.until_metric("requests_waiting", 80)
        engine.release()
        await asyncio.gather(*waiters)
        assert 17 <= sum(prompt.startswith("heavy") for prompt in prompts(engine)[1:41]) <= 23


async def test_every_waiter_is_answered_by_its_deadline_whatever_its_priority():
    engine = MockEngine()
    async with serving(engine, flags=f"{ONE_SLOT} --queue-timeout-secs 0.3") as gateway:
        await gateway.occupy(engine)
        async with asyncio.timeout(5):
            answers = await asyncio.gather(*(gateway.ask(priority=n, stream=n > 0) for n in range(-5, 5)))
        assert {(answer.status, answer.reason) for answer in answers} == {(503, "queue_timeout")}
        assert len(engine.requests) == 1


async def test_what_can_never_fit_gets_a_400_at_once_and_blocks_nobody():
    engine = MockEngine()
    config = {"buckets": [{"id": "only", "max_context_tokens": 100, "plain": {}}]}
    async with serving(engine, flags=f"{ONE_SLOT} --max-sequences-per-request 8", config=config) as gateway:
        await gateway.occupy(engine)
        assert (await gateway.ask([1] * 90, "/v1/completions", max_tokens=11)).status == 400
        assert (await gateway.ask(n=9)).status == 400
        fits = await gateway.enqueue([1] * 90, "/v1/completions", max_tokens=10)
        engine.release()
        assert (await fits).status == 200


async def test_one_models_full_engine_holds_up_no_other_model():
    full, free = MockEngine(), MockEngine(models=["other"])
    async with serving(full, free, flags=ONE_SLOT) as gateway:
        await gateway.occupy(full)
        await gateway.enqueue(priority=-9)
        assert (await gateway.ask(model="other")).engine == free.url
        listed = (await gateway.get("/v1/models")).json["data"]
        assert {card["id"] for card in listed} == {"m", "other"}
        assert [(await gateway.ask(model=name)).status for name in ("absent", None)] == [404, 400]
