"""Each file in `stored/` is a database that a release wrote, and must open with today's code.

`python -m tests.system.test_upgrade` writes the one for the current version. Run it just before a release.
"""

import asyncio
import sqlite3
import tempfile
from contextlib import asynccontextmanager, closing
from importlib.metadata import version
from pathlib import Path

import pytest

from evex.core.host import Host
from evex.core.operations import Call
from evex.settings import Settings
from evex.system.cwd import main_id
from evex.system.database import FILE_NAME, Database
from evex.wiring.service import Service
from tests.rigs.boards import Boards, StandIn, item, statuses
from tests.rigs.manus import propose
from tests.rigs.repos import make_repository

STORED = Path(__file__).with_name("stored")


@asynccontextmanager
async def running(folder):
    rig = Boards(folder)
    service = Service(Settings.model_validate(rig.config), backends={n: StandIn(n, rig) for n in ("codex", "claude")})
    caller = Call(caller=Host(cwd=rig.project))
    async with service.running():
        yield service, lambda tool, /, **arguments: service.operations.call(tool, arguments, caller)


def placeholders(folder):
    """What differs with the folder."""
    return {"<folder>": str(folder), "<main>": main_id(folder / "project")}


async def write_sample(folder):
    project = make_repository(folder / "project")
    async with running(folder) as (service, call):
        await call("delegate_task", agent="codex", prompt="Grüße aus 東京")
        mission = {"immediate_task": "Look.", "checkout": {"repository": str(project)}}
        await call("create_child", task_key="look", role="waiter", mission=mission)
        await call("wait")
        board = await call("create_workboard", title="Plan", objective="Ship it.", items=[item("a")])
        await call("run_workboard", workboard_id=board["workboard_id"])
        await service.local.approvals.decide(await propose(service.local.approvals, "Hello"), "deny", by="terminal")
    with closing(sqlite3.connect(folder / "state" / FILE_NAME)) as db:
        dump = "\n".join([*db.iterdump(), ""])
    for name, text in placeholders(folder).items():
        dump = dump.replace(text, name)
    (STORED / f"{version('evex-gateway')}.sql").write_text(dump)


async def schema(database):
    return await database.read(lambda db: {sql for (sql,) in db.execute("SELECT sql FROM sqlite_master")})


@pytest.mark.anyio
@pytest.mark.parametrize("stored", sorted(STORED.glob("*.sql")), ids=lambda file: file.stem)
async def test_what_a_release_stored_is_read_and_continued(stored, tmp_path):
    dump = stored.read_text()
    for name, text in placeholders(tmp_path).items():
        dump = dump.replace(name, text)
    make_repository(tmp_path / "project")
    (tmp_path / "state").mkdir()
    with closing(sqlite3.connect(tmp_path / "state" / FILE_NAME)) as db:
        db.executescript(dump)

    async with running(tmp_path) as (service, call), (fresh := Database()).opened(tmp_path / "fresh"):
        assert await schema(service.local.database) == await schema(fresh), "a released migration was edited"
        [session] = [each for each in (await call("list_sessions"))["sessions"] if each["title"] == "Grüße aus 東京"]
        turn = await call("continue_session", session_id=session["session_id"], prompt="Go on.", agent="claude")
        assert (turn["turn"], turn["status"], turn["continuity"]) == (1, "completed", "context-replay")
        [child] = (await call("list_children"))["children"]
        assert (child["task_key"], child["status"]) == ("look", "finished")
        [board] = (await call("get_workboard"))["workboards"]
        assert statuses(await call("get_workboard", workboard_id=board["workboard_id"])) == {"a": "accepted"}
        assert len(await service.local.approvals.search({"state": "denied"}, limit=9)) == 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(write_sample(Path(scratch).resolve()))
