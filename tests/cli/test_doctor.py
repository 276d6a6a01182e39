import json
import subprocess
from pathlib import Path

import pytest

from evex.cli.doctor.examine import examine
from evex.demo.openhands import free_port
from tests.rigs import BIN
from tests.rigs.manus import ManusServer

SECRET = "marker-" * 6


def statuses(findings):
    return {found["check"]: found["status"] for found in findings if found["status"] != "note"}


def test_nothing_set_up_and_a_broken_config_are_faults(bridge):
    bridge.config.write_text('{"stateDr": "/"}')
    [broken] = examine(None)
    bridge.config.unlink()
    [absent] = examine(None)
    assert broken.status == absent.status == "fault"
    assert "'stateDir'" in broken.detail
    assert "evex setup --root DIR" in absent.detail


@pytest.mark.slow
def test_a_ledger_in_doubt_is_a_fault(bridge):
    with ManusServer() as manus:
        bridge.configure(**manus.config(bridge.project, bridge.home)).host().initialize()
        assert "budget" not in statuses(map(vars, examine(None)))
        (bridge.state / "ledger.seal").write_text("damaged")
        [budget] = [found for found in examine(None) if found.check == "budget"]
    assert budget.status == "fault"
    assert "--repair-ledger" in budget.detail


@pytest.mark.real
def test_the_local_path(bridge, clis):
    agents = clis.agents | {"gemini": {"enabled": False}}
    bridge.configure(agents=agents)
    healthy = bridge.run("doctor")
    assert healthy.returncode == 0, healthy.stdout
    assert bridge.daemon() is None

    agents["claude"]["bin"] = "/nowhere/claude"
    agents["codex"]["extraEnv"] = {"TOKEN": SECRET}
    bridge.configure(agents=agents, allowedRoots=[str(bridge.home)])
    (bridge.home / ".claude.json").write_text('{"mcpServers": {"evex": {"command": "/gone/agent-bridge"}}}')
    (bridge.home / ".codex/config.toml").write_text(
        '[mcp_servers.evex]\ncommand = "sh"\nargs = ["--config", "/b.json"]'
    )
    host = bridge.host().initialize()
    done = subprocess.run([BIN / "agent-bridge", "--doctor", "--json"], env=bridge.env, capture_output=True, text=True)
    expected = {
        "agent codex": "ok",
        "agent claude": "fault",
        "root": "warning",
        "host claude": "fault",
        "host codex": "warning",
    }
    assert done.returncode == 1
    assert expected.items() <= statuses(json.loads(done.stdout)["findings"]).items()
    assert f"Process {bridge.daemon().pid}" in done.stdout

    passive, probed = host.call("get_creator_status"), host.call("diagnose_install")
    assert (passive["status"], probed["status"]) == ("needs-attention", "blocked")
    assert "/nowhere/claude" in probed["next_safe_actions"][0]
    assert SECRET not in f"{done.stdout}{passive}{probed}"


@pytest.mark.real
def test_the_openhands_path(bridge, openhands, monkeypatch):
    def check(**changes):
        with monkeypatch.context() as patch:
            for name, text in (env | changes).items():
                patch.setenv(name, text)
            return statuses(map(vars, examine(None)))

    bridge.config.unlink()
    env = {
        "OPENHANDS_URL": openhands.url,
        "OPENHANDS_API_KEY": openhands.api_key,
        "EVEX_MESSAGING_SECRET": SECRET,
        "EVEX_WORKSPACE__ROOT": str(bridge.project),
        "EVEX_SERVER__PORT": str(free_port()),
    }
    assert check()["gateway"] == "warning"
    assert list(bridge.project.iterdir()) == []
    server = bridge.start("serve", **env)
    assert any('"serving"' in line for line in server.stderr)
    assert set(check().values()) == {"ok"}
    assert check(EVEX_SERVER__URL="http://127.0.0.1:1")["gateway"] == "fault"
    assert check(OPENHANDS_API_KEY="wrong")["openhands"] == "fault"
    assert check(OPENHANDS_URL="http://127.0.0.1:1")["openhands"] == "fault"
    assert check(EVEX_OPENHANDS__AGENT_PROFILE="absent")["openhands"] == "fault"
    assert check(EVEX_MESSAGING_SECRET="short")["secret"] == "fault"

    # One path that leads to another folder in each process, as a missing mount does.
    monkeypatch.chdir(bridge.project)
    monkeypatch.setattr("evex.settings.Settings.workspace_root", Path("/proc/self/cwd"))
    assert check()["workspace"] == "fault"
