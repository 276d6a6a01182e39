"""The dashboard in real Chromium, over real agents."""

import asyncio

import pytest
from playwright.async_api import expect

from evex.demo.script import fail, mcp, reply, script, shell, wait_for
from tests.rigs.gateway import HOST_TOKEN, Gateway
from tests.rigs.manus import PAID, ManusServer

pytestmark = [pytest.mark.anyio, pytest.mark.real]

MARKUP = """<img src=x onerror="alert(1)"><script>alert(2)</script><b id="planted">bold</b>"""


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


async def centre_once_settled(button):
    await expect(button).to_be_enabled()
    box = await button.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def test_a_click_never_lands_on_the_control_that_took_anothers_place(page, bridge, clis, tmp_path):
    host = bridge.configure(agents=clis.agents).host().initialize()
    gated = {"instructions": script(wait_for(tmp_path / "never")), "approval": {"required": True}}
    items = [{"key": key, "title": key, **gated} for key in "abc"]
    board = host.call("create_workboard", title="Launch", objective="Ship it", items=items)["workboard_id"]
    host.call("run_workboard", workboard_id=board, wait_sec=0)
    await page.clock.install()
    await page.goto(bridge.run("dashboard", "--no-browser").stdout.strip())
    posts, approve = [], page.get_by_role("button", name="Approve")
    page.on("request", lambda request: request.method == "POST" and posts.append(request.post_data_json))

    async def click_twice(button, between):
        """The page's clock stands still, so the second click comes 400 ms after the change on any machine."""
        point = await centre_once_settled(button)
        await page.clock.pause_at(await page.evaluate("Date.now() / 1000") + 5)
        await between(point)
        await page.clock.run_for(400)
        assert await page.evaluate("([x, y]) => document.elementFromPoint(x, y).tagName", point) == "BUTTON"
        await page.mouse.click(*point)
        await page.clock.resume()

    async def approving(point):
        await page.mouse.click(*point)
        await expect(approve).to_have_count(2)

    async def deciding_elsewhere(point):
        host.call("update_workboard", workboard_id=board, action="decide_gate", item_key="b", decision="rejected")
        await expect(approve).to_have_count(1)

    async def pausing(point):
        await page.mouse.click(*point)
        await expect(page.get_by_role("button", name="Resume")).to_be_visible()

    await click_twice(approve.first, approving)
    await click_twice(approve.first, deciding_elsewhere)
    await page.get_by_role("link", name="Launch").click()
    await click_twice(page.get_by_role("button", name="Pause"), pausing)
    await expect(page.get_by_role("button", name="Resume")).to_be_enabled()
    assert [post.get("item_key") or post["move"] for post in posts] == ["a", "pause"]
