"""Who may use which model, the names of keys, and browsers."""

import aiohttp
import pytest
from aiohttp import web
from playwright.async_api import async_playwright

from tests.support.messages import CHAT, bearer, chat_body
from tests.support.mock_engine import until
from tests.support.processes import free_port
from tests.support.programs import require
from tidegate.wire import apis

NARROW = bearer("new-key")
TENANTS = {
    "support": {"keys": {"2025": "old-key", "2026": "new-key"}, "models": ["m"]},
    "research": {"keys": ["research-key"]},
}
ORIGIN = "https://chat.example.com"
STREAM_A_CHAT = """async url => {
    try {
        const answer = await fetch(url, {
            method: "POST",
            headers: {"authorization": "Bearer new-key", "content-type": "application/json"},
            body: JSON.stringify({model: "m", stream: true, messages: [{role: "user", content: "Hi"}]}),
        });
        const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
        let text = (await reader.read()).value;
        await releaseEngine();
        for (let piece; !(piece = await reader.read()).done; ) text += piece.value;
        return {engine: answer.headers.get("x-tidegate-engine"), text};
    } catch (error) {
        return {error: error.name};
    }
}"""


async def test_a_tenant_lists_and_calls_only_its_models_on_every_route(serve, mock):
    engine = await mock("ollama", models=["m:latest", "secret"])
    gateway = await serve(engine, tenants=TENANTS)
    for path in ("/v1/models", "/models", "/api/tags", "/api/ps"):
        assert "secret" not in (await gateway.get(path, NARROW)).text
    for path in ("/v1/models", "/api/tags"):
        assert "m:latest" in (await gateway.get(path, NARROW)).text
        assert "secret" in (await gateway.get(path, bearer("research-key"))).text
    assert (await gateway.get("/v1/models/secret", NARROW)).status == 404
    for path in (*apis.QUEUED, *(path for method, path in apis.DIRECT if method == b"POST")):
        form = aiohttp.FormData({"model": "secret"}, default_to_multipart=True)
        body = {"data": form} if b"audio" in path else {"json": chat_body(model="secret")}
        answer = await gateway.post(path.decode(), headers=NARROW, **body)
        assert answer.status == 404 and "Served: m:latest." in answer.text
    assert not engine.requests
    assert (await gateway.ask(model=None, headers=NARROW)).status == 200
    assert engine.requests[0].json["model"] == "m:latest"


@pytest.mark.parametrize(
    ("dialect", "path", "fields"),
    [
        ("ollama", CHAT, {"MODEL": "secret"}),
        ("ollama", "/api/show", {"Model": "secret", "name": "secret"}),
        ("sglang", CHAT, {"lora_path": "secret"}),
    ],
)
async def test_no_other_field_can_choose_a_model(serve, mock, dialect, path, fields):
    engine = await mock(dialect, models=["m", "secret"])
    gateway = await serve(engine, tenants=TENANTS)
    assert (await gateway.post(path, headers=NARROW, json=chat_body(**fields))).status == 200
    assert engine.requests[0].json == chat_body()


async def test_a_form_that_names_two_models_is_sent_with_the_allowed_one(serve, mock):
    engine = await mock(models=["m", "secret"])
    gateway = await serve(engine, tenants=TENANTS)
    form = aiohttp.FormData([("model", "secret"), ("model", "m")], default_to_multipart=True)
    assert (await gateway.post("/v1/audio/transcriptions", headers=NARROW, data=form)).status == 200
    assert b"secret" not in engine.requests[0].raw


async def test_the_log_names_the_key(serve, engine):
    gateway = await serve(engine, tenants=TENANTS)
    for key in ("old-key", "new-key", "research-key"):
        await gateway.ask(headers=bearer(key))
    await until(lambda: len(gateway.access_log()) == 3)
    assert [line.get("key") for line in gateway.access_log()] == ["2025", "2026", None]
    assert "-key" not in gateway.log()


async def test_a_preflight_needs_no_key_and_errors_are_readable_too(serve, engine):
    engine.script = lambda _: (200, {"choices": []}, {"access-control-allow-origin": "*"})
    gateway = await serve(engine, tenants=TENANTS, cors_origins=[ORIGIN])
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-a"}
    for origin, status, allowed in (
        (ORIGIN, 200, [ORIGIN]),
        (f"{ORIGIN}.evil.test", 403, []),
        ("null", 403, []),
    ):
        headers = {"origin": origin}
        preflight = await gateway.call("OPTIONS", CHAT, headers=headers | asking)
        answers = [preflight, await gateway.ask(headers=headers), await gateway.ask(headers=headers | NARROW)]
        assert [answer.status for answer in answers] == [status, 401, 200]
        assert [answer.headers.getall("access-control-allow-origin", []) for answer in answers] == [
            allowed
        ] * 3
        assert preflight.headers.get("access-control-allow-headers") == (
            "authorization,x-a" if allowed else None
        )
    assert not any("origin" in received.headers for received in engine.requests)


async def test_without_the_setting_there_are_no_headers_of_our_own(serve, engine):
    answer = await (await serve(engine)).ask(headers={"origin": ORIGIN})
    assert not any(name.lower().startswith(("access-control", "vary")) for name in answer.headers)
    assert engine.requests[0].headers["origin"] == ORIGIN


async def test_in_chromium_only_a_page_of_an_allowed_origin_streams_a_chat(serve, engine, stack):
    chromium, ports = require("chromium", "chromium-browser"), [free_port(), free_port()]

    async def blank(_):
        return web.Response(text="<p>A chat</p>", content_type="text/html")

    pages = web.ServerRunner(web.Server(blank))
    await pages.setup()
    stack.push_async_callback(pages.cleanup)
    for port in ports:
        await web.TCPSite(pages, "127.0.0.1", port).start()
    allowed, other = (f"http://127.0.0.1:{port}" for port in ports)
    gateway = await serve(engine, tenants=TENANTS, cors_origins=[allowed])
    playwright = await stack.enter_async_context(async_playwright())
    browser = await stack.enter_async_context(await playwright.chromium.launch(executable_path=chromium))
    page = await browser.new_page()
    await page.expose_function("releaseEngine", lambda: engine.release())
    engine.hold(after_tokens=1)  # until the page has read the first

    await page.goto(other)
    assert await page.evaluate(STREAM_A_CHAT, gateway.url + CHAT) == {"error": "TypeError"}
    assert not engine.requests
    await page.goto(allowed)
    result = await page.evaluate(STREAM_A_CHAT, gateway.url + CHAT)
    assert result["engine"] == engine.url and result["text"].endswith("data: [DONE]\n\n")
