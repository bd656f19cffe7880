"""Changing the configuration while requests run."""

import asyncio
import signal

from tests.support.messages import bearer
from tests.support.mock_engine import until


async def test_a_reload_keeps_waiters_streams_and_counts(serve, engine, configure):
    gateway = await serve(engine, max_inflight_requests=1)
    assert (await gateway.ask()).status == 200
    engine.hold(after_tokens=1)
    requests = [gateway.ask("running", stream=True)]
    await until(lambda: engine.running)
    for number in range(3):
        requests.append(gateway.ask(f"waiter {number}", stream=True))
        await gateway.until_metric("requests_waiting", number + 1)

    configure(engine, max_inflight_requests=2, max_waiting_queue_length=1)
    gateway.process.send_signal(signal.SIGHUP)
    await until(lambda: engine.running == 2)
    assert await gateway.metric("requests_waiting") == 2  # past the new bound, but they keep their places
    assert await gateway.metric("requests_total", outcome="completed") == 1
    assert (await gateway.ask()).reason == "queue_full"

    engine.release()
    assert all(answer.is_whole_stream for answer in await asyncio.gather(*requests))
    texts = [received.json["messages"][0]["content"] for received in engine.requests[1:3]]
    assert texts == ["running", "waiter 0"]
    assert engine.peak == 2
    assert await gateway.metric("requests_inflight") == 0


async def test_a_reload_changes_keys_and_engines_and_keeps_quotas(serve, mock, configure):
    old, new = await mock(), await mock()
    gateway = await serve(old, tenants={"a": {"keys": ["first"], "max_concurrent_requests": 1}})
    old.hold(after_tokens=1)
    stream = gateway.ask(headers=bearer("first"), stream=True)
    await until(lambda: old.running)

    configure(new, tenants={"a": {"keys": ["second"], "max_concurrent_requests": 1}})
    assert (await gateway.admin("POST", "/admin/reload")).status == 200
    assert (await gateway.ask(headers=bearer("first"))).status == 401
    assert (await gateway.ask(headers=bearer("second"))).reason == "tenant_concurrency"
    old.release()
    assert (await stream).is_whole_stream
    assert (await gateway.ask(headers=bearer("second"))).headers["x-tidegate-engine"] == new.url


async def test_a_bad_file_changes_nothing_and_says_why(serve, mock, configure, config_path):
    engine, other = await mock(), await mock()
    gateway = await serve(engine, api_key="old")
    for settings, words in (
        ({"max_waiting_queue_lenght": 1}, "max_waiting_queue_lenght"),
        ({"max_inflight_requests": 0}, "max_inflight_requests"),
        ({"access_log": False}, "access_log: a change needs a restart"),
        ({"worker_ca_file": str(config_path)}, "worker_ca_file"),
        ({"admission": "no_such_module:Rule"}, "no_such_module"),
    ):
        configure(other, api_key="new", **settings)
        answer = await gateway.admin("POST", "/admin/reload")
        assert answer.status == 400 and words in answer.message
        assert (await gateway.ask(headers=bearer("old"))).headers["x-tidegate-engine"] == engine.url

    config_path.write_text('{"api_key": ')
    gateway.process.send_signal(signal.SIGHUP)
    await gateway.until_logged(f"the old one stays: {config_path}: Expecting value")
    assert await gateway.metric("reload_failed") == 1
    assert "Expecting value" in (await gateway.admin("GET", "/status.json")).json["reload_problem"]
    assert not other.probes

    configure(engine, api_key="new")
    assert (await gateway.admin("POST", "/admin/reload")).status == 200
    assert await gateway.metric("reload_failed") == 0
    assert (await gateway.ask(headers=bearer("new"))).status == 200
