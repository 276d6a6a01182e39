"""Real hosts, registered by `evex setup`, delegate through the shim to real agents. Only the model is scripted."""

import json
import subprocess

import pytest

from evex.demo.script import mcp, reply, script
from tests.rigs.clis import CLI_BIN

pytestmark = pytest.mark.real


@pytest.fixture
def registered(bridge, clis):
    """Setup finds the programs itself. The config that it starts from only points them at the model."""
    agents = {
        name: {key: agent[key] for key in agent.keys() - {"bin", "enabled"}} for name, agent in clis.agents.items()
    }
    bridge.config.write_text(json.dumps({"agents": agents}))
    done = bridge.run("setup", "--root", bridge.project, "--enable", "gemini", "--apply")
    assert done.returncode == 0, done.stderr
    return bridge


def ask(bridge, clis, argv, *steps):
    done = subprocess.run(
        [CLI_BIN / argv[0], *argv[1:]],
        input=script(*steps),
        env=clis.env | {"GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_CLI_NO_RELAUNCH": "true"},
        cwd=bridge.project,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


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
