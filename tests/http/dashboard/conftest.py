import shutil

import pytest
from playwright.async_api import async_playwright, expect

expect.set_options(timeout=60_000)
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
CHROMIUM = shutil.which("chromium")  # now, since some fixtures narrow the PATH


@pytest.fixture
async def page():
    """A real browser, in which any script error or breach of the content security policy fails the test."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET)
        page = await (await browser.new_context(viewport={"width": 1180, "height": 900})).new_page()
        page.set_default_timeout(60_000)
        faults = []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog.message))
        yield page
        await browser.close()
    assert faults == []
