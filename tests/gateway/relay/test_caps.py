"""Limits limit: each cap at its boundary, under bursts and on every route, as the engine itself counts."""

import asyncio
import time
from collections import Counter

import pytest

from tests.support.messages import BODIES
from tests.support.mock_engine import MockEngine, until
from tests.support.rig import reported, serving

CAP = 10
REPORTED_CAPS = {
    "max_running_requests": "running",
    "max_waiting_requests": "waiting",
    "max_kv_tokens": "kv_tokens",
    "max_pending_prefill_tokens": "pending_prefill_tokens",
}
NO_WAITING = "--max-waiting-queue-length 0"


async def verdict(gateway):
    answer = await gateway.ask()
    if answer.status != 200:
        assert (answer.status, answer.json["error"]["reason"]) == (503, answer.reason)
    return answer.reason or "admitted"


@pytest.mark.parametrize("cap", REPORTED_CAPS)
async def test_a_reported_cap_applies_only_with_a_fresh_and_complete_report(cap):
    engine = MockEngine("sglang", ranks=2, reports="missing")

    async def verdicts_below_at_and_above():
        verdicts = []
        for amount in (CAP - 1, CAP, CAP + 1):
            engine.other_load = Counter({REPORTED_CAPS[cap]: amount})
            await reported(engine)
            verdicts.append(await verdict(gateway))
        return verdicts

    async def is_admitted():
        return await verdict(gateway) == "admitted"

    async with serving(engine, flags=NO_WAITING, config={cap: CAP}) as gateway:
        assert await verdicts_below_at_and_above() == ["admitted"] * 3
        engine.reports = "partial"
        engine.other_load = Counter({REPORTED_CAPS[cap]: 10 * CAP})  # even the rank that answers is above
        await reported(engine)
        assert await is_admitted()
        assert await verdicts_below_at_and_above() == ["admitted"] * 3
        engine.reports = "fresh"
        assert await verdicts_below_at_and_above() == ["admitted", cap, cap]
        engine.reports = "missing"
        await reported(engine)
        assert await verdict(gateway) == cap, "the last report is still fresh"
        await gateway.reload({cap: CAP, "report_stale_secs": 0.1})
        await until(is_admitted, timeout_s=3)
        assert await verdicts_below_at_and_above() == ["admitted"] * 3


@pytest.mark.parametrize("reports", ["fresh", "stale", "partial", "missing"])
async def test_the_inflight_cap_needs_no_report(reports):
    engine = MockEngine(ranks=2, reports="fresh" if reports == "stale" else reports)
    settings = {"report_stale_secs": 0.05} if reports == "stale" else {}
    async with serving(engine, flags=NO_WAITING, config={"max_inflight_requests": 3, **settings}) as gateway:
        if reports == "stale":
            engine.reports = "missing"
            await asyncio.sleep(0.1)
        await gateway.occupy(engine, 3)
        assert await verdict(gateway) == "max_inflight_requests"
        await gateway.reload({"max_inflight_requests": 2, **settings})
        assert await verdict(gateway) == "max_inflight_requests"
        assert len(engine.requests) == 3


async def test_vllms_pending_prefill_is_the_gateways_own_count():
    engine = MockEngine("vllm")
    async with serving(engine, flags=f"{NO_WAITING} --max-pending-prefill-tokens 20000") as gateway:
        engine.hold()
        reading = gateway.ask([7] * 20_000, "/v1/completions", stream=True)
        await until(lambda: engine.running)
        assert await verdict(gateway) == "max_pending_prefill_tokens"
        engine.release()
        await reading
        assert await verdict(gateway) == "admitted"


@pytest.mark.parametrize(
    "flags",
    [
        "--max-inflight-requests 4",
        "--max-running-requests 4 --probe-interval-secs 100 --report-stale-secs 200",
        "--max-running-requests 4",
        "--max-running-usage 0.5",
    ],
)
async def test_200_requests_at_once_never_put_a_fifth_on_an_engine(flags):
    engines = [MockEngine("sglang", max_num_seqs=8, token_gap_s=0.002) for _ in range(2)]
    async with serving(*engines, flags=flags) as gateway:
        for engine in engines:
            engine.hold()
        burst = [gateway.ask(stream=number % 2 == 0) for number in range(200)]
        await gateway.until_metric("requests_waiting", 192)
        for engine in engines:
            engine.release()
        assert {answer.status for answer in await asyncio.gather(*burst)} == {200}
        assert [engine.peak for engine in engines] == [4, 4]


async def test_every_route_shares_the_slots_and_the_queue_and_overflow_is_refused_at_once():
    engine = MockEngine()
    async with serving(engine, flags="--max-inflight-requests 2 --max-waiting-queue-length 3") as gateway:
        for path in BODIES:
            streams = path != "/v1/embeddings"
            engine.hold(after_tokens=1 if streams else 0)  # a first byte frees no slot
            burst = [gateway.ask(path=path, stream=streams) for _ in range(12)]
            await until(lambda burst=burst: sum(task.done() for task in burst) == 7 and engine.running == 2)
            for refused in (task.result() for task in burst if task.done()):
                assert (refused.status, refused.reason) == (503, "queue_full")
                assert int(refused.headers["retry-after"]) >= 1
                assert "max_inflight_requests" in refused.json["error"]["message"]
            assert await gateway.metric("requests_waiting") == 3
            for counting in ("/tokenize", "/v1/messages/count_tokens"):
                assert (await gateway.post(counting, json={"messages": []})).json["count"] == 3
            engine.release()
            assert Counter(answer.status for answer in await asyncio.gather(*burst)) == {200: 5, 503: 7}
        assert engine.peak == 2


async def test_several_sequences_are_charged_fully_and_refused_whole():
    engine = MockEngine()
    flags = "--max-inflight-requests 1 --max-waiting-queue-length 4 --refusal-status 429"
    async with serving(engine, flags=flags) as gateway:
        await gateway.occupy(engine)
        three = await gateway.enqueue(n=3)
        assert (await gateway.ask(n=2)).status == 429
        assert (await gateway.ask(["a", "b"], "/v1/completions")).reason == "queue_full"
        one = await gateway.enqueue(["a", "b", "c"], "/v1/embeddings")
        engine.release()
        assert [(await task).status for task in (three, one)] == [200, 200]
        assert len(engine.requests) == 3


async def test_waiting_bytes_are_bounded_too():
    engine = MockEngine()
    async with serving(engine, flags="--max-inflight-requests 1 --max-waiting-bytes 5000") as gateway:
        await gateway.occupy(engine)
        await gateway.enqueue("x" * 3000)
        assert (await gateway.ask("x" * 3000)).reason == "queue_full"
        await gateway.enqueue("small")


async def test_a_cap_of_300_permits_300_streams():
    engine = MockEngine()
    async with serving(engine, flags="--max-inflight-requests 300") as gateway:
        streams = await gateway.occupy(engine, 300, stream=True)
        streams.append(await gateway.enqueue(stream=True))
        engine.release()
        assert all(answer.is_whole_stream for answer in await asyncio.gather(*streams))
        assert engine.peak == 300


async def test_an_admission_of_ones_own(tmp_path, monkeypatch):
    (tmp_path / "own_rule.py").write_text(
        "class OneAtATime:\n"
        "    def check(self, engine, metrics):\n"
        "        return 'one_at_a_time' if metrics.inflight_requests else None\n"
    )
    monkeypatch.chdir(tmp_path)
    engine = MockEngine()
    async with serving(engine, flags="--admission own_rule:OneAtATime --queue-timeout-secs 0.2") as gateway:
        await gateway.occupy(engine)
        started_s = time.monotonic()
        answer = await gateway.ask()
        assert time.monotonic() - started_s >= 0.2
        assert (answer.reason, "one_at_a_time" in answer.text) == ("queue_timeout", True)
