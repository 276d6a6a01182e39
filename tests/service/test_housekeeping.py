import os
import time

import pytest

from evex.service import Service, housekeeping
from evex.service.history import prune_history
from evex.service.workboards import unfinished_worktrees
from evex.sessions.pruning import forget
from evex.sessions.records import TurnRequest
from evex.settings import Settings
from evex.tools.caller import Call, Host
from evex.worktrees.clean import clean
from tests.rigs import until
from tests.rigs.boards import Boards, item, writer
from tests.rigs.local import Echo, running
from tests.rigs.repos import git, make_repository

pytestmark = pytest.mark.anyio

TABLES = ("sessions", "turns", "texts", "events", "followers", "readers", "workboards", "recommendations")


@pytest.fixture
def config(tmp_path):
    (root := tmp_path / "root").mkdir()
    return {"allowedRoots": [str(root)], "stateDir": str(tmp_path / "state"), "workspace": {"root": tmp_path / "work"}}


async def used_tables(local):
    return await local.database.read(lambda db: [t for t in TABLES if db.execute(f"SELECT 1 FROM {t}").fetchone()])


async def prune_all(local):
    await prune_history(local.database, time.time() + 1)


async def test_only_sessions_that_are_old_finished_and_read_go(config):
    async with running(config, {"codex": (echo := Echo())}) as bridge:
        local, away = bridge.local, bridge.connect()

        async def start(prompt, **more):
            return (await bridge("delegate_task", agent="codex", prompt=prompt, **more))["session_id"]

        old, continued = await start("old"), await start("continued")
        unread, unfinished = await start("unread", host=away), await start("hold", wait_sec=0)
        request = TurnRequest(prompt="p", project="p", agent="codex", owner="child:1", cwd=bridge.host.cwd)
        childs = (await local.sessions.ended(await local.sessions.start(request))).session_id
        before = time.time()
        await bridge("continue_session", session_id=continued, prompt="more")
        await local.news.goodbye(bridge.host)

        await prune_history(local.database, before)
        left = {session.id for session in await local.sessions.store.sessions(limit=9)}
        assert left == {continued, unread, unfinished, childs}
        assert await local.sessions.store.counts() == {"sessions": 4, "turns": 5, "queued": 0, "running": 1}
        assert await bridge.refusal("get_session", session_id=old) == "SESSION_NOT_FOUND"

        await prune_all(local)
        echo.release.set()
        assert [message["id"] for message in (await bridge("wait"))["messages"]] == [unfinished]
        local.news.left(away)
        heir = bridge.connect()
        assert [message["id"] for message in (await bridge("wait", host=heir))["messages"]] == [unread]
        for host in (bridge.host, heir):
            await local.news.goodbye(host)
        await local.database.write(lambda db: forget(db, "1", owner="child:1"))
        await prune_all(local)
        assert await used_tables(local) == []


async def test_the_space_is_used_again(config):
    async with running(config, {"codex": Echo()}) as bridge:
        pages = []
        for _ in range(3):
            await bridge("delegate_task", agent="codex", prompt="word " * 100_000)
            await bridge.local.news.goodbye(bridge.host)
            await prune_all(bridge.local)
            pages.append(await bridge.local.database.read(lambda db: db.execute("PRAGMA page_count").fetchone()[0]))
    assert pages[-1] < 1.1 * pages[0]


@pytest.mark.slow
async def test_a_board_goes_once_it_is_closed_and_its_worktrees_can_still_be_cleaned(tmp_path):
    rig = Boards(tmp_path)
    make_repository(rig.project)
    rig.act = lambda asked: (asked.job.cwd / "new").touch() if asked.step == "run" else None
    async with rig.running():
        await rig.create(writer("a"), item("gated", depends_on=["a"], approval={"required": True}))
        await rig.run()
        await rig.local.news.goodbye(rig.host)
        counts = await rig.local.sessions.store.counts()
        await prune_all(rig.local)
        assert await rig.local.sessions.store.counts() == counts
        assert counts["turns"]

        await rig.update("cancel")
        await rig.news()
        await rig.local.news.goodbye(rig.host)
        await until(lambda: not rig.planning.busy)
        folders, [mirror] = set(tmp_path.glob("work/delivery/*")), tmp_path.glob("work/mirrors/*.git")
        branches = git(mirror, "branch", "--list")
        await prune_all(rig.local)
        assert await used_tables(rig.local) == []
    assert (set(tmp_path.glob("work/delivery/*")), git(mirror, "branch", "--list")) == (folders, branches)

    git(rig.project, "pull", mirror, f"evex/board-{rig.id[:8]}/integration")
    for record in mirror.glob("worktrees/*/evex-worktree.json"):
        os.utime(record, (0, 0))
    (stranger := tmp_path / "work/delivery/board-00000000-item-a").mkdir()
    findings = await clean(rig.settings, lambda present: unfinished_worktrees(rig.settings, present), apply=True)
    assert folders
    assert {each.path: each.kept_because for each in findings} == {**dict.fromkeys(folders), stranger: "still in use"}


async def test_recommendations_go_once_they_are_read(tmp_path):
    targets = [{"agent": "codex"}, {"agent": "claude"}]
    async with Boards(tmp_path).running() as rig:
        await rig.call("collect_recommendations", objective="What next?", targets=targets)
        await prune_all(rig.local)
        assert {"recommendations", "sessions"} <= set(await used_tables(rig.local))
        await rig.local.news.goodbye(rig.host)
        await prune_all(rig.local)
        assert await used_tables(rig.local) == []


@pytest.mark.parametrize("keep_days", [None, 30])
async def test_the_service_prunes_by_itself_only_when_told_how_long_to_keep(config, monkeypatch, keep_days):
    asked, packed = [], []

    async def failing(before):
        asked.append(before)
        raise RuntimeError

    async def pack(root):
        packed.append(root)

    monkeypatch.setattr(housekeeping, "FIRST_SEC", 0)
    monkeypatch.setattr(housekeeping, "EVERY_SEC", 0.01)
    monkeypatch.setattr(housekeeping, "pack_mirrors", pack)
    settings = Settings.model_validate({**config, "limits": {"keepDays": keep_days}})
    service = Service(settings, backends={"codex": Echo()})
    service.housekeeping.pruners.insert(0, failing)

    def age(db):
        db.execute("UPDATE sessions SET updated_at = 0")
        db.execute("UPDATE events SET time = 0, unread = 0")

    async with service.running():
        call = Call(caller=Host(cwd=settings.allowed_roots[0]))
        await service.tools.call("delegate_task", {"agent": "codex", "prompt": "p"}, call)
        await service.local.database.write(age)
        packed.clear()
        await until(lambda: len(packed) >= 2)
        assert ("sessions" in await used_tables(service.local)) == (keep_days is None)
    assert asked[:1] == ([pytest.approx(time.time() - 30 * 86_400, abs=100)] if keep_days else [])
