import asyncio
import itertools
import json

import pytest

from evex.core.errors import EvexError
from evex.core.roles import MAIN_ACTIONS
from evex.core.sizes import json_bytes
from evex.system.cwd import main_id, project_of
from evex.turns import runner
from evex.turns.records import TurnRequest
from tests.rigs import until
from tests.rigs.local import Bridge, running

pytestmark = pytest.mark.anyio


def start(bridge, prompt="hold", **more):
    return bridge("delegate_task", **{"agent": "codex", "prompt": prompt, "wait_sec": 0, **more})


def finish(bridge, prompt="hi", **more):
    return start(bridge, prompt, wait_sec=60, **more)


async def statuses(bridge, results):
    return [(await bridge.local.turns.store.turn(r["session_id"], r["turn"])).status for r in results]


async def test_a_turn_outlives_a_call_that_is_cancelled_on_its_way(bridge, echo):
    for steps in itertools.count():  # ever later, until a turn has begun by then
        call, begun = asyncio.create_task(finish(bridge, "hold")), len(echo.jobs)
        for _ in range(steps):
            await bridge.local.database.read(lambda db: None)
        call.cancel()
        if begun:
            break
    await until(lambda: echo.jobs)
    assert bridge.local.busy
    echo.release.set()
    await until(lambda: not bridge.local.busy)
    counts = await bridge.local.turns.store.counts()
    assert counts == {"sessions": len(echo.jobs), "turns": len(echo.jobs), "queued": 0, "running": 0}


async def test_one_key_starts_one_turn_even_across_a_restart(config, echo):
    async with running(config, {"codex": echo}) as bridge:
        results = await asyncio.gather(*(finish(bridge, idempotency_key="k") for _ in range(10)))
    async with running(config, {"codex": echo}) as bridge:
        assert [await finish(bridge, idempotency_key="k")] * 10 == results
        code = await bridge.refusal("delegate_task", agent="codex", prompt="other", idempotency_key="k")
    assert (code, len(echo.jobs)) == ("IDEMPOTENCY_KEY_REUSED", 1)


async def test_turns_queue_under_the_limit_and_the_queue_is_bounded(bridge, echo, config):
    bridge.configure({**config, "limits": {"maxConcurrentTurns": 2, "maxQueuedTurns": 2}})
    results = [await start(bridge) for _ in range(4)]
    await until(lambda: len(echo.jobs) == 2)
    assert await statuses(bridge, results) == ["running", "running", "queued", "queued"]
    assert await bridge.refusal("delegate_task", agent="codex", prompt="x") == "QUEUE_FULL"
    for result in (results[2], results[0]):
        assert (await bridge("cancel_turn", session_id=result["session_id"]))["canceled_turns"] == [0]
    await until(lambda: len(echo.jobs) == 3)
    assert await statuses(bridge, results) == ["canceled", "running", "canceled", "running"]


async def test_a_session_and_a_written_directory_take_one_turn_at_a_time(bridge, echo, root):
    for name in ("a/inner", "ab"):
        (root / name).mkdir(parents=True)
    results = [await start(bridge, cwd=name, sandbox="workspace-write") for name in ("a", "a", "a/inner", "ab")]
    results.append(await start(bridge, cwd="a"))
    results.append(await start(bridge, session_id=results[-1]["session_id"]))
    await until(lambda: len(echo.jobs) == 3)
    assert await statuses(bridge, results) == ["running", "queued", "queued", "running", "running", "queued"]
    echo.release.set()
    await until(lambda: not bridge.local.busy)
    assert set(await statuses(bridge, results)) == {"completed"}


async def test_ceilings_refuse_a_request_and_lower_a_default(bridge, config):
    assert (await finish(bridge))["sandbox"] == "read-only"
    ask = {"agent": "codex", "prompt": "x"}
    assert await bridge.refusal("delegate_task", **ask, sandbox="full-access") == "SANDBOX_AUTHORITY_DENIED"
    agents = {"codex": {"sandboxCeiling": "read-only"}, "gemini": {"defaultModel": "m"}}
    bridge.configure({**config, "defaults": {"sandbox": "full-access"}, "agents": agents})
    assert await bridge.refusal("delegate_task", **ask, sandbox="workspace-write") == "SANDBOX_AUTHORITY_DENIED"
    assert (await finish(bridge))["sandbox"] == "read-only"
    assert (await finish(bridge, agent="claude"))["sandbox"] == "workspace-write"
    assert await bridge.refusal("delegate_task", agent="gemini", prompt="x") == "AGENT_DISABLED"


async def test_bad_requests_are_refused_by_name(bridge, root, tmp_path):
    (root / "out").symlink_to(tmp_path)
    (root / "sub").mkdir()
    session = (await finish(bridge))["session_id"]
    for arguments, code in [
        ({"cwd": "out"}, "CWD_DENIED"),
        ({"cwd": "../"}, "CWD_DENIED"),
        ({"cwd": f"{root}2"}, "CWD_DENIED"),
        ({"host": bridge.connect(cwd=tmp_path)}, "CWD_DENIED"),
        ({"cwd": "missing"}, "CWD_MISSING"),
        ({"cwd": "x" * 4000}, "CWD_MISSING"),
        ({"cwd": "sub", "session_id": session}, "CWD_CHANGED"),
        ({"session_id": "nope"}, "SESSION_NOT_FOUND"),
        ({"agent": "cursor"}, "AGENT_UNKNOWN"),
        ({"cwd": "a\0b"}, "INVALID_ARGUMENTS"),
        ({"prompt": " \n"}, "INVALID_ARGUMENTS"),
        ({"prompt": "x" * 1_000_001}, "INVALID_ARGUMENTS"),
    ]:
        assert await bridge.refusal("delegate_task", **{"agent": "codex", "prompt": "x", **arguments}) == code
    assert await bridge.refusal("get_turn_output", session_id=session, turn=1) == "TURN_NOT_FOUND"
    assert len((await bridge("list_sessions"))["sessions"]) == 1


async def test_a_writer_never_lands_in_a_directory_that_was_not_named(bridge, config, root, tmp_path):
    bridge.configure({**config, "defaults": {"cwd": str(root)}})
    outsider, writing = bridge.connect(cwd=tmp_path), {"prompt": "x", "sandbox": "workspace-write"}
    looked = await finish(bridge, host=outsider)
    assert looked["cwd"] == str(root)
    in_session = {"host": outsider, "session_id": looked["session_id"], **writing}

    assert await bridge.refusal("delegate_task", host=outsider, agent="codex", **writing) == "CWD_REQUIRED"
    (link := root / "way-out").symlink_to(tmp_path)
    for unnamed in ({"host": outsider, "cwd": ""}, {"host": outsider, "cwd": None}, {"host": bridge.connect(cwd=link)}):
        assert await bridge.refusal("delegate_task", agent="codex", **unnamed, **writing) == "CWD_REQUIRED"
    assert await bridge.refusal("continue_session", **in_session) == "CWD_REQUIRED"
    assert await bridge.refusal("handoff", to_agent="claude", **in_session) == "CWD_REQUIRED"

    assert (await finish(bridge, cwd=str(root), **in_session))["status"] == "completed"
    assert (await bridge("continue_session", **in_session))["status"] == "completed"
    assert (await finish(bridge, **writing))["status"] == "completed"  # from a host that is in it

    bridge.configure({**config, "defaults": {"cwd": str(root), "sandbox": "workspace-write"}})
    assert await bridge.refusal("delegate_task", host=outsider, agent="codex", prompt="x") == "CWD_REQUIRED"


async def test_the_directory_and_the_ceiling_are_checked_again_at_launch(bridge, echo, config, root, tmp_path):
    one_at_a_time = {**config, "limits": {"maxConcurrentTurns": 1}}
    bridge.configure(one_at_a_time)
    (root / "sub").mkdir()
    await start(bridge, sandbox="workspace-write")
    await until(lambda: echo.jobs)
    await start(bridge, cwd="sub")
    await start(bridge, sandbox="workspace-write")
    (root / "sub").rmdir()
    (root / "sub").symlink_to(tmp_path)
    bridge.configure({**one_at_a_time, "policy": {"sandboxCeiling": "read-only"}})
    echo.release.set()
    await until(lambda: not bridge.local.busy)
    codes = [message.get("error", {}).get("code") for message in (await bridge("wait"))["messages"]]
    assert (codes, len(echo.jobs)) == ([None, "CWD_DENIED", "SANDBOX_AUTHORITY_DENIED"], 1)


async def test_a_change_of_sandbox_or_model_replays_instead_of_resuming(bridge, echo):
    session = (await finish(bridge, "the objective"))["session_id"]
    changes = [{}, {"sandbox": "workspace-write"}, {}, {"model": "other"}]
    results = [await bridge("continue_session", session_id=session, prompt="next", **change) for change in changes]
    assert [result["continuity"] for result in results] == ["native-resume", *["context-replay"] * 3]
    assert [job.native_id for job in echo.jobs] == [None, "native-1", None, None, None]
    handed = await bridge("handoff", session_id=session, to_agent="claude")
    assert "the objective" in handed["output"]
    assert (await bridge("continue_session", session_id=session, prompt="next"))["agent"] == "claude"
    assert "native-1" not in json.dumps(await bridge("get_session", session_id=session))


async def test_a_native_id_is_stored_at_once_and_a_waiting_turn_resumes(bridge, echo):
    session = (await start(bridge))["session_id"]

    async def native_id():
        return (await bridge.local.turns.store.turn(session, 0)).native_id

    assert await until(native_id) == "native-1"
    echo.release.set()
    assert (await finish(bridge, "ask", session_id=session))["status"] == "waiting"
    assert (await finish(bridge, "answer", session_id=session))["output"] == "answer"


async def test_every_reply_fits_and_pages_join(bridge):
    text = '\x01"🎉' * 30_000
    result = await finish(bridge, text)
    session = result["session_id"]
    for _ in range(2):
        await finish(bridge, text, session_id=session)
    rest = await bridge("get_turn_output", session_id=session, turn=0, offset=result["next_offset"], max_chars=100_000)
    assert text.startswith(result["output"] + rest["text"])
    assert await bridge.whole(result) == text
    pages = [await bridge("get_session", session_id=session, max_chars_per_turn=100_000, from_turn=n) for n in range(3)]
    assert [page["next_turn"] for page in pages] == [1, 2, None]
    assert max(map(json_bytes, [result, rest, *pages])) < 40_000


async def test_sessions_are_listed_newest_first(bridge):
    for prompt in ("\n one\nmore", "two", "three"):
        await finish(bridge, prompt)
    first = await bridge("list_sessions", limit=2)
    last = await bridge("list_sessions", offset=first["next_offset"])
    assert [session["title"] for session in first["sessions"] + last["sessions"]] == ["three", "two", "one"]
    assert last["next_offset"] is None


async def test_an_owned_session_is_closed_to_hosts_and_its_owner_hears_of_a_restart(config, echo, root, tmp_path):
    (tmp_path / "worktree").mkdir()
    asked = {"project": main_id(root), "agent": "codex", "cwd": tmp_path / "worktree", "owner": "child"}
    bridge, heard = Bridge(config, {"codex": echo}), []

    async def listen(turn):
        heard.append((turn.key, turn.status))

    bridge.local.turns.listeners.append(listen)
    async with bridge.service.running():
        sessions = bridge.local.turns
        turn = await sessions.ended(await sessions.start(TurnRequest(prompt="hi", key="a", **asked)))
        await sessions.start(TurnRequest(prompt="hold", key="b", session_id=turn.session_id, **asked))
        with pytest.raises(EvexError, match="SANDBOX_AUTHORITY_DENIED"):
            await sessions.start(TurnRequest(prompt="hi", sandbox="full-access", **asked))
        assert await bridge.refusal("continue_session", session_id=turn.session_id, prompt="x") == "SESSION_OWNED"
        assert await bridge.refusal("cancel_turn", session_id=turn.session_id) == "SESSION_OWNED"
        news = await bridge("wait")
        assert (news["messages"], news["pending"]) == ([], [])
    assert heard == [("a", "completed"), ("b", "interrupted")]
    async with running(config) as bridge:
        store = bridge.local.turns.store
        assert (await store.turn_by_key("child", "b")).status == "interrupted"
        assert [turn.key for turn in await store.turns_of_owner("child")] == ["a", "b"]


async def test_a_full_disk_delays_a_result_and_does_not_lose_it(bridge, echo, monkeypatch, caplog):
    monkeypatch.setattr(runner, "_STORE_RETRY_SEC", 0.02)
    result = await start(bridge, "x" * 200_000 + "hold")
    await until(lambda: echo.jobs)
    await bridge.local.database.read(lambda db: db.execute("PRAGMA max_page_count = 1").fetchall())
    echo.release.set()
    await until(lambda: "cannot store a turn" in caplog.text)
    assert await bridge.refusal("delegate_task", agent="codex", prompt="y" * 200_000) == "STORAGE_FAILED"
    await bridge.local.database.read(lambda db: db.execute("PRAGMA max_page_count = 1000000").fetchall())
    [message] = (await bridge("wait"))["messages"]
    assert (message["status"], len(await bridge.whole(result))) == ("completed", 200_004)


async def test_a_project_is_its_repository(bridge, root, tmp_path):
    for folder in (root / "repo/.git", root / "repo/src", root / "plain", tmp_path / ".git"):
        folder.mkdir(parents=True)
    assert project_of(bridge.settings, root / "repo/src") == main_id(root / "repo")
    assert project_of(bridge.settings, root / "plain") == main_id(root / "plain")


async def test_toolsets_choose_the_tools_and_they_are_small(bridge, config):
    bridge.configure({**config, "toolsets": ["delegation"]})
    tools = bridge.table.visible_to(bridge.host)
    assert json_bytes([[tool.name, tool.description, bridge.table.schema_of(tool)] for tool in tools]) < 5500
    bridge.configure({**config, "toolsets": ["missions"]})
    assert {tool.name for tool in bridge.table.visible_to(bridge.host)} == {"wait", *MAIN_ACTIONS}
    assert await bridge.refusal("list_sessions") == "TOOL_NOT_ALLOWED"
