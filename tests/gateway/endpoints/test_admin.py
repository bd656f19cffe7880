"""Changing the fleet while requests run."""

import asyncio

from tests.support.mock_engine import until


async def test_an_engine_is_added_drained_resumed_and_removed(serve, mock):
    old, new = await mock(), await mock(api_key="engine-secret")
    gateway = await serve(old)
    old.hold(after_tokens=1)
    stream = gateway.ask(stream=True)
    await until(lambda: old.running)

    added = await gateway.admin(
        "POST", "/admin/engines", json={"url": f"{new.url}/v1", "api_key": new.api_key}
    )
    assert (added.status, added.json["url"]) == (201, new.url)
    await gateway.until_metric("engine_ready", 2)
    drained = (await gateway.admin("POST", "/admin/engines/drain", params={"url": old.url})).json
    assert (drained["state"], drained["load"]["inflight_requests"]) == ("draining", 1)
    answers = await asyncio.gather(*(gateway.ask() for _ in range(8)))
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
    assert "hunter2" not in gateway.log()
