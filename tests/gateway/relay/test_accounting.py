"""Nothing leaks, nothing is reset, and no engine works for a client that has left."""

import asyncio

import pytest

from tests.support.messages import CHAT
from tests.support.mock_engine import FAULTS, MockEngine, until
from tests.support.rig import prompts, serving


async def assert_capacity(gateway, engine, slots):
    """Exactly so many requests can run."""
    tasks = [*await gateway.occupy(engine, slots), await gateway.enqueue()]
    assert engine.running == slots
    engine.release()
    assert {answer.status for answer in await asyncio.gather(*tasks)} == {200}


async def test_after_every_kind_of_ending_the_whole_capacity_is_usable():
    engine = MockEngine()
    flags = "--max-inflight-requests 2 --retry-max-retries 0 --cb-threshold 100"
    async with serving(engine, flags=flags, config={"first_byte_timeout_secs": 0.2}) as gateway:
        for fault in FAULTS:
            engine.fail(fault, times=2)  # a reused connection that closes at once is tried again
            only_busy = fault in ("busy", "busy_behind_200", "rate_limited")
            assert (await gateway.ask(stream=True)).is_whole_stream == only_busy, fault
            engine.recover()
            assert (await gateway.ask()).status == 200
        await gateway.reload({"max_waiting_queue_length": 1, "queue_timeout_secs": 1})
        occupants = await gateway.occupy(engine, 2, stream=True)
        evicted = await gateway.enqueue(priority=5)
        timed_out = gateway.ask()
        assert [(await task).reason for task in (evicted, timed_out)] == ["displaced", "queue_timeout"]
        for task in occupants:
            task.cancel()
        await until(lambda: not engine.running)
        await gateway.until_idle()
        await gateway.reload({})
        await assert_capacity(gateway, engine, 2)


async def test_health_flaps_and_reloads_keep_the_counts():
    engine = MockEngine()
    async with serving(engine, config={"max_inflight_requests": 2}) as gateway:
        tasks = [*await gateway.occupy(engine, 2, stream=True), await gateway.enqueue(stream=True)]
        engine.pages["/health"] = 503
        await gateway.until_logged("gets no requests")
        engine.pages.clear()
        await gateway.until_logged("is up", times=2)
        await gateway.reload({"max_inflight_requests": 2, "policy": "random"})
        assert await gateway.metric("requests_inflight") == 2
        assert await gateway.metric("requests_waiting") == 1
        engine.release()
        assert all(answer.is_whole_stream for answer in await asyncio.gather(*tasks))
        assert engine.peak == 2


async def test_refusals_spend_no_quota():
    engine = MockEngine()
    config = {"tenants": {"team": {"tokens_per_minute": 1500, "max_concurrent_requests": 1}}}
    team = {"x-tenant-id": "team"}
    flags = "--max-inflight-requests 1 --queue-timeout-secs 0.02"
    async with serving(engine, flags=flags, config=config) as gateway:
        (occupant,) = await gateway.occupy(engine)
        for _ in range(5):
            assert (await gateway.ask("x" * 4000, headers=team)).reason == "queue_timeout"
        engine.release()
        await occupant
        assert [(await gateway.ask("x" * 4000, headers=team)).status for _ in range(3)] == [200, 200, 429]


async def test_a_waiter_that_leaves_frees_its_place_and_is_never_sent():
    engine = MockEngine()
    async with serving(engine, flags="--max-inflight-requests 1 --max-waiting-queue-length 1") as gateway:
        await gateway.occupy(engine)
        (await gateway.enqueue("leaves")).cancel()
        await gateway.until_metric("requests_waiting", 0)
        stays = await gateway.enqueue("stays")
        engine.release()
        assert (await stays).status == 200
        assert prompts(engine) == ["occupant", "stays"]


@pytest.mark.parametrize(("stream", "after_tokens"), [(False, 0), (True, 0), (True, 2)])
async def test_running_work_stops_when_its_client_leaves_and_no_other(stream, after_tokens):
    engine = MockEngine()
    async with serving(engine) as gateway:
        engine.hold(after_tokens)
        leaves, stays = gateway.ask(stream=stream, n=3), gateway.ask(stream=stream)
        await until(lambda: engine.running == 2)
        await asyncio.sleep(0.05)
        leaves.cancel()
        await until(lambda: engine.disconnects == 1, timeout_s=3)
        engine.release()
        assert (await stays).status == 200
        assert (engine.disconnects, engine.completed, len(engine.requests)) == (1, 1, 2)


async def test_a_client_that_leaves_during_its_upload_costs_nothing():
    engine = MockEngine()
    async with serving(engine, flags="--max-inflight-requests 1") as gateway:
        _, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        writer.write(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: 900000\r\n\r\n".encode())
        writer.write(b" " * 200_000)
        await writer.drain()
        writer.close()
        await assert_capacity(gateway, engine, 1)
        assert len(engine.requests) == 2


async def test_an_invalid_reload_keeps_the_old_configuration():
    engine = MockEngine()
    async with serving(engine, config={"max_inflight_requests": 1}) as gateway:
        await gateway.reload({"max_inflight_requests": 5, "polcy": "random"})
        assert "polcy: unknown key. Did you mean `policy`?" in gateway.log()
        await assert_capacity(gateway, engine, 1)
        await gateway.reload({"max_inflight_requests": 3})
        await assert_capacity(gateway, engine, 3)
