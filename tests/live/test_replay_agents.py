import asyncio
from collections import defaultdict

from tests.support.mock_engine import MockEngine, until
from tests.support.rig import serving
from tests.support.sessions import session, write_lines
from tidegate.config.serve import ServeConfig
from tidegate.live.replay import Target, open_sender
from tidegate.sim.traces.rows import Row

SHORT = ("--duration-secs", 1, "--warm-up-secs", 0, "--json")


async def test_each_session_is_named_and_sends_its_growing_history(tidegate, tmp_path):
    trace = write_lines(tmp_path, session(5, first=640, growth=128, think_s=0.01, output=4))
    async with MockEngine() as engine:
        done = await asyncio.to_thread(tidegate, "replay", trace, "--url", engine.url, "--agents", 2, *SHORT)
    prompts = defaultdict(list)
    for request in engine.requests[1:]:
        prompts[request.headers["x-session-id"]].append(request.json["messages"][0]["content"])
    assert len({own[0][:100] for own in prompts.values()}) == len(prompts) >= 2
    assert max(map(len, prompts.values())) > 1
    assert all(own[-1].startswith(prompt) for own in prompts.values() for prompt in own)
    assert 0 <= len(engine.requests[1:]) - done.json["turns"] <= 2  # the end may cut one of each agent


async def test_an_agent_retries_and_sends_nothing_while_it_waits(tidegate, tmp_path):
    trace = write_lines(tmp_path, session(first=640, think_s=0))
    flags = ("--agents", 1, "--no-session-ids", *SHORT, "--duration-secs", 2)
    async with MockEngine() as engine:
        engine.hold()
        replay = asyncio.create_task(
            asyncio.to_thread(tidegate, "replay", trace, "--url", engine.url, *flags)
        )
        await until(lambda: engine.running)
        engine.fail("busy")
        engine.release(1)  # the greeting
        report = (await replay).json
    _, refused, retried = engine.requests
    assert refused.raw == retried.raw and "x-session-id" not in retried.headers
    assert (report["turns"], report["refusals"], report["failures"], report["longest_wait_s"]) == (0, 1, 0, 2)


async def test_the_gateways_retry_after_reaches_the_agent():
    engine, row = MockEngine(), Row(0.0, 10, 4)
    async with (
        serving(engine, flags="--max-inflight-requests 1 --max-waiting-queue-length 0") as gateway,
        open_sender(Target(gateway.url, ServeConfig()), row) as sender,
    ):
        await gateway.occupy(engine)
        (result,) = await sender.play([row])
    assert result.outcome == "refused" and result.retry_after_s >= 1
