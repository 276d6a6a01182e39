"""`doctor` and `setup` try the real CLIs' sandboxes, on machines that differ."""

import json
import re
import subprocess

import pytest

from evex.agents.registry import Agents
from evex.agents.verdicts import read_verdict
from evex.cli.doctor.trials import run_trial
from evex.demo.script import reply, script
from evex.settings import Settings
from tests.rigs import BIN, PROJECT
from tests.rigs.clis import AGENTS, CLI_BIN
from tests.rigs.indexes import Server
from tests.rigs.repos import write

pytestmark = pytest.mark.real

LEVELS = ("read-only", "workspace-write", "full-access")
BWRAP = "bwrap"


def sandboxes(bridge, *inside):
    done = subprocess.run([*inside, BIN / "evex", "doctor", "--json"], env=bridge.env, capture_output=True, text=True)
    found = [each for each in json.loads(done.stdout)["findings"] if each["check"].startswith("sandbox")]
    return "\n".join(f"{each['check']}: {each['status']}: {each['detail']}" for each in found)


def only(bridge, clis, agent, **changes):
    bridge.configure(agents={name: {"enabled": False} for name in AGENTS} | {agent: clis.agents[agent] | changes})


@pytest.mark.anyio
async def test_the_table_in_the_manual_is_what_a_model_could_do(clis, tmp_path):
    settings = Settings.model_validate(clis.config(tmp_path))
    columns = {}
    for agent in AGENTS:
        cli = Agents(lambda: settings).get(agent)
        for level in LEVELS:
            as_a_user = ["unshare", "--map-user=1000", "--map-group=1000"] if level == "full-access" else []
            outcome = await run_trial(cli, cli.program({}), level, as_a_user)
            assert not outcome.error, outcome
            columns[agent, level] = outcome.could
    rows = [
        [
            what[0].upper() + what[1:],
            *(" / ".join("yes" if columns[a, level][what] else "no" for level in LEVELS) for a in AGENTS),
        ]
        for what in columns["codex", "read-only"]
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    assert f"|---|---|---|---|\n{table}\n" in (PROJECT / "docs/security.md").read_text(), (
        f"The table should be:\n{table}"
    )


def test_setup_proves_each_agent_without_the_users_provider_or_login(bridge, clis):
    with Server() as provider:
        write(bridge.home, {".claude/settings.json": json.dumps({"env": {"ANTHROPIC_BASE_URL": provider.url}})})
        bridge.configure(agents={"codex": {"provider": {"baseUrl": provider.url}}})
        done = bridge.run("setup", "--enable", "gemini", "--apply", HTTPS_PROXY=provider.url)

    assert re.findall(r"ok +sandbox (\w+) +Tried and sound: read-only, workspace-write\n", done.stdout) == list(AGENTS)
    assert (provider.paths, clis.model.requests) == ([], [])


@pytest.mark.parametrize(("agent", "complaint"), [("codex", "unexpected argument"), ("claude", "unknown option")])
def test_a_version_that_failed_is_refused_and_the_next_is_not(bridge, clis, agent, complaint):
    old = f'#!/bin/sh\n[ "$1" = --version ] && echo 0.1 && exit\necho "error: {complaint} --x" >&2; exit 2\n'
    write(bridge.home, {"bin/cli": old})
    (program := bridge.home / "bin/cli").chmod(0o755)
    only(bridge, clis, agent, bin=str(program))

    assert "fault: read-only is refused" in sandboxes(bridge)
    host, ask = bridge.host().initialize(), {"agent": agent, "prompt": script(reply("hi"))}
    refusal = host.call("delegate_task", **ask)["error"]
    assert (refusal["code"], "Update it" in refusal["message"]) == ("SANDBOX_UNAVAILABLE", True)
    assert not next(each for each in host.call("list_agents")["agents"] if each["id"] == agent)["usable"]

    program.unlink()
    program.symlink_to(CLI_BIN / agent)
    assert host.call("delegate_task", **ask)["output"] == "hi"


def test_a_wrapper_that_needs_the_real_home_is_not_refused(bridge, clis):
    write(bridge.home, {"bin/cli": '#!/bin/sh\nexec "$HOME/bin/real" "$@"\n'})
    (bridge.home / "bin/real").symlink_to(CLI_BIN / "claude")
    (program := bridge.home / "bin/cli").chmod(0o755)
    only(bridge, clis, "claude", bin=str(program))

    assert re.fullmatch(r"sandbox claude: warning: .* Set agents.claude.bin .*", sandboxes(bridge))
    assert read_verdict(bridge.state, "claude").faults == {}


@pytest.mark.parametrize("agent", ["codex", "claude"])
def test_a_machine_without_user_namespaces_fails(bridge, clis, agent):
    only(bridge, clis, agent)
    found = sandboxes(bridge, BWRAP, "--unshare-user", "--uid", "1000", "--disable-userns", "--dev-bind", "/", "/")
    assert (found.count("allow unprivileged user namespaces"), ": ok" in found) == (2, False), found


@pytest.mark.parametrize(
    ("agent", "name", "text", "expected"),
    [
        (
            "claude",
            "claude-code/managed-mcp.json",
            '{"mcpServers": {}}',
            "fault: read-only is refused. Its turn failed",
        ),
        (
            "claude",
            "claude-code/managed-settings.json",
            '{"allowManagedPermissionRulesOnly": true}',
            "fault: workspace-write",
        ),
        (
            "claude",
            "claude-code/managed-settings.json",
            '{"env": {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "ANTHROPIC_BASE_URL": "URL"}}',
            "warning: Not tried",
        ),
        ("claude", "claude-code/managed-settings.d/it.json", '{"sandbox": {"enabled": false}}', "write outside it"),
        (
            "claude",
            "claude-code/managed-settings.json",
            '{"sandbox": {"excludedCommands": ["docker *", "git push:*"]}}',
            "write outside it",
        ),
        ("codex", "codex/requirements.toml", 'allowed_sandbox_modes = ["read-only"]', "read the home folder"),
        (
            "gemini",
            "gemini-cli/policies/a.toml",
            '[[rule]]\ntoolName="x"\ndecision="deny"\npriority=1',
            "leave a git hook",
        ),
    ],
    ids=["servers", "rules", "provider", "drop-in", "exempt", "modes", "policy"],
)
def test_managed_settings_that_undo_a_sandbox_are_named(bridge, clis, tmp_path, agent, name, text, expected):
    only(bridge, clis, agent)
    with Server() as provider:
        write(tmp_path / "etc", {name: text.replace('URL"}', f'{provider.url}"}}')})
        managed = ["--overlay-src", "/etc", "--overlay-src", tmp_path / "etc", "--ro-overlay", "/etc"]
        found = sandboxes(bridge, BWRAP, "--dev-bind", "/", "/", *managed)
    assert (expected in found, f"/etc/{name}" in found, provider.paths) == (True, True, []), found
