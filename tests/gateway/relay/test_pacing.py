"""Pacing through a real gateway. The details are tested in virtual time."""

import asyncio
from dataclasses import dataclass

from tests.support.mock_engine import MockEngine, until
from tests.support.rig import prompts, serving

SLOTS, CLIENTS = 4, 24


@dataclass(eq=False)
class EngineWithHiddenSlots(MockEngine):
    """It accepts any number of requests, and serves a few at a time, in their order."""

    def __post_init__(self):
        super().__post_init__()
        self._slots = asyncio.Semaphore(SLOTS)

    async def _infer(self, request, received):
        async with self._slots:
            return await super()._infer(request, received)


async def test_the_waiting_moves_from_an_engine_with_a_hidden_limit_to_the_gateway():
    engine = EngineWithHiddenSlots("openai", words=["tide"] * 10, token_gap_s=0.02)
    async with serving(engine, flags="--pacing auto") as gateway:
        for _ in range(3):
            await gateway.ask(stream=True)

        async def keep_sending():
            for _ in range(40):
                assert (await gateway.ask(stream=True)).is_whole_stream

        async def waiting_has_moved():
            await asyncio.sleep(0.05)
            return (
                engine.running <= 2 * SLOTS
                and await gateway.metric("requests_waiting") >= CLIENTS - 2 * SLOTS
                and await gateway.metric("engine_held", cause="engine_queue") == 1
                and SLOTS <= await gateway.metric("engine_limit", limit="engine_queue") <= 2 * SLOTS
            )

        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(keep_sending()) for _ in range(CLIENTS)]
            await until(waiting_has_moved, timeout_s=30)
            sent_before = len(engine.requests)
            assert (await gateway.ask("urgent", stream=True, priority=-1)).is_whole_stream
            assert prompts(engine).index("urgent") - sent_before < CLIENTS - 2 * SLOTS
            for client in clients:
                client.cancel()


async def test_one_tenants_extreme_targets_cost_another_nothing():
    engine = MockEngine(token_gap_s=0.005)
    names = ("x-sgl-tps-slo", "x-tidegate-tpot-slo-ms", "x-tidegate-ttft-slo-ms")
    async with serving(engine, flags="--pacing auto") as gateway:
        for headers in [{name: value} for name in names for value in ("1e-320", "1e308", "6")]:
            engine.hold(after_tokens=1)
            picky = gateway.ask(headers=headers | {"x-tenant-id": "picky"}, stream=True)
            await until(lambda picky=picky: engine.running or picky.done())
            others = [gateway.ask("other", headers={"x-tenant-id": "usual"}, stream=True) for _ in range(4)]
            await until(lambda picky=picky: engine.running == 4 + (not picky.done()))
            assert (await gateway.get("/metrics")).status == 200
            engine.release()
            assert all(answer.is_whole_stream for answer in await asyncio.gather(*others))
            assert (await picky).status in (200, 400, 503)
            await until(lambda: not engine.running)
