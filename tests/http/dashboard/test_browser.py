"""The dashboard in real Chromium, over real agents."""

import asyncio

import pytest
from playwright.async_api import expect

from evex.demo.script import fail, mcp, reply, script, shell, wait_for
from tests.rigs.gateway import HOST_TOKEN, Gateway
from tests.rigs.manus import PAID, ManusServer
from tests.rigs.repos import make_repository

pytestmark = [pytest.mark.anyio, pytest.mark.real]

MARKUP = """<img src=x onerror="alert(1)"><script>alert(2)</script><b id="planted">bold</b>"""
# By its id, since a live update can replace the node between finding and measuring it.
CENTRE = "id => (b => [b.x + b.width / 2, b.y + b.height / 2])(document.getElementById(id).getBoundingClientRect())"
COUNT_POSTS = """
window.posts = 0;
window.fetch = (send => (url, options) => ((posts += options?.method === "POST"), send(url, options)))(fetch);
"""


async def test_next_to_openhands(page, openhands, tmp_path):
    with Gateway(tmp_path, openhands) as gateway:
        await page.goto(gateway.url)
        await page.get_by_label("The host token").fill("wrong")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_have_text("That is not the host token.")
        await page.get_by_label("The host token").fill(HOST_TOKEN)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("No Children yet")).to_be_visible()
        await expect(page.get_by_role("status")).to_have_text("Live")

        main = await gateway.main()
        work = shell("echo '<b id=planted>' > page.html; git add -A; git commit -qm 'Add a page'")
        links = mcp("publish_navigation_links", links={MARKUP: "https://example.com/pr/1"})
        await main.create("paint", work, links, mcp("request_user_decision", question=MARKUP, options=["red", MARKUP]))
        await main.create("frail", wait_for(tmp_path / "go"), fail(400))
        await expect(page.locator(".need.question .said")).to_have_text(MARKUP)
        await expect(page.get_by_role("row", name="frail")).to_contain_text("running")

        # An update leaves the keyboard's focus where it was.
        await page.get_by_role("button", name="B <img").focus()
        (tmp_path / "go").touch()
        await expect(page.locator(".need.failure")).to_contain_text("scripted failure")
        await expect(page).to_have_title("(2) Overview · EVEX")
        await page.keyboard.press("Enter")
        await expect(page.locator(".need.question")).to_have_count(0)
        await main.reaches("paint", "finished")
        answer = (await openhands.messages(main.child_id("paint")))[-1]
        assert (answer["kind"], answer["context"]["answer"], answer["context"]["text"]) == (
            "RESUME_MISSION",
            "B",
            MARKUP,
        )

        await page.get_by_label("What it should do").fill(script(shell("touch outside"), reply("mended")))
        await page.get_by_role("button", name="Resume").click()
        await expect(page.get_by_text("Nothing waits for you")).to_be_visible()

        await page.get_by_role("link", name="paint").click()
        await expect(page.locator(".diff .added")).to_have_text("+<b id=planted>")
        await expect(page.get_by_text("Add a page").last).to_be_visible()
        await expect(page.get_by_role("link", name="https://example.com/pr/1")).to_be_visible()
        assert await page.locator("#planted, main img, main script").count() == 0

        await page.set_viewport_size({"width": 360, "height": 740})
        for path in (page.url, gateway.url):
            await page.goto(path)
            assert await page.evaluate("document.documentElement.scrollWidth") <= 360

        gateway.kill()
        await expect(page.get_by_role("status")).to_have_text("Reconnecting")
        await asyncio.to_thread(gateway.start)
        await main.call("cancel_mission", task_key="frail")
        await expect(page.get_by_role("row", name="frail")).to_contain_text("canceled")
        await page.get_by_role("button", name="Sign out").click()
        await expect(page.get_by_label("The host token")).to_be_visible()


async def test_on_a_laptop(page, bridge, clis, tmp_path):
    bridge.configure(agents=clis.agents)
    host = bridge.host().initialize()
    link = bridge.run("dashboard", "--no-browser").stdout.strip()
    await page.goto(link)
    await expect(page.get_by_text("No sessions yet")).to_be_visible()
    assert (await page.request.get(link)).status == 401

    steps = script(wait_for(tmp_path / "go"), shell(f"echo '{MARKUP}'"), wait_for(tmp_path / "never"))
    session = host.call("delegate_task", agent="codex", prompt=f"Look around\n{steps}", wait_sec=0)["session_id"]
    await page.get_by_role("link", name="Look around").click()
    await expect(page.get_by_role("status")).to_have_text("Live")
    (tmp_path / "go").touch()
    await expect(page.get_by_label("Live output")).to_contain_text("<script>alert(2)</script>")
    cancel_as_first_drawn = await drawn(page.get_by_role("button", name="Cancel"))
    host.call("continue_session", session_id=session, prompt="And then?", wait_sec=0)
    assert await cancel_as_first_drawn() == "PAGE_OUTDATED"
    await expect(page.get_by_role("heading", name="Turn 1")).to_be_visible()
    await page.get_by_role("button", name="Cancel").click()
    await expect(page.get_by_role("heading", name="Turn 0")).to_contain_text("canceled")
    assert host.call("get_session", session_id=session)["session"]["turns"][0]["status"] == "canceled"

    items = [
        {
            "key": "plan",
            "title": "Plan",
            "instructions": script(wait_for(tmp_path / "never")),
            "approval": {"required": True},
        },
        {"key": "build", "title": MARKUP, "instructions": "Build.", "depends_on": ["plan"]},
    ]
    board = host.call("create_workboard", title="Launch", objective="Ship it", items=items)["workboard_id"]
    host.call("run_workboard", workboard_id=board, wait_sec=0)
    await page.get_by_role("link", name="Overview").click()
    await page.get_by_role("button", name="Approve").click()
    await page.get_by_role("link", name="Launch").click()
    await expect(page.locator("#node-plan")).to_have_class("running")
    # In one step, since a live update can replace the nodes between two.
    plan, build = await page.evaluate(
        "['plan', 'build'].map(key => document.getElementById(`node-${key}`).getBoundingClientRect().toJSON())"
    )
    assert plan["x"] + plan["width"] < build["x"]
    for button, state in (("Pause", "ready"), ("Resume", "running"), ("Cancel", "canceled")):
        await page.get_by_role("button", name=button).click()
        await expect(page.locator("#node-plan")).to_have_class(state)
    assert await page.locator("#planted").count() == 0


async def test_a_person_denies_revokes_and_approves(page, bridge):
    with ManusServer() as manus:
        host = bridge.configure(**manus.config(bridge.project, bridge.home)).host().initialize()
        await page.goto(bridge.run("dashboard", "--no-browser").stdout.strip())
        await expect(page.get_by_text("$0.00 of $1.00 reserved")).to_be_visible()

        def delegate():
            return host.call("delegate_task", agent="manus", prompt=f"{MARKUP}\u202e", **PAID)

        for buttons in (["Deny"], ["Approve", "Revoke"], ["Approve"]):
            assert delegate()["error"]["code"] == "APPROVAL_REQUIRED"
            await expect(page.get_by_label("The text that would be sent")).to_have_text(f"{MARKUP}[U+202E]")
            await expect(page.locator(".approval")).to_contain_text(manus.url)
            await expect(page.locator(".approval")).to_contain_text("0.30 USD")
            for name in buttons:
                await page.get_by_role("button", name=name).click()
                await expect(page.get_by_role("button", name=name)).to_have_count(0)
        assert not manus.posts
        assert delegate()["status"] == "completed"
        await expect(page.get_by_text("$0.30 of $1.00 reserved")).to_be_visible()
        await expect(page.locator(".approval")).to_have_count(0)


async def drawn(button):
    """A function that sends what the button would send now, as a page that missed an update does."""
    action, fields = await button.evaluate("b => [b.form.dataset.action, Object.fromEntries(new FormData(b.form))]")

    async def send():
        url, proof = await button.page.evaluate("[location.origin, localStorage.proof]")
        answer = await button.page.request.post(f"{url}/actions/{action}", data=fields, headers={"X-CSRF-Token": proof})
        return "done" if answer.ok else (await answer.json())["error"]["code"]

    return send


class Pointer:
    """Counts what the page sends. The page's clock is the test's, so a gap is the same on any machine."""

    def __init__(self, page):
        self.page = page

    async def open(self, bridge):
        await self.page.clock.install()
        await self.page.add_init_script(COUNT_POSTS)
        await self.page.goto(bridge.run("dashboard", "--no-browser").stdout.strip())

    async def clicks_in_vain(self, button, *, after, gap_ms=400, sent=1):
        """Click where the button was, `gap_ms` after something has put another there."""
        await self.page.clock.run_for(1000)
        await expect(button).to_be_enabled()
        await self.page.clock.pause_at(await self.page.evaluate("Date.now() / 1000") + 5)
        point = await self.page.evaluate(CENTRE, await button.get_attribute("id"))
        before = await self.page.evaluate("posts")
        await after(point)
        await self.page.clock.run_for(gap_ms)
        assert await self.page.evaluate("([x, y]) => !!document.elementFromPoint(x, y).closest('button')", point)
        await self.page.mouse.click(*point)
        assert await self.page.evaluate("posts") == before + sent
        await self.page.clock.resume()

    def clicking_until(self, locator, count):
        async def click(point):
            await self.page.mouse.click(*point)
            await expect(locator).to_have_count(count)

        return click


async def test_a_click_never_lands_on_the_control_that_took_anothers_place(page, bridge, clis, tmp_path):
    host = bridge.configure(agents=clis.agents).host().initialize()
    gated = {"instructions": script(wait_for(tmp_path / "never")), "approval": {"required": True}}
    items = [{"key": key, "title": key, **gated} for key in "abcde"]
    board = host.call("create_workboard", title="Launch", objective="Ship it", items=items)["workboard_id"]
    host.call("run_workboard", workboard_id=board, wait_sec=0)
    await (pointer := Pointer(page)).open(bridge)
    approve, reject, pause, resume = (
        page.get_by_role("button", name=name) for name in ("Approve", "Reject", "Pause", "Resume")
    )

    async def deciding_elsewhere(point):
        host.call("update_workboard", workboard_id=board, action="decide_gate", item_key="b", decision="rejected")
        await expect(approve).to_have_count(3)

    async def clicking_on_and_on(point):
        await pointer.clicking_until(reject, 2)(point)
        for _ in range(4):
            await page.clock.run_for(400)
            await page.mouse.click(*point)

    await pointer.clicks_in_vain(approve.first, after=pointer.clicking_until(approve, 4))
    await pointer.clicks_in_vain(approve.first, after=deciding_elsewhere, sent=0)
    await pointer.clicks_in_vain(reject.first, after=clicking_on_and_on)
    await page.get_by_role("link", name="Launch").click()
    pause_as_first_drawn = await drawn(pause)
    await pointer.clicks_in_vain(pause, after=pointer.clicking_until(resume, 1), gap_ms=80)
    await resume.click()
    await expect(pause).to_be_visible()
    assert await pause_as_first_drawn() == "PAGE_OUTDATED"


async def test_a_double_click_pays_for_one_request_and_answers_one_child(page, bridge, clis):
    make_repository(bridge.project)
    with ManusServer() as manus:
        config = manus.config(bridge.project, bridge.home)
        host = bridge.configure(**config | {"agents": config["agents"] | clis.agents}).host().initialize()
        asking = {"immediate_task": script(mcp("request_user_decision", question="Which?", options=["red", "blue"]))}
        for key in "ab":
            host.call("create_child", task_key=key, role="qa", agent="codex", mission=asking)
        await (pointer := Pointer(page)).open(bridge)
        red, approve, deny = (page.get_by_role("button", name=name) for name in ("A red", "Approve", "Deny"))
        await expect(red).to_have_count(2)
        await pointer.clicks_in_vain(red.first, after=pointer.clicking_until(red, 1), gap_ms=80)

        def ask(prompt):
            assert (
                host.call("delegate_task", agent="manus", prompt=prompt, **PAID)["error"]["code"] == "APPROVAL_REQUIRED"
            )

        ask("One")
        ask("Two")
        await expect(approve).to_have_count(2)
        deny_as_first_drawn = await drawn(deny.first)
        await pointer.clicks_in_vain(approve.first, after=pointer.clicking_until(approve, 1))
        assert await deny_as_first_drawn() == "PAGE_OUTDATED"

        other_tab = await page.context.new_page()
        await other_tab.goto(page.url)
        await expect(other_tab.get_by_role("status")).to_have_text("Live")
        approve_as_last_drawn, cookies = await drawn(approve), await page.context.cookies()
        await page.get_by_role("button", name="Sign out").click()
        await expect(other_tab.get_by_text("evex dashboard")).to_be_visible()
        await page.context.add_cookies(cookies)
        assert await approve_as_last_drawn() == "SIGN_IN_REQUIRED"
