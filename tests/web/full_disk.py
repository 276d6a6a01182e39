"""A real disk that fills up. test_full_disk.py runs these in a mount namespace, where they can make one."""

import sqlite3
import subprocess
from contextlib import closing, contextmanager, suppress
from uuid import uuid4

import psutil
import pytest

from evex import main_capability_token
from tests.rigs import until
from tests.rigs.gateway import HOST_TOKEN, SECRET, Refused, call_tool
from tests.rigs.local import Echo, running
from tests.rigs.repos import git, make_mirror

pytestmark = pytest.mark.anyio


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", folder], check=True)
    yield folder
    held = [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]
    subprocess.run(["umount", "--lazy", folder], check=True)
    assert held == []


@contextmanager
def full(disk):
    with suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    yield
    (disk / "filler").unlink()


async def test_under_the_workspace(serve, provider, disk):
    sample, main = make_mirror(disk), main_capability_token(SECRET, main_id := str(uuid4()))

    async def create(key):
        mission = {"immediate_task": "Do", "checkout": sample.checkout(f"work/{key}"), "allowed_mutations": ["edit"]}
        return await call_tool(client, main, "create_child", task_key=key, role="writer", mission=mission)

    async def report(key):
        return await call_tool(client, provider.access["first"].token, "send_to_parent", message_key=key, summary=key)

    async def unreachable(*arguments, **options):
        raise ConnectionError

    async with serve(EVEX_WORKSPACE__ROOT=disk) as client:
        work = disk / (await create("first"))["checkout_path"] / "work.txt"
        work.write_text("work")
        provider.deliver = unreachable
        assert (await report("accepted"))["status"] == "queued"
        with full(disk):
            for refused in (
                create("second"),
                report("refused"),
                call_tool(client, main, "resume_mission", task_key="first", message_key="1", context={}),
            ):
                with pytest.raises(Refused, match="No space left"):
                    await refused
            host = {"Authorization": f"Bearer {HOST_TOKEN}"}
            issued = await client.post("/capabilities", json={"main_id": main_id}, headers=host)
            assert (issued.status_code, issued.json()["error"]["code"]) == (503, "STORAGE_FAILED")
        del provider.deliver
        await report("refused")
        assert (await create("second"))["created"]
        await until(lambda: len(provider.held.get(main_id, ())) == 2)
    assert [message.message_key for message in provider.held[main_id]] == ["accepted", "refused"]
    assert git(work.parent, "show", "HEAD:work.txt") == "work"
    git(work.parent, "fsck", "--strict")
    assert list(disk.glob("control/**/.*")) == []


async def test_a_child_that_has_filled_the_disk_is_canceled_and_its_main_revoked(serve, provider, disk):
    sample, main = make_mirror(disk), main_capability_token(SECRET, main_id := str(uuid4()))
    mission = {"immediate_task": "Do", "checkout": sample.checkout("work"), "allowed_mutations": ["edit"]}
    async with serve(EVEX_WORKSPACE__ROOT=disk) as client:
        created = await call_tool(client, main, "create_child", task_key="job", role="writer", mission=mission)
        (disk / created["checkout_path"] / "work.txt").write_text("work")
        with full(disk):
            assert (await call_tool(client, main, "cancel_mission", task_key="job"))["status"] == "canceled"
            assert provider.held[created["child_id"]][-1].kind == "CANCEL_MISSION"
            revoked = await client.delete(f"/capabilities/{main_id}", headers={"Authorization": f"Bearer {HOST_TOKEN}"})
            assert revoked.status_code == 204
            with pytest.raises(Refused, match="CAPABILITY_REVOKED"):
                await call_tool(client, main, "list_children")
    assert (disk / created["checkout_path"] / "work.txt").read_text() == "work"


async def test_under_the_state_folder(disk, tmp_path, caplog):
    (tmp_path / "root").mkdir()
    config, echo = {"allowedRoots": [str(tmp_path / "root")], "stateDir": str(disk / "state")}, Echo()
    prompt = "x" * 20_000 + "hold"
    async with running(config, {"codex": echo}) as bridge:
        turn = await bridge("delegate_task", agent="codex", prompt=prompt, wait_sec=0)

        async def start_is_stored():
            return (await bridge.local.sessions.store.turn(turn["session_id"], 0)).native_id

        await until(start_is_stored)
        with full(disk):
            assert await bridge.refusal("delegate_task", agent="codex", prompt=prompt) == "STORAGE_FAILED"
            echo.release.set()
            await until(lambda: caplog.records)
            assert len((await bridge("list_sessions"))["sessions"]) == 1
        [message] = (await bridge("wait", wait_sec=45))["messages"]
        assert (message["status"], await bridge.whole(turn)) == ("completed", prompt)
    with closing(sqlite3.connect(disk / "state/evex.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
