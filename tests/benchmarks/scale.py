"""Lists, status, `wait` and the dashboard with a long history, against the same with a short one."""

import json
import sqlite3
import time
from contextlib import ExitStack, closing
from uuid import uuid4

import httpx

from evex.demo.dialects import CLI_DIALECTS
from evex.demo.model import ScriptedModel
from evex.demo.script import reply, script
from evex.missions.local import records
from evex.missions.store import ChildStore
from evex.settings import Settings
from evex.wiring.keys import open_control
from tests.benchmarks.figures import Figure, in_turn, timed
from tests.benchmarks.messages import sample_child
from tests.rigs.bridge import Bridge, eventually, is_gone
from tests.rigs.clis import Clis

TURNS_A_SESSION = 10
SIZES = (100_000, 1000), (1000, 50)  # turns and Children


def copy(db, table, row, **changes):
    values = dict(row) | changes
    db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", list(values.values()))


async def multiply(bridge, turns, children):
    """Copy one real turn until there are so many, in sessions of ten. The oldest sessions are Children's."""
    settings = Settings.model_validate(json.loads(bridge.config.read_text()) | {"stateDir": bridge.state})
    roster = ChildStore(open_control(lambda: settings)[0])
    with closing(sqlite3.connect(bridge.state / "evex.db")) as db, db:
        db.row_factory = sqlite3.Row
        [session], [turn], texts, events = (
            db.execute(f"SELECT * FROM {name}").fetchall() for name in ("sessions", "turns", "texts", "events")
        )
        for number in range(turns // TURNS_A_SESSION):
            identity, owner, when = str(uuid4()), None, time.time() - number
            if number >= turns // TURNS_A_SESSION - children:
                child = sample_child(
                    turn["project"], f"task-{number}", bridge.home / "workspace", provider="local", inbox="host"
                )
                owner = records.OWNER_PREFIX + child.id
                records.add_child(db, child)
                records.settle(db, child.id, "done")
                await roster.admit(child)
            copy(
                db,
                "sessions",
                session,
                id=identity,
                owner=owner,
                updated_at=when,
                turns=TURNS_A_SESSION,
                revision=TURNS_A_SESSION,
            )
            for index in range(TURNS_A_SESSION):
                copy(db, "turns", turn, session_id=identity, index=index, owner=owner)
                for text in texts:
                    copy(db, "texts", text, session_id=identity, turn=index)
                for event in events:
                    copy(db, "events", event, id=None, subject=identity, key=event["key"] and f"turn-{index}", unread=0)
    return session["id"]


async def lived_in(folder, model, turns, children, stack):
    """What a user would ask of an install with this history."""
    folder.mkdir()
    bridge = stack.enter_context(Bridge(folder))
    bridge.configure(agents=Clis(model, folder).write_home().agents, workspace={"root": str(folder / "workspace")})
    bridge.run("delegate", "codex", script(reply("word ", times=200)))
    daemon = bridge.daemon()
    daemon.terminate()
    eventually(lambda: is_gone(daemon))
    session = await multiply(bridge, turns, children)
    host, browser = bridge.host().initialize(), stack.enter_context(httpx.Client(trust_env=False, timeout=60))
    link = bridge.run("dashboard", "--no-browser").stdout.strip()
    browser.get(link)
    browser.base_url = link.partition("/sign-in")[0]

    def tool(name, **arguments):
        def call():
            assert "error" not in host.call(name, **arguments)

        return call

    return {
        "`list_sessions`": tool("list_sessions"),
        "`get_session`": tool("get_session", session_id=session),
        "`list_children`": tool("list_children"),
        "`get_creator_status`": tool("get_creator_status"),
        "`wait`": tool("wait", wait_sec=0),
        "`evex status`": lambda: bridge.run("status").check_returncode(),
        "Dashboard overview": lambda: browser.get("/").raise_for_status(),
        "Dashboard sessions": lambda: browser.get("/sessions").raise_for_status(),
    }


async def scale(folder):
    with ScriptedModel(CLI_DIALECTS) as model, ExitStack() as stack:
        large, small = [await lived_in(folder / str(turns), model, turns, children, stack) for turns, children in SIZES]
        for name in large:
            ours, theirs = await in_turn(21, timed(large[name]), timed(small[name]))
            yield Figure(f"{name}: 100,000 turns against 1,000", "ms", ours, theirs, 2)
