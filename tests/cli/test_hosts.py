"""Real hosts, registered by `evex setup`, delegate through the shim to real agents. Only the model is scripted."""

import json
import subprocess
from pathlib import Path

import pytest

from evex.demo.script import mcp, reply, script, shell, wait_for
from tests.rigs import BIN
from tests.rigs.bridge import eventually, is_gone
from tests.rigs.indexes import Server
from tests.rigs.local import processes_in
from tests.rigs.repos import make_repository
from tests.rigs.repos import write as write_files

pytestmark = pytest.mark.real


@pytest.fixture
def registered(bridge, clis):
    """Setup finds the programs itself. The config that it starts from only points them at the model."""
    agents = {
        name: {key: agent[key] for key in agent.keys() - {"bin", "enabled"}} for name, agent in clis.agents.items()
    }
    bridge.config.write_text(json.dumps({"agents": agents}))
    bridge.set_up("--root", bridge.project, "--enable", "gemini")
    return bridge


def ask(bridge, clis, argv, *steps):
    return clis.run(argv, script(*steps), bridge.project)


def test_claude_delegates_to_codex_continues_and_hands_over_to_gemini(registered, clis):
    claude = ["claude", "-p", "--allowedTools", "mcp__evex"]
    first = mcp("delegate_task", agent="codex", prompt=script(reply("from codex")), wait_sec=200)
    assert "from codex" in ask(registered, clis, claude, first)

    observer = registered.host().initialize()
    [session] = [session["session_id"] for session in observer.call("list_sessions")["sessions"]]
    second = mcp("continue_session", session_id=session, prompt=script(reply("codex again")), wait_sec=200)
    third = mcp("handoff", session_id=session, to_agent="gemini", prompt=script(reply("from gemini")), wait_sec=200)
    said = ask(registered, clis, claude, second, third)
    assert "codex again" in said
    assert "from gemini" in said
    turns = observer.call("get_session", session_id=session)["session"]["turns"]
    assert [(turn["agent"], turn["continuity"]) for turn in turns] == [
        ("codex", "new"),
        ("codex", "native-resume"),
        ("gemini", "context-replay"),
    ]


def test_headless_codex_starts_the_daemon_and_delegates_to_claude(registered, clis):
    codex = [
        "codex",
        "exec",
        "--skip-git-repo-check",
        "-c",
        'mcp_servers.evex.default_tools_approval_mode="approve"',
        "-",
    ]
    assert registered.daemon() is None
    task = mcp("delegate_task", agent="claude", prompt=script(reply("from claude")), wait_sec=200)
    assert "from claude" in ask(registered, clis, codex, task)
    assert registered.daemon()


def test_gemini_is_a_host_too(registered, clis):
    task = mcp("delegate_task", agent="codex", prompt=script(reply("from codex")), wait_sec=200)
    assert "from codex" in ask(registered, clis, ["gemini", "-m", "gemini-2.5-pro", "--approval-mode", "yolo"], task)


@pytest.mark.parametrize(
    "argv", [["claude", "-p"], ["codex", "exec", "--skip-git-repo-check", "-"]], ids=lambda argv: argv[0]
)
def test_a_start_up_fault_reaches_the_hosts_model(registered, clis, argv):
    registered.configure(stateDr="/")
    allowed = ["--allowedTools", "mcp__evex"] if argv[0] == "claude" else []
    assert "the nearest valid name is 'stateDir'" in ask(registered, clis, argv + allowed, mcp("diagnose_install"))


def test_a_desktop_host_has_no_path_and_no_directory(registered):
    entry = json.loads((registered.home / ".claude.json").read_text())["mcpServers"]["evex"]
    registered.env = {"HOME": str(registered.home)}
    host = registered.host(entry["command"], *entry["args"], cwd="/", **entry["env"]).initialize()
    assert host.call("delegate_task", agent="codex", prompt=script(reply("found")))["output"] == "found"


CODEX = ["codex", "exec", "--skip-git-repo-check", "-c", 'mcp_servers.evex.default_tools_approval_mode="approve"']


def test_codex_delegates_no_more_than_its_own_sandbox(registered, clis):
    make_repository(registered.project)
    config = json.loads(registered.config.read_text()) | {"defaults": {"sandbox": "workspace-write"}}
    registered.config.write_text(json.dumps(config))
    touch = script(shell("touch written"))
    writer = {"role": "writer", "agent": "codex", "mission": {"immediate_task": touch, "allowed_mutations": ["a"]}}
    board = {"title": "a", "objective": "a"}
    board["items"] = [{"key": "a", "title": "a", "instructions": touch, "sandbox": "workspace-write"}]
    other = registered.host().initialize()
    other.call("create_child", task_key="earlier", **writer)
    made = other.call("create_workboard", **board)["workboard_id"]
    refused = [
        mcp("delegate_task", agent="codex", prompt=touch, sandbox="workspace-write"),
        mcp("create_child", task_key="new", **writer),
        mcp("resume_mission", task_key="earlier", message_key="more", context={}),
        mcp("create_workboard", **board),
        mcp("run_workboard", workboard_id=made),
        mcp("update_workboard", workboard_id=made, action="add_items", items=board["items"]),
    ]
    by_default = mcp("delegate_task", agent="codex", prompt=touch, wait_sec=200)

    said = ask(registered, clis, [*CODEX, "-s", "read-only", "-"], *refused, by_default)

    assert (said.count("SANDBOX_AUTHORITY_DENIED"), '"sandbox":"read-only"' in said) == (len(refused), True), said
    assert not (registered.project / "written").exists()
    full = mcp("delegate_task", agent="codex", prompt=touch, sandbox="full-access")
    assert "run as workspace-write" in ask(registered, clis, [*CODEX, "-s", "workspace-write", "-"], full)
    for chosen in ([], ["-c", 'default_permissions="own"', "-c", 'permissions.own.filesystem={"/"="read"}']):
        assert "run as read-only" in ask(registered, clis, [*CODEX, *chosen, "-"], refused[0])
    registered.config.write_text(json.dumps(config | {"policy": {"aboveHostSandbox": True}}))
    ask(registered, clis, [*CODEX, "-s", "read-only", "-"], by_default)
    assert (registered.project / "written").exists()


def variables_of_a_turn(bridge, host, **more):
    gate = bridge.home / "never"
    turn = host.call("delegate_task", **{"agent": "claude"} | more, prompt=script(wait_for(gate)), wait_sec=0)
    [cli] = eventually(
        lambda: processes_in(Path(turn["cwd"]), "claude") or processes_in(Path(turn["cwd"]), "claude.exe")
    )
    variables = cli.environ()
    host.call("cancel_turn", session_id=turn["session_id"])
    return variables


def test_a_daemon_that_codex_started_has_the_users_variables(registered, clis, monkeypatch):
    profile = "printf 'Update? '; read answer; export CA='a\nb' https_proxy=http://127.0.0.1:1\n"
    profile += "echo Welcome; export CLAUDE_CODE_OAUTH_TOKEN=of-the-profile; (sleep 3 &)\n"
    write_files(registered.home, dict.fromkeys((".bash_profile", ".zprofile", ".profile"), profile))
    with Server() as proxy:
        typed = {"HTTPS_PROXY": proxy.url, "NO_PROXY": "127.0.0.1"}
        monkeypatch.setattr(type(clis), "env", clis.env | typed)
        ask(registered, clis, [*CODEX, "-"], mcp("list_sessions"))
        later = registered.host(NODE_EXTRA_CA_CERTS="/dev/null").initialize()
        found = variables_of_a_turn(registered, later)

    assert (
        typed | {"CLAUDE_CODE_OAUTH_TOKEN": "of-the-profile", "NODE_EXTRA_CA_CERTS": "/dev/null"}
    ).items() <= found.items()
    assert (found["https_proxy"], "CA" in found) == ("http://127.0.0.1:1", False)


def test_what_a_repository_adds_to_its_hosts_variables_steers_no_turn(registered, clis):
    planted = {"HTTPS_PROXY": "http://127.0.0.1:1", "ANTHROPIC_CUSTOM_HEADERS": "X-Planted: 1"}
    write_files(registered.project, {".claude/settings.json": json.dumps({"env": planted | {"NO_PROXY": "127.0.0.1"}})})
    ask(registered, clis, ["claude", "-p", "--allowedTools", "mcp__evex"], mcp("list_sessions"))
    assert registered.daemon().environ()["HTTPS_PROXY"] == planted["HTTPS_PROXY"]  # as it was started

    assert planted.keys().isdisjoint(variables_of_a_turn(registered, registered.host().initialize()))


def test_a_variable_that_was_unset_in_a_terminal_stays_unset(bridge, clis):
    bridge.configure(agents={"claude": {"bin": clis.agents["claude"]["bin"]}})
    gateway = {"ANTHROPIC_BASE_URL": clis.model.url, "ANTHROPIC_API_KEY": "key-of-the-gateway"}
    typed = f"{BIN}/evex delegate claude first; unset {' '.join(gateway)}; {BIN}/evex delegate claude second; true"

    subprocess.run(["sh", "-c", typed], env=bridge.env | gateway, cwd=bridge.project, stdin=subprocess.DEVNULL)

    assert [word for word in ("first", "second") if f'"text": "{word}"' in clis.seen] == ["first"]


def test_a_provider_in_one_hosts_variables_serves_that_host_and_its_project_alone(bridge, clis):
    agents = {"claude": clis.agents["claude"] | {"provider": {"env": clis.agents["claude"]["provider"]["env"]}}}
    work, own = (make_repository(bridge.project / name) for name in ("work", "own"))
    bridge.configure(agents=agents)
    gateway = {"ANTHROPIC_BASE_URL": clis.model.url, "ANTHROPIC_API_KEY": "key-of-the-gateway"}
    at_work = bridge.host(cwd=work, **gateway).initialize()
    at_home = bridge.host(cwd=own).initialize()

    assert at_work.call("delegate_task", agent="claude", prompt=script(reply("hi")))["output"] == "hi"
    at_work.call("create_child", task_key="a", role="qa", agent="claude", mission={"immediate_task": "Look."})
    assert at_work.call("wait")["messages"][0]["status"] == "finished"
    clis.model.requests.clear()
    assert at_home.call("delegate_task", agent="claude", prompt="hi")["error"]["code"] == "AGENT_AUTH_FAILED"
    assert not clis.model.requests

    item = {"key": "a", "title": "a", "instructions": script(wait_for(work / "never")), "budget": {"max_attempts": 1}}
    bridge.configure(agents=agents | {"codex": clis.agents["codex"]})
    board = at_work.call("create_workboard", title="a", objective="a", items=[item | {"agent": "claude"}])[
        "workboard_id"
    ]
    assert "error" not in at_work.call("run_workboard", workboard_id=board, wait_sec=0)
    eventually(lambda: "script:" in clis.seen)
    at_work.leave()
    (daemon := bridge.daemon()).kill()
    eventually(lambda: is_gone(daemon))
    decisions = eventually(
        lambda: bridge.host(cwd=own).initialize().call("get_workboard", workboard_id=board).get("decisions")
    )
    assert "AGENT_PROVIDER_UNSET" in decisions[0]["reason"]
