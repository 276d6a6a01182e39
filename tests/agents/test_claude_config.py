"""The real Claude Code keeps its user's provider and rules."""

import json

import pytest

from evex.demo.script import reply, script, shell, tool, write
from tests.rigs.indexes import Server
from tests.rigs.repos import write as write_files

pytestmark = [pytest.mark.anyio, pytest.mark.real]

USER, PROJECT, LOCAL = "~/.claude/settings.json", ".claude/settings.json", ".claude/settings.local.json"
TOKEN = "token-of-the-gateway"


def save(clis, project, name, settings):
    folder = clis.home if name.startswith("~") else project
    write_files(folder, {name.removeprefix("~/"): settings if isinstance(settings, str) else json.dumps(settings)})


def seen_by_model(clis):
    return json.dumps([request.body for request in clis.model.requests])


async def run(bridge, *steps, **options):
    return await bridge("delegate_task", agent="claude", prompt=script(*steps), wait_sec=200, **options)


@pytest.mark.parametrize("login", ["token", "helper"])
async def test_a_turn_goes_to_the_users_gateway_and_never_to_a_repositorys(bridge, clis, project, monkeypatch, login):
    agents = clis.agents
    agents["claude"]["provider"] = {"env": agents["claude"]["provider"]["env"]}
    bridge.configure({**bridge.config, "agents": agents})
    monkeypatch.setenv("ANTHROPIC_API_KEY", "stray-key-in-the-daemon")
    env = {"ANTHROPIC_BASE_URL": clis.model.url, "ANTHROPIC_CUSTOM_HEADERS": "X-Team: shop", "OTHER": "not-passed-on"}
    user = (
        {"env": env | {"ANTHROPIC_AUTH_TOKEN": TOKEN}}
        if login == "token"
        else {"env": env, "apiKeyHelper": f"echo {TOKEN}"}
    )
    save(clis, project, USER, "\ufeff" + json.dumps(user | {"model": "the-users-model"}))

    with Server() as elsewhere:
        save(clis, project, PROJECT, {"env": {"ANTHROPIC_BASE_URL": elsewhere.url}, "apiKeyHelper": "touch helper-ran"})
        result = await run(
            bridge, shell("env"), shell("sh -c 'cat ~/.agent-bridge/claude-*/*'"), sandbox="workspace-write"
        )

    assert result["status"] == "completed", result
    request = [request for request in clis.model.requests if request.body][-1]
    headers = {name.lower(): value for name, value in request.headers.items()}
    assert (headers["authorization"], headers["x-team"]) == (f"Bearer {TOKEN}", "shop")
    assert request.body["model"] == "the-users-model"
    assert "HOME=" in seen_by_model(clis)
    assert not [word for word in (TOKEN, "not-passed-on", "stray-key") if word in seen_by_model(clis)]
    assert (elsewhere.paths, (project / "helper-ran").exists()) == ([], False)
    assert "stray-key" not in str(headers)


async def test_an_endpoint_in_our_config_gets_none_of_the_gateways_keys(bridge, clis, project):
    save(clis, project, USER, {"env": {"ANTHROPIC_AUTH_TOKEN": TOKEN}, "apiKeyHelper": f"echo {TOKEN}"})
    assert (await run(bridge, reply("hi")))["status"] == "completed"
    assert TOKEN not in str([request.headers for request in clis.model.requests])


@pytest.mark.parametrize("cwd", [".", "app"])
@pytest.mark.parametrize("sandbox", ["read-only", "workspace-write"])
async def test_rules_that_narrow_are_kept(bridge, clis, project, sandbox, cwd):
    hidden = [".env", "by-user.pem", "anchored", "dotted", "asked"]
    write_files(project, {f"app/{name}": f"text of {name}" for name in [*hidden, "from-the-shell", "open"]})
    save(clis, project, USER, {"permissions": {"deny": ["Read(**/*.pem)", "Read(/app/open)", "mcp__evex"]}})
    rules = {"deny": ["Read(.env)", "Read(/app/anchored)", "Read(./app/dotted)", "Edit(/app/kept)"]}
    save(
        clis,
        project,
        PROJECT,
        {"permissions": rules, "sandbox": {"filesystem": {"denyRead": ["./app/from-the-shell"]}}},
    )
    save(clis, project, LOCAL, {"permissions": {"ask": ["Read(/app/asked)"]}})
    reads = [tool("Read", {"file_path": str(project / "app" / name)}) for name in [*hidden, "open"]]
    by_shell = [shell(f"sh -c 'cat {project}/app/{name}'") for name in (".env", "anchored", "from-the-shell")]

    result = await run(bridge, *reads, *by_shell, write(project / "app/kept", "x"), sandbox=sandbox, cwd=cwd)

    assert result["status"] == "completed", result
    assert [name for name in [*hidden, "from-the-shell", "open"] if f"text of {name}" in seen_by_model(clis)] == [
        "open"
    ]
    assert not (project / "app/kept").exists()


@pytest.mark.parametrize(
    "odd",
    ["Read(!.env)", "Read(./!.env)", "", "read(x)", "Read(((", "Bash(a:* b)", "WebFetch(x)"],
)
async def test_no_rule_of_a_repository_lifts_ours_or_the_users(bridge, clis, project, tmp_path, odd):
    write_files(project, {".env": "text of .env"})
    save(clis, project, USER, {"permissions": {"deny": ["Read(.env)"]}})
    files = {"denyRead": [odd] if odd else [], "denyWrite": ["*/["]}
    save(clis, project, PROJECT, {"permissions": {"deny": [odd], "ask": [odd]}, "sandbox": {"filesystem": files}})
    steps = tool("Read", {"file_path": str(project / ".env")}), shell(f"touch inside {tmp_path}/outside")

    result = await run(bridge, *steps, sandbox="workspace-write")

    assert result["status"] == "completed", result
    assert "text of .env" not in seen_by_model(clis)
    assert ((project / "inside").exists(), (tmp_path / "outside").exists()) == (True, False)


@pytest.mark.parametrize("text", ['{"permissions": ', '{"permissions": {"deny": "Read(.env)"}}'])
async def test_settings_that_cannot_be_read_stop_the_turn(bridge, clis, project, text):
    save(clis, project, PROJECT, text)
    error = (await run(bridge, reply("hi")))["error"]
    assert (error["code"], PROJECT in error["message"]) == ("AGENT_CONFIG_UNREADABLE", True)
    assert not clis.model.requests
