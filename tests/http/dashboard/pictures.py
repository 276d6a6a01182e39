"""Stages a busy afternoon and photographs it: `scripts/offline .venv/bin/pytest tests/http/dashboard/pictures.py`.

It rewrites docs/dashboard.png, and leaves the other pictures in the test's folder.
"""

import pytest
from playwright.async_api import expect

from evex.demo.script import fail, mcp, reply, script, shell, wait_for, write
from tests.missions.test_local_main import REPORT, request
from tests.rigs import PROJECT
from tests.rigs.manus import PAID, ManusServer
from tests.rigs.repos import make_repository

pytestmark = [pytest.mark.anyio, pytest.mark.real]


async def test_pictures(page, bridge, clis, openhands, tmp_path):
    remote = {"url": openhands.url, "agent": openhands.native_agent()}
    workspace, checks = {"root": str(bridge.home / "workspace")}, {"lint": ["cat", "README.md"]}
    with ManusServer() as server:  # asked for, and never called
        manus = server.config(bridge.project, bridge.home, cap=1500)
    manus["agents"] |= clis.agents
    bridge.configure(**manus, openhands=remote, workspace=workspace, checks=checks)
    bridge.env["OPENHANDS_API_KEY"] = openhands.api_key
    repo, host, hold = make_repository(bridge.project), bridge.host().initialize(), wait_for(tmp_path / "never")
    question = "Orders older than 2019 have no currency. What should the migration do with them?"
    ask = mcp(
        "request_user_decision", question=question, options=["Assume EUR", "Leave them null", "Stop and list them"]
    )
    edits = write("src/retry.py", "ATTEMPTS = 3"), write("deploy.yaml", "replicas: 1"), REPORT
    parts = request(repo, "search-index", "openhands", shell("true"), hold), request(repo, "search-ui", "codex", hold)
    for child in (
        request(repo, "review-checkout", "gemini", REPORT, role="reviewer"),
        request(repo, "retry-payments", "claude", *edits, allowed_paths=["src"], checks=["lint"]),
        request(repo, "migrate-orders", "codex", ask),
        request(repo, "product-search", "claude", *[mcp("create_child", **part) for part in parts[1:]], role="deputy"),
        parts[0],
    ):
        host.call("create_child", **child)
    host.call(
        "delegate_task", agent="claude", prompt=f"Explain the cart's pricing rules\n{script(reply('Three tiers.'))}"
    )
    host.call("delegate_task", agent="codex", prompt=f"Find unused feature flags\n{script(fail(429, quota=True))}")

    def item(key, *steps, **more):
        return {"key": key, "title": key.capitalize(), "instructions": f"Do the {key}. {script(*steps)}", **more}

    accept = reply("VERDICT: ACCEPTED\nIt meets every criterion that was set.")
    items = [item("survey", accept), item("schema", hold, depends_on=["survey"]), item("wording", accept)]
    items += [item("api", depends_on=["schema"]), item("release", depends_on=["api", "wording"])]
    board = host.call("create_workboard", title="Gift cards", objective="Sell and redeem gift cards", items=items)
    host.call("run_workboard", workboard_id=board["workboard_id"], wait_sec=10)

    await page.goto(bridge.run("dashboard", "--no-browser").stdout.strip())
    await expect(page.locator(".need")).to_have_count(3)
    await expect(page.get_by_role("row", name="search-ui")).to_contain_text("running")
    await page.screenshot(path=PROJECT / "docs/dashboard.png", full_page=True)
    host.call("delegate_task", agent="manus", prompt="Compare the gift card rules of France and Spain.", **PAID)
    await expect(page.locator(".approval")).to_be_visible()
    await page.screenshot(path=tmp_path / "approval.png")
    home = page.url
    for name in ("retry-payments", "Gift cards", "Explain the cart"):
        await page.get_by_role("link", name=name).first.click()
        await expect(page.get_by_role("status")).to_have_text("Live")
        await page.screenshot(path=tmp_path / f"{name}.png", full_page=True)
        await page.goto(home)
    await page.emulate_media(color_scheme="dark")
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.screenshot(path=tmp_path / "phone.png", full_page=True)
