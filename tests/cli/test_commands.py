import io
import json
import signal
import subprocess

import pytest

from evex.cli.commands.delegate import _with_stdin
from evex.cli.output import print_untrusted
from evex.demo.script import fail, reply, script, wait_for
from tests.rigs.bridge import eventually


def test_an_agents_text_cannot_drive_a_terminal():
    terminal, pipe = io.StringIO(), io.StringIO()
    terminal.isatty = lambda: True
    for stream in (terminal, pipe):
        print_untrusted("é\x1b[2J\u202e\n", stream)
    assert (terminal.getvalue(), pipe.getvalue()) == ("é\\x1b[2J\\u202e\n", "é\x1b[2J\u202e\n")


@pytest.mark.real
def test_delegate_joins_the_task_and_what_is_piped_in_however_late(bridge, clis):
    bridge.configure(**clis.config(bridge.project))
    task = f"Review this {script(reply('seen'))}"
    slow = bridge.start("delegate", "codex", task, stdin=subprocess.PIPE)
    assert "Waiting for stdin" in slow.stderr.readline()
    slow.stdin.buffer.write("- café\n".encode("latin-1"))
    assert slow.communicate("+ the diff\n")[0].strip() == "seen"
    assert json.dumps(f"{task}\n\n- caf\\xe9\n+ the diff\n") in clis.seen


def test_a_diff_that_powershell_saved_is_read(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("+ é".encode("utf-16"))))
    assert _with_stdin("Review") == "Review\n\n+ é"


@pytest.mark.real
def test_delegate_wait_cancel_and_status(bridge, clis):
    bridge.configure(**clis.config(bridge.project))
    long = bridge.run("delegate", "codex", stdin="\ufeff" + script(reply("긴 답 ", times=20_000)))
    assert (long.returncode, long.stdout.strip()) == (0, ("긴 답 " * 20_000).strip())
    assert "긴 답" in long.stderr  # as progress
    failed = bridge.run("delegate", "codex", script(fail(404)), "--json")
    assert (failed.returncode, json.loads(failed.stdout)["status"]) == (1, "failed")
    assert ("Nothing was piped in" in failed.stderr, "Nothing was piped in" in long.stderr) == (True, False)
    outside = bridge.run("delegate", "codex", "hello", "--cwd", "/")
    assert outside.returncode == 1
    assert outside.stderr.startswith("evex: ")

    interrupted = bridge.start("delegate", "codex", script(wait_for(bridge.home / "never")))
    host = bridge.host().initialize()
    assert interrupted.stderr.readline()
    interrupted.send_signal(signal.SIGINT)
    session = host.call("list_sessions")["sessions"][0]["session_id"]
    assert f"evex cancel {session}" in interrupted.communicate()[1]
    eventually(lambda: f"{session}  running" in bridge.run("status").stdout)
    assert bridge.run("wait", session, "--timeout", "0").returncode == 124
    assert "canceled" in bridge.run("cancel", session).stdout
    assert json.loads(bridge.run("status", session, "--json").stdout)["turns"][0]["status"] == "canceled"


@pytest.mark.real
def test_wait_wakes_a_host_and_takes_nothing_from_it(bridge, clis):
    bridge.configure(**clis.config(bridge.project))
    host = bridge.host().initialize()
    waiting = bridge.start("wait", "--json", PYTHONPROFILEIMPORTTIME="1")  # before there is anything to wait for
    host.call("delegate_task", agent="codex", prompt=script(reply("news")), wait_sec=0)
    output, imports = waiting.communicate(timeout=90)
    assert (waiting.returncode, json.loads(output)["messages"][0]["output"]) == (0, "news")
    assert not {"mcp", "uvicorn", "starlette"} & set(imports.split())
    assert host.call("wait")["messages"][0]["output"] == "news"
