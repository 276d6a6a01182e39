import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from evex.core.errors import EvexError
from evex.system import process, spawn, trees
from tests.rigs import until
from tests.rigs.local import processes_in

pytestmark = pytest.mark.anyio

ENV = {"PATH": os.defpath}
ESCAPE = "(setsid env -i sleep 600 &)"  # leaves its parent, group, session and environment


def run(command, **more):
    return process.run(["sh", "-c", command], env=ENV, **{"timeout_sec": 60, **more})


def stream(command, cwd, on_line, **more):
    options = {"stdin": b"", "mark": trees.new_mark(turn=True), "max_line_bytes": 2**22, **more}
    return process.stream(["sh", "-c", command], env=ENV, cwd=cwd, on_line=on_line, on_stderr=len, **options)


@pytest.mark.parametrize("platform", [sys.platform, "win32"], ids=["event loop", "threads"])
async def test_input_and_both_outputs_flow_at_once(monkeypatch, platform):
    monkeypatch.setattr(spawn, "sys", SimpleNamespace(platform=platform))
    done = await run("tee /dev/null; echo oops >&2; exit 3", stdin=b"x" * 3_000_000)
    assert (done.returncode, len(done.stdout), done.stderr, done.truncated) == (3, 3_000_000, b"oops\n", False)


async def test_programs_that_exit_without_reading_leak_no_descriptor():
    await run("true")
    before = psutil.Process().num_fds()
    results = await asyncio.gather(*(run("echo hi", stdin=b"x" * size) for size in (0, 2**20) * 15))
    assert {(done.returncode, done.stdout) for done in results} == {(0, b"hi\n")}
    await until(lambda: psutil.Process().num_fds() <= before, 5)


@pytest.mark.parametrize(("keep_end", "kept"), [(False, b"1\n2\n3\n"), (True, b"99999\n")])
async def test_output_is_bounded(keep_end, kept):
    done = await run("seq 99999", max_bytes=6, keep_end=keep_end)
    assert (done.returncode, done.stdout, done.truncated) == (0, kept, True)


async def test_a_missing_program_raises():
    with pytest.raises(FileNotFoundError):
        await process.run(["/no/such/program"], env=ENV, timeout_sec=5)


async def test_a_time_out_keeps_the_output_and_ends_the_tree(tmp_path):
    done = await run(f"echo so far; {ESCAPE}; sleep 600", cwd=tmp_path, timeout_sec=0.5)
    assert (done.timed_out, done.stdout) == (True, b"so far\n")
    assert processes_in(tmp_path) == []


async def test_a_descendant_that_holds_the_output_open_holds_up_nothing(tmp_path):
    done = await run(f"{ESCAPE}; echo bye", cwd=tmp_path)
    assert (done.returncode, done.timed_out, done.stdout) == (0, False, b"bye\n")
    assert processes_in(tmp_path) == []


async def test_cancelling_twice_still_kills_what_ignores_the_request(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "STOP_GRACE_SEC", 0.2)
    lines = []
    task = asyncio.create_task(stream(f"trap '' TERM; {ESCAPE}; echo up; sleep 600", tmp_path, lines.append))
    await until(lambda: lines)
    for _ in range(2):
        task.cancel()
        await asyncio.sleep(0.01)
    await asyncio.wait([task])
    assert task.cancelled()
    assert processes_in(tmp_path) == []


async def test_stopping_stubborn_programs_holds_up_no_other_work(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "STOP_GRACE_SEC", 30)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
    stubborn = "trap 'touch asked-$$' TERM; echo up; until test -e go; do sleep 0.1; done"
    lines = []
    tasks = [asyncio.create_task(stream(stubborn, tmp_path, lines.append)) for _ in range(8)]
    await until(lambda: len(lines) == 8)
    for task in tasks:
        task.cancel()
    try:
        await until(lambda: len(list(tmp_path.glob("asked-*"))) == 8, 10)
        await asyncio.wait_for(asyncio.to_thread(os.listdir, tmp_path), 10)
        assert not any(task.done() for task in tasks)
    finally:
        (tmp_path / "go").touch()
        await asyncio.wait(tasks)


async def test_cancelling_during_the_start_leaves_nothing(tmp_path):
    task = asyncio.create_task(run("sleep 600", cwd=tmp_path))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert processes_in(tmp_path) == []


async def test_lines_arrive_whole_and_one_too_long_stops_the_program(tmp_path):
    lines = []
    assert await stream("cat", tmp_path, lines.append, stdin=b"a\n\n" + b"b" * 3_000_000 + b"\nlast") == 0
    assert lines == [b"a", b"b" * 3_000_000, b"last"]
    with pytest.raises(EvexError, match="OUTPUT_TOO_LARGE"):
        await stream("cat /dev/zero", tmp_path, lines.append)
    assert processes_in(tmp_path) == []


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the mark is a variable, which env -i drops")
async def test_a_reparented_process_still_descends_from_its_turn(tmp_path):
    lines = []
    turn = asyncio.create_task(stream(f"{ESCAPE}; echo up; sleep 600", tmp_path, lines.append))
    await until(lambda: lines)
    started = processes_in(tmp_path)
    assert any(psutil.Process() not in each.parents() for each in started)
    assert all(trees.descends_from_turn(each.pid) for each in started)
    assert not trees.descends_from_turn(os.getpid())
    turn.cancel()
    await asyncio.wait([turn])
    assert all(trees.descends_from_turn(each.pid) for each in started)
