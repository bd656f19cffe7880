"""The status page in a real browser."""

import asyncio

from playwright.async_api import async_playwright, expect

from tests.support.programs import require
from tests.support.rig import ADMIN_KEY

HOSTILE_NAMES = ("<script>", "<img src=x onerror=alert(1)>")

expect.set_options(timeout=20_000)


async def test_the_page_asks_for_its_key_and_then_follows_an_overload(serve, mock, stack):
    chromium = require("chromium", "chromium-browser")
    engine = await mock(models=["<b>m</b>"], token_gap_s=0.02)
    gateway = await serve(engine, max_inflight_requests=2, max_waiting_queue_length=4)
    playwright = await stack.enter_async_context(async_playwright())
    browser = await stack.enter_async_context(await playwright.chromium.launch(executable_path=chromium))
    page = await browser.new_page()
    fetched, complaints = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", complaints.append)
    page.on("dialog", complaints.append)
    page.on("console", lambda line: line.type != "error" or "401" in line.text or complaints.append(line))

    assert (await page.goto(f"{gateway.url}/status")).status == 401
    for key, shown in (("wrong", "That is not the admin key."), (ADMIN_KEY, "No request has ended yet.")):
        await expect(page.locator("#board")).to_be_hidden()
        await page.get_by_label("Admin key").fill(key)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(shown)).to_be_visible()

    overloading = True

    async def keep_sending(tenant):
        while overloading:
            await gateway.ask(headers={"x-tenant-id": tenant}, model=None, stream=True, priority=3)
            await asyncio.sleep(0.02)

    clients = [asyncio.create_task(keep_sending(name)) for name in HOSTILE_NAMES * 6]
    for name in HOSTILE_NAMES:
        await expect(page.locator("#queue tr", has_text=name).locator("td").first).to_have_text("3")
        await expect(page.locator("#tenants").get_by_role("cell", name=name, exact=True)).to_be_visible()
    await expect(page.locator("#holds")).to_contain_text("max_inflight_requests<b>m</b>, 1 engine")
    await expect(page.locator("#engines")).to_contain_text("inflight cap2 / 2")
    await expect(page.locator("#refusals")).to_contain_text("queue full")
    await expect(page.locator("#tiles")).to_contain_text("100% of all")
    assert await page.locator("main script, main img, main b").count() == 0

    overloading = False
    await asyncio.gather(*clients)
    await page.reload()  # the tab remembers the key
    await expect(page.locator("#holds")).to_have_text("Nothing waits.")
    assert not complaints
    assert set(fetched) == {f"{gateway.url}/status", f"{gateway.url}/status.json"}

    gateway.process.kill()
    await expect(page.get_by_role("status")).to_have_text("unreachable")
