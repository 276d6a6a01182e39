"""The daemon's life, with the real Codex at work in it."""

import json
import shlex
import shutil
import sys
import uuid
import venv
from contextlib import suppress

import httpx
import psutil
import pytest

from evex import main_capability_token
from evex.demo.openhands import free_port
from evex.demo.script import reply, script, shell, wait_for
from tests.rigs import BIN, PROJECT
from tests.rigs.bridge import INITIALIZE, eventually, is_gone
from tests.rigs.local import processes_in
from tests.rigs.repos import make_repository

pytestmark = pytest.mark.real

SECRET = "s" * 32


@pytest.fixture
def configure(bridge, clis):
    return lambda **more: bridge.configure(**clis.config(bridge.project, **more))


def held(gate, text="at last"):
    return {"agent": "codex", "prompt": script(wait_for(gate), reply(text))}


def running(bridge):
    with_turns = bridge.host().initialize()
    eventually(lambda: with_turns.call("get_creator_status")["sessions"]["running"])
    with_turns.leave()


@pytest.mark.parametrize(
    ("agent", "sandbox"), [("codex", "workspace-write"), ("claude", "workspace-write"), ("claude", "read-only")]
)
def test_the_next_daemon_clears_what_a_killed_one_left_in_the_project(bridge, configure, agent, sandbox):
    project = make_repository(bridge.project, {"web/.claude/settings.json": "{}"})
    (project / ".vscode").mkdir()  # the user's own, which look like placeholders
    (project / ".gitmodules").touch(0o444)
    before, host = (
        {path for path in project.rglob("*") if path.is_file() or ".git" not in path.parts},
        configure().host(),
    )
    work = script(shell("mkdir -p new/.codex; echo x > new/.codex/config.toml; sleep 600"))
    host.initialize().call("delegate_task", agent=agent, sandbox=sandbox, prompt=work, wait_sec=0)
    eventually(lambda: processes_in(project, "sleep"))
    for process in (bridge.daemon(), *processes_in(project)):
        if process.pid != host.process.pid:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert set(project.glob(".*")) > {project / ".git"}

    [message] = eventually(lambda: host.call("wait").get("messages"))

    left = {path for path in project.rglob("*") if path.is_file() or ".git" not in path.parts} - before
    assert left == ({project / "new"} if sandbox != "read-only" else set())
    assert message.get("held_back", {}).get("paths") == (["new/.codex"] if sandbox != "read-only" else None)
    assert [path for path in before if not path.exists()] == []
    assert list(bridge.state.glob("turns/*")) == []


def test_after_a_crash_the_next_call_works_and_nothing_runs_twice(bridge, configure):
    host = configure().host().initialize()
    call = host.start_call("delegate_task", **held(bridge.home / "never"))
    running(bridge)
    bridge.daemon().kill()
    assert host.result(call)["error"]["code"] == "DAEMON_LOST"
    [message] = host.call("wait")["messages"]
    assert message["status"] == "interrupted"
    assert host.call("get_creator_status")["sessions"]["turns"] == 1


def test_edits_apply_in_place_or_once_drained_and_a_broken_one_stops_no_work(bridge, configure):
    gate, port = bridge.home / "gate", free_port()
    host = configure().host().initialize()
    session = host.call("delegate_task", **held(gate), sandbox="workspace-write", wait_sec=0)["session_id"]
    running(bridge)

    bridge.config.write_text('{\n"allowedRoots": oops')
    error = host.call("delegate_task", **held(gate))["error"]
    assert error["code"] == "CONFIG_INVALID"
    assert "line 2" in error["message"]
    assert host.call("wait", wait_sec=0)["pending"] == [session]

    configure(policy={"sandboxCeiling": "read-only"}, server={"port": port})
    refused = host.call("delegate_task", **held(gate), sandbox="workspace-write")
    assert refused["error"]["code"] == "SANDBOX_AUTHORITY_DENIED"
    assert bridge.starts() == 1

    waiting = host.start_call("wait")
    gate.touch()
    [message] = host.result(waiting)["messages"]
    assert (message["status"], message["sandbox"], message["output"]) == ("completed", "workspace-write", "at last")
    eventually(lambda: bridge.starts() == 2)
    assert host.call("get_creator_status")["sessions"]["turns"] == 1
    assert httpx.get(f"http://127.0.0.1:{port}/healthz").is_success


def test_an_upgrade_takes_over_once_drained_and_older_shims_follow(bridge, configure):
    release = bridge.home / "release"
    venv.create(release, symlinks=True)
    [packages] = release.glob("lib/*/site-packages")
    shutil.copytree(PROJECT / "mcp_bridge", packages / "mcp_bridge")
    (packages / "rest.pth").write_text("\n".join(sys.path))
    python = str(release / "bin/python")

    old = configure().host().initialize()
    old.call("delegate_task", **held(bridge.home / "gate"), wait_sec=0)
    assert "delegate_task" in bridge.host(python, "-m", "mcp_bridge").initialize().tools()
    assert bridge.daemon().cmdline()[0] != python
    (bridge.home / "gate").touch()
    eventually(lambda: bridge.starts() == 2)
    assert old.call("wait")["messages"][0]["output"] == "at last"
    assert (bridge.daemon().cmdline()[0], bridge.starts()) == (python, 2)


def test_a_turn_outlives_its_host_and_keeps_the_daemon_up(bridge, configure):
    gate = bridge.home / "gate"
    host = configure(server={"idleExitSec": 0.1}).host().initialize()
    host.call("delegate_task", **held(gate), wait_sec=0)
    daemon = bridge.daemon()
    host.leave()
    gate.touch()
    eventually(lambda: is_gone(daemon))
    successor = bridge.host().initialize()
    assert [message["output"] for message in successor.call("wait")["messages"]] == ["at last"]
    successor.leave()
    assert bridge.host().initialize().call("wait")["messages"] == []


def test_a_process_that_descends_from_a_turn_is_refused(bridge, configure):
    """With full access nothing but the daemon stands in its way."""
    host = configure(policy={"sandboxCeiling": "full-access"}).host().initialize()
    request, answers = bridge.project / "request", [bridge.project / name for name in ("child", "orphan", "own")]
    request.write_text(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": INITIALIZE}) + "\n")
    shim = shlex.join([str(BIN / "agent-bridge"), "--config", str(bridge.config)])
    own = f"EVEX_STATE_DIR={bridge.project}/state {BIN}/evex serve --stdio"
    commands = (
        f"{shim} <request >child; (setsid env -i {shim} <request >orphan &); {own} <request 2>own; "
        "until test -s orphan; do sleep 0.1; done"
    )
    prompt = script(shell(commands), wait_for(answers[-1]))
    host.call("delegate_task", agent="codex", prompt=prompt, sandbox="full-access")
    assert all("DELEGATED_PROCESS" in answer.read_text() for answer in answers)


def test_a_daemon_does_not_inherit_the_capability_of_the_shim_that_starts_it(bridge):
    token = main_capability_token(SECRET, uuid.uuid4(), actions=["list_children"])
    holder = bridge.host(EVEX_CAPABILITY=token, EVEX_MESSAGING_SECRET=SECRET).initialize()
    assert holder.tools() == {"list_children"}
    assert holder.call("list_sessions")["error"]["code"] == "TOOL_NOT_ALLOWED"
    assert token not in str(bridge.daemon().environ())
    assert "delegate_task" in bridge.host().initialize().tools()


def test_with_only_openhands_the_socket_is_optional_and_serves_only_holders(bridge, openhands):
    bridge.config.unlink()
    bridge.state.rmdir()
    path = bridge.home / "mounted/evex.sock"
    env = {
        "OPENHANDS_URL": openhands.url,
        "OPENHANDS_API_KEY": openhands.api_key,
        "EVEX_MESSAGING_SECRET": SECRET,
        "EVEX_WORKSPACE__ROOT": str(bridge.project),
        "EVEX_SERVER__PORT": "0",
    }
    replicas = [bridge.start("serve", **env), bridge.start("serve", **env, EVEX_SERVER__SOCKET=str(path))]
    for replica in replicas:
        assert any('"serving"' in line for line in replica.stderr)
    assert not bridge.state.exists()

    def connect(**more):
        return bridge.host(EVEX_SERVER__SOCKET=str(path), **more)

    holder = connect(EVEX_CAPABILITY=main_capability_token(SECRET, uuid.uuid4())).initialize()
    assert holder.tools() == {"create_child", "cancel_mission", "resume_mission", "list_children"}
    for host, code in [
        (connect(), "NOT_CONFIGURED"),
        (connect(EVEX_ALLOWED_ROOTS='["/"]'), "CAPABILITY_REQUIRED"),
        (connect(EVEX_CAPABILITY=main_capability_token("x" * 32, uuid.uuid4())), "CAPABILITY_INVALID"),
    ]:
        assert host.fault()["code"] == code
    for replica in replicas:
        replica.terminate()
        assert replica.wait(60) == 0
    assert holder.call("list_children")["error"]["code"] == "DAEMON_NOT_RUNNING"


def test_sigterm_lets_a_call_finish_and_exits_0(bridge, configure):
    gate = bridge.home / "gate"
    server = configure(server={"port": 0}).start("serve")
    eventually((bridge.state / "bridge.sock").exists)
    host = bridge.host().initialize()
    call = host.start_call("delegate_task", **held(gate))
    running(bridge)
    server.terminate()
    eventually(lambda: not (bridge.state / "bridge.sock").exists())
    gate.touch()
    assert host.result(call)["output"] == "at last"
    assert server.wait(60) == 0


def test_stdio_needs_no_socket(bridge, configure):
    host = configure().host(sys.executable, "-m", "evex", "serve", "--stdio").initialize()
    assert host.call("delegate_task", agent="codex", prompt=script(reply("héllo")))["output"] == "héllo"
    assert host.notifications[0]["method"] == "notifications/progress"
    assert not (bridge.state / "bridge.sock").exists()
    assert bridge.host().fault()["code"] == "ALREADY_RUNNING"
    assert host.leave()[0] == 0
