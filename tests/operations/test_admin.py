"""Changing the fleet and the configuration while requests run."""

import asyncio
import signal

from tests.operations.support import bearer
from tests.support.mock_engine import until


async def test_an_engine_is_added_drained_resumed_and_removed(serve, mock):
    old, new = await mock(), await mock(api_key="engine-secret")
    gateway = await serve(old)
    old.hold(after_tokens=1)
    stream = gateway.chat(stream=True)
    await until(lambda: old.running)

    added = await gateway.admin(
        "POST", "/admin/engines", json={"url": f"{new.url}/v1", "api_key": new.api_key}
    )
    assert (added.status, added.json["url"]) == (201, new.url)
    await gateway.until_metric("engine_ready", 2)
    drained = (await gateway.admin("POST", "/admin/engines/drain", params={"url": old.url})).json
    assert (drained["state"], drained["load"]["inflight_requests"]) == ("draining", 1)
    answers = await asyncio.gather(*(gateway.chat() for _ in range(8)))
    assert {answer.headers["x-tidegate-engine"] for answer in answers} == {new.url}
    assert (await gateway.admin("POST", "/admin/reload")).status == 200
    listed = await gateway.admin("GET", "/admin/engines")
    assert {e["url"]: e["state"] for e in listed.json["engines"]} == {old.url: "draining", new.url: "ready"}
    assert new.api_key.encode() not in listed.body + added.body

    resumed = await gateway.admin("POST", "/admin/engines/resume", params={"url": old.url})
    assert resumed.json["state"] == "ready"
    assert (await gateway.admin("DELETE", "/admin/engines", params={"url": old.url})).status == 200
    assert await gateway.metric("engine_ready", engine=old.url) is None
    assert await gateway.metric("model_requests_running") == 1
    old.release()
    assert (await stream).is_whole_stream
    assert await gateway.metric("requests_inflight") == 0


async def test_a_mistaken_admin_call_says_why_and_shows_no_secret(serve, engine):
    gateway = await serve(engine)
    with_password = engine.url.replace("//", "//user:hunter2@")
    for method, path, options, status, words in (
        ("POST", "", {"json": {"url": with_password}}, 400, "no password"),
        ("DELETE", "", {"params": {"url": with_password}}, 400, "no password"),
        ("POST", "", {"json": {"url": engine.url}}, 409, "already"),
        ("POST", "", {"json": {"url": f"{engine.url}/a", "api_key": "hunter2\r\nx: y"}}, 400, "one line"),
        ("POST", "", {"json": {"url": f"{engine.url}/a", "role": "prefill"}}, 400, "No bucket"),
        ("POST", "", {"json": {"address": engine.url}}, 400, "address"),
        ("POST", "", {"data": b"{"}, 400, "not valid JSON"),
        ("POST", "/drain", {}, 400, "?url="),
        ("POST", "/drain", {"params": {"url": f"{engine.url}/a"}}, 404, "no engine"),
        ("GET", "/drain", {"params": {"url": engine.url}}, 405, "does not take GET"),
    ):
        answer = await gateway.admin(method, f"/admin/engines{path}", **options)
        assert answer.status == status and words in answer.message and "hunter2" not in answer.message
    assert [e["state"] for e in (await gateway.admin("GET", "/admin/engines")).json["engines"]] == ["ready"]
    await until(lambda: len(gateway.access_log()) == 10)
    assert "hunter2" not in gateway.server.log()


async def test_a_reload_keeps_waiters_streams_and_counts(serve, engine, configure):
    gateway = await serve(engine, max_inflight_requests=1)
    assert (await gateway.chat()).status == 200
    engine.hold(after_tokens=1)
    requests = [gateway.chat("running", stream=True)]
    await until(lambda: engine.running)
    for number in range(3):
        requests.append(gateway.chat(f"waiter {number}", stream=True))
        await gateway.until_metric("requests_waiting", number + 1)

    configure(engine, max_inflight_requests=2, max_waiting_queue_length=1)
    gateway.process.send_signal(signal.SIGHUP)
    await until(lambda: engine.running == 2)
    assert await gateway.metric("requests_waiting") == 2  # past the new bound, but they keep their places
    assert await gateway.metric("requests_total", outcome="completed") == 1
    assert (await gateway.chat()).reason == "queue_full"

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
    stream = gateway.chat(headers=bearer("first"), stream=True)
    await until(lambda: old.running)

    configure(new, tenants={"a": {"keys": ["second"], "max_concurrent_requests": 1}})
    assert (await gateway.admin("POST", "/admin/reload")).status == 200
    assert (await gateway.chat(headers=bearer("first"))).status == 401
    assert (await gateway.chat(headers=bearer("second"))).reason == "tenant_concurrency"
    old.release()
    assert (await stream).is_whole_stream
    assert (await gateway.chat(headers=bearer("second"))).headers["x-tidegate-engine"] == new.url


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
        assert (await gateway.chat(headers=bearer("old"))).headers["x-tidegate-engine"] == engine.url

    config_path.write_text('{"api_key": ')
    gateway.process.send_signal(signal.SIGHUP)
    await gateway.until_logged(f"the old one stays: {config_path}: Expecting value")
    assert await gateway.metric("reload_failed") == 1
    assert "Expecting value" in (await gateway.admin("GET", "/status.json")).json["reload_problem"]
    assert not other.probes

    configure(engine, api_key="new")
    assert (await gateway.admin("POST", "/admin/reload")).status == 200
    assert await gateway.metric("reload_failed") == 0
    assert (await gateway.chat(headers=bearer("new"))).status == 200
