"""The status page in a real browser, as an operator in trouble would use it."""

import asyncio
import contextlib
import math
import os
import re

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.messages import bearer
from tests.support.programs import require
from tests.support.rig import ADMIN_KEY

HOSTILE_NAMES = ("<script>", "<img src=x onerror=alert(1)>")
SIZES = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 740}}
OUT_OF_SIGHT = """() => [...document.querySelectorAll("body *")]
    .filter((node) => node.getBoundingClientRect().right > innerWidth + 1
        || (node instanceof HTMLElement && node.clientWidth && node.scrollWidth > node.clientWidth + 1))
    .map((node) => node.outerHTML.slice(0, 100))"""

expect.set_options(timeout=20_000)


@pytest.fixture
async def page(stack):
    chromium = require("chromium", "chromium-browser")
    playwright = await stack.enter_async_context(async_playwright())
    browser = await stack.enter_async_context(await playwright.chromium.launch(executable_path=chromium))
    page, complaints = await browser.new_page(), []
    page.on("pageerror", complaints.append)
    page.on("dialog", complaints.append)
    expected = re.compile("401|ERR_(CONNECTION|EMPTY)")
    page.on(
        "console", lambda line: line.type != "error" or expected.search(line.text) or complaints.append(line)
    )
    yield page
    assert not complaints


async def log_in(page, gateway):
    await page.goto(f"{gateway.url}/status")
    await page.get_by_label("Admin key").fill(ADMIN_KEY)
    await page.keyboard.press("Enter")
    await expect(page.locator("#board")).to_be_visible()


async def at_each_size(page, name):
    """Nothing may be cut off or off the screen. With SCREENSHOTS set to a folder, each look is kept there."""
    for size, viewport in SIZES.items():
        await page.set_viewport_size(viewport)
        yield size
        assert await page.evaluate(OUT_OF_SIGHT) == []
        if folder := os.environ.get("SCREENSHOTS"):
            await page.screenshot(path=f"{folder}/{name}-{size}.png", full_page=True)


@contextlib.asynccontextmanager
async def flooding(gateway, tenants, **fields):
    async def keep_sending(tenant):
        while True:
            await gateway.ask(headers={"x-tenant-id": tenant}, model=None, stream=True, **fields)
            await asyncio.sleep(0.02)

    clients = [asyncio.create_task(keep_sending(name)) for name in tenants]
    try:
        yield
    finally:
        for client in clients:
            client.cancel()


def first_finding(page):
    return page.locator("#findings article").first


def rows(page, table):
    return page.locator(f"#{table} tr:not(.head)")


async def test_the_page_asks_for_its_key_and_then_follows_an_overload(serve, mock, page):
    engine = await mock(models=["<b>m</b>"], token_gap_s=0.02)
    gateway = await serve(engine, max_inflight_requests=2, max_waiting_queue_length=4)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))

    assert (await page.goto(f"{gateway.url}/status")).status == 401
    for key, shown in (("wrong", "That is not the admin key."), (ADMIN_KEY, "No request has ended")):
        await expect(page.locator("#board")).to_be_hidden()
        await page.get_by_label("Admin key").fill(key)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(shown)).to_be_visible()
    await expect(page.get_by_role("status")).to_have_text("healthy")

    async with flooding(gateway, HOSTILE_NAMES * 6, priority=3):
        for name in HOSTILE_NAMES:
            await expect(page.locator("#queue tr", has_text=name).locator("td").nth(1)).to_have_text("3")
            await expect(page.locator("#tenants")).to_contain_text(name)
        async for _ in at_each_size(page, "overload"):
            await expect(page.get_by_role("status")).to_have_text(re.compile("critical|warning"))
            await expect(first_finding(page)).to_contain_text("at max_inflight_requests = 2")
            await expect(first_finding(page)).to_contain_text("raise max_inflight_requests")
            await expect(page.locator("#holds")).to_contain_text("max_inflight_requests<b>m</b>")
            await expect(page.locator("#engines")).to_contain_text("inflight cap2 / 2")
            await expect(page.locator("#refusals")).to_contain_text("queue full")
            await expect(page.locator("#tiles")).to_contain_text(re.compile(r"Answered\d\d?%"))
            await expect(page.locator("#findings")).to_contain_text("Feasible targets here: --ttft-slo-ms")
        assert await page.locator("main script, main img, main b").count() == 0

    await page.reload()  # the tab remembers the key
    await expect(page.locator("#queue")).to_contain_text("The queue is empty")
    assert set(fetched) == {f"{gateway.url}/status", f"{gateway.url}/status.json"}


async def test_a_tenant_that_begins_to_flood_stands_out_after_a_good_past_and_many_names(serve, engine, page):
    gateway = await serve(
        engine, max_waiting_queue_length=0, max_inflight_requests=20, pacing="off", access_log=False
    )
    for name in (*(f"guest-{number}" for number in range(70)), *["newcomer"] * 150):
        answers = await asyncio.gather(
            *(gateway.ask(headers={"x-tenant-id": name}) for _ in range(20 if name == "newcomer" else 1))
        )
        assert {answer.status for answer in answers} == {200}
    await log_in(page, gateway)
    await expect(first_finding(page)).to_contain_text("Nothing is wrong")

    engine.token_gap_s = 0.25
    async with flooding(gateway, ["newcomer"] * 26):
        async for _ in at_each_size(page, "flood"):
            await expect(first_finding(page)).to_contain_text("tenant “newcomer”")
            worst = rows(page, "tenants").first
            await expect(worst).to_contain_text("newcomerrefused at max_inflight_requests")
            await expect(worst.locator("td").last).to_have_text(re.compile(r"^[5-9]\d%"))
            await expect(page.locator("#queue")).to_contain_text("requests are refused at once")
            await expect(page.locator("#tenants")).to_contain_text("And 7 more")


async def test_a_tenant_at_its_own_cap_gets_a_cause_and_a_remedy(serve, mock, page):
    gateway = await serve(await mock(token_gap_s=0.1), tenants={"reports": {"max_concurrent_requests": 1}})
    await log_in(page, gateway)
    async with flooding(gateway, ["reports"] * 3):
        async for _ in at_each_size(page, "tenant"):
            await expect(page.get_by_role("status")).to_have_text("warning")
            await expect(first_finding(page)).to_contain_text(
                "“reports” is at its own max_concurrent_requests"
            )
            await expect(first_finding(page)).to_contain_text("raise its max_concurrent_requests")
            await expect(page.locator("#holds")).to_contain_text("refused at the tenant's")


async def test_errors_are_counted_and_the_last_of_each_is_shown(serve, engine, page):
    gateway = await serve(engine, api_key="user-key", retry_max_retries=0)
    engine.fail("server_error", math.inf)
    for key, model, times in (("stolen", "m", 4), ("user-key", "gpt-9", 5), ("user-key", "m", 6)):
        await asyncio.gather(*(gateway.ask(headers=bearer(key), model=model) for _ in range(times)))
    await log_in(page, gateway)
    async for _ in at_each_size(page, "errors"):
        await expect(first_finding(page)).to_contain_text(
            "has failed 6 of 6 requests. Its last error: “500: "
        )
        await expect(rows(page, "engines")).to_contain_text(re.compile("500: .*failing"))
        await expect(rows(page, "errors")).to_contain_text(
            ["Wrong keys4Send a valid API key", "5The model `gpt-9`"]
        )
        await expect(page.locator("main")).not_to_contain_text("stolen")


async def test_in_a_large_fleet_trouble_comes_first_and_every_name_is_whole(serve, mock, page):
    models = [f"some-organisation/A-Model-With-A-Very-Long-Name-70B-Instruct-{number}" for number in range(5)]
    engines = [await mock(models=models, base_path=f"/{'inference-cluster-' * 4}{n}") for n in range(39)]
    engines.insert(33, await mock(models=["lonely"]))
    gateway = await serve(*engines)
    await engines[33].stop()
    await log_in(page, gateway)
    async for _ in at_each_size(page, "fleet"):
        await expect(page.get_by_role("status")).to_have_text("critical")
        await expect(first_finding(page)).to_contain_text("Model “lonely” has no ready engine")
        await expect(rows(page, "models").first).to_contain_text("lonelyno engine is ready")
        await expect(rows(page, "engines")).to_have_count(40)
        await expect(rows(page, "engines").first).to_contain_text(re.compile(f"{engines[33].url}.*down"))
        await expect(rows(page, "engines").last).to_contain_text(
            f"{engines[-1].url}vllm · {', '.join(models)}"
        )


async def test_guesses_are_unknown_a_selection_stays_and_old_figures_give_their_age(serve, mock, page):
    used, spare = await mock(token_gap_s=0.01), await mock()
    gateway = await serve(used, spare)
    await gateway.admin("POST", "/admin/engines/drain", params={"url": spare.url})
    for length in range(1, 5):
        await gateway.ask("word " * 200 * length, stream=True)
    await log_in(page, gateway)
    speeds = "td[data-label='Decode tok/s']"
    await expect(page.locator("#engines tr", has_text=spare.url).locator(speeds)).to_have_text("unknown")
    await expect(page.locator("#engines tr", has_text=used.url).locator(speeds)).to_have_text(
        re.compile(r"\d")
    )

    await rows(page, "tenants").first.select_text()
    selected = await page.evaluate("getSelection().toString()")
    await gateway.ask()
    await expect(page.locator("#tiles")).to_contain_text("of 5 requests")
    assert "127.0.0.1" in selected and await page.evaluate("getSelection().toString()") == selected
    await page.evaluate("getSelection().removeAllRanges()")
    await expect(rows(page, "tenants").locator("td").nth(1)).to_have_text("5")

    gateway.process.kill()
    async for _ in at_each_size(page, "stopped"):
        await expect(page.get_by_role("status")).to_have_text("unreachable")
        age = re.compile(r"^The gateway does not answer\. These figures are [2-9] s old, from [\d:\sAPM]+\.$")
        await expect(page.get_by_role("alert")).to_have_text(age)
        await expect(page.locator("#depth")).not_to_contain_text("now")
