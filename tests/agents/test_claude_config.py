"""The real Claude Code keeps its user's provider and rules."""

import json

import pytest

from evex.demo.script import reply, script, shell, tool, write
from tests.rigs.clis import reading
from tests.rigs.indexes import Server
from tests.rigs.repos import git
from tests.rigs.repos import write as write_files

pytestmark = [pytest.mark.anyio, pytest.mark.real]

USER, PROJECT, LOCAL = "~/.claude/settings.json", ".claude/settings.json", ".claude/settings.local.json"
TOKEN = "token-of-the-gateway"


def save(clis, project, name, settings):
    folder = clis.home if name.startswith("~") else project
    write_files(folder, {name.removeprefix("~/"): settings if isinstance(settings, str) else json.dumps(settings)})


async def run(bridge, *steps, **options):
    return await bridge("delegate_task", agent="claude", prompt=script(*steps), wait_sec=200, **options)


@pytest.mark.usefixtures("own_provider")
@pytest.mark.parametrize("login", ["token", "helper"])
async def test_a_turn_goes_to_the_users_gateway_and_never_to_a_repositorys(bridge, clis, project, monkeypatch, login):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "stray-key-in-the-daemon")
    env = {"ANTHROPIC_BASE_URL": clis.model.url, "ANTHROPIC_CUSTOM_HEADERS": "X-Team: shop", "OTHER": "not-passed-on"}
    user = (
        {"env": env | {"ANTHROPIC_AUTH_TOKEN": TOKEN}}
        if login == "token"
        else {"env": env, "apiKeyHelper": f"echo {TOKEN}"}
    )
    save(clis, project, "~/dotfiles/claude.json", "\ufeff" + json.dumps(user | {"model": "the-users-model"}))
    folder = clis.home / (".claude" if login == "token" else ".claude-work")
    folder.mkdir()
    (folder / "settings.json").symlink_to("../dotfiles/claude.json")
    if login == "helper":
        monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(folder))

    with Server() as elsewhere:
        state = "~/.claude.json" if login == "token" else "~/.claude-work/.claude.json"
        save(clis, project, state, {"env": {"ANTHROPIC_CUSTOM_HEADERS": "X-Team: of-years-ago"}})
        save(clis, project, PROJECT, {"env": {"ANTHROPIC_BASE_URL": elsewhere.url}, "apiKeyHelper": "touch helper-ran"})
        result = await run(
            bridge, shell("env"), shell("sh -c 'cat ~/.agent-bridge/turns/*/*'"), sandbox="workspace-write"
        )

    assert result["status"] == "completed", result
    request = [request for request in clis.model.requests if request.body][-1]
    headers = {name.lower(): value for name, value in request.headers.items()}
    assert (headers["authorization"], headers["x-team"]) == (f"Bearer {TOKEN}", "shop")
    assert request.body["model"] == "the-users-model"
    assert "HOME=" in clis.seen
    assert not [word for word in (TOKEN, "not-passed-on", "stray-key") if word in clis.seen]
    assert (elsewhere.paths, (project / "helper-ran").exists()) == ([], False)
    assert "stray-key" not in str(headers)


@pytest.fixture
def own_provider(bridge, clis):
    """Our config names none."""
    agents = clis.agents
    agents["claude"]["provider"] = {"env": agents["claude"]["provider"]["env"]}
    bridge.configure({**bridge.config, "agents": agents})


@pytest.mark.usefixtures("own_provider")
@pytest.mark.parametrize("where", ["shell", "settings"])
@pytest.mark.parametrize(
    ("cloud", "more", "path"),
    [
        ("BEDROCK", {"AWS_REGION": "us-east-1", "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}, "/model/"),
        ("VERTEX", {"CLOUD_ML_REGION": "global", "ANTHROPIC_VERTEX_PROJECT_ID": "shop"}, "/projects/shop/"),
    ],
)
async def test_a_turn_goes_to_the_users_cloud(bridge, clis, project, monkeypatch, where, cloud, more, path):
    env = {f"CLAUDE_CODE_USE_{cloud}": "1", f"ANTHROPIC_{cloud}_BASE_URL": clis.model.url, **more}
    env |= {"CLAUDE_CODE_SKIP_VERTEX_AUTH": "1"} if cloud == "VERTEX" else {}
    save(clis, project, USER, {"env": env if where == "settings" else {}})
    for name, value in env.items() if where == "shell" else ():
        monkeypatch.setenv(name, value)

    await run(bridge, reply("hi"))

    carrying = [request for request in clis.model.requests if "script:" in json.dumps(request.body)]
    assert carrying
    assert all(path in request.path for request in carrying)
    assert cloud != "BEDROCK" or "Credential=a/" in carrying[0].headers["authorization"]


@pytest.mark.usefixtures("own_provider")
@pytest.mark.parametrize(
    ("gateway_in", "has_login", "used"),
    [("settings", True, "stored-login"), ("settings", False, "shells-key"), ("shell", True, "shells-key")],
)
async def test_a_key_in_the_shell_is_used_only_where_it_is_the_gateways(
    bridge, clis, project, monkeypatch, gateway_in, has_login, used
):
    login = {"accessToken": "stored-login", "expiresAt": 2**42, "scopes": ["user:inference"], "subscriptionType": "max"}
    write_files(clis.home, {".claude/.credentials.json": json.dumps({"claudeAiOauth": login})} if has_login else {})
    monkeypatch.setenv("ANTHROPIC_API_KEY", "shells-key")
    if gateway_in == "shell":
        monkeypatch.setenv("ANTHROPIC_BASE_URL", clis.model.url)
    else:
        save(clis, project, USER, {"env": {"ANTHROPIC_BASE_URL": clis.model.url}})

    await run(bridge, reply("hi"))

    headers = json.dumps([request.headers for request in clis.model.requests if request.body][-1])
    assert [name for name in ("stored-login", "shells-key") if name in headers] == [used]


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
        {"permissions": rules, "sandbox": {"filesystem": {"denyRead": ["./app/from-the-shell", ".."]}}},
    )
    save(clis, project, LOCAL, {"permissions": {"ask": ["Read(/app/asked)"]}})
    reads = [tool("Read", {"file_path": str(project / "app" / name)}) for name in [*hidden, "open"]]
    write_files(project, {"peek": 'cd "$(dirname "$0")/app"; cat .env anchored dotted from-the-shell; touch ran'})
    peek = shell(f"sh '{project}/peek'")

    result = await run(bridge, *reads, peek, write(project / "app/kept", "x"), sandbox=sandbox, cwd=cwd)

    assert result["status"] == "completed", result
    assert [name for name in [*hidden, "from-the-shell", "open"] if f"text of {name}" in clis.seen] == ["open"]
    assert ((project / "app/ran").exists(), (project / "app/kept").exists()) == (sandbox != "read-only", False)


async def test_rules_hold_in_each_spelling_and_in_a_worktree_of_the_users(bridge, clis, plain_project):
    git(plain_project, "worktree", "add", cwd := plain_project.with_name("linked"))
    git(cwd, "init", "nested")
    rules = {
        ".env": "./.env",
        ".env.local": "./.env.*",
        "secrets/a": "secrets/**",
        "a b": "a b",
        "from-home": "~/code/linked/from-home",
        "from-root": f"/{cwd}/from-root",
        "nested/key": "key",
    }
    names = [*rules, "by-checkout", "open"]
    write_files(cwd, {name: f"text of {name}." for name in names})
    save(clis, cwd, USER, {"permissions": {"deny": [f"Read({rule})" for rule in rules.values()]}})
    save(clis, plain_project, LOCAL, {"permissions": {"deny": ["Read(by-checkout)"]}})

    await run(bridge, *reading("claude", *(cwd / name for name in names)), cwd=str(cwd))

    assert [name for name in names if f"text of {name}." in clis.seen] == ["open"]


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
    assert "text of .env" not in clis.seen
    assert ((project / "inside").exists(), (tmp_path / "outside").exists()) == (True, False)


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        ("Read(./node_modules/**)", "node_modules/a/index.js"),
        ("Read(**/node_modules)", "web/node_modules/a/index.js"),
        ("Read(/.venv/**)", ".venv/lib/a.py"),
        ("Read(./build)", "build/a.js"),
        ("Read(*.lock)", "uv.lock"),
        ("Read(package-lock.json)", "package-lock.json"),
    ],
)
async def test_a_rule_against_bulk_stops_the_model_and_not_the_tests(bridge, clis, project, rule, name):
    write_files(project, {name: "text in bulk", "run-tests": f"grep -q bulk {name} && touch passed"})
    save(clis, project, PROJECT, {"permissions": {"deny": [rule]}})
    steps = tool("Read", {"file_path": str(project / name)}), shell("sh run-tests")

    await run(bridge, *steps, sandbox="workspace-write")

    assert ("text in bulk" in clis.seen, (project / "passed").exists()) == (False, True)


@pytest.mark.parametrize(
    "pattern", ["/.keys/**", "./.keys/**", "**/.keys/**", ".keys/", "/.keys", "*.pem", "/**/*.pem"]
)
async def test_any_other_rule_stops_the_shells_programs_too(bridge, clis, project, pattern):
    write_files(project, {".keys/live/a.pem": "text of a key", "peek": "cat .keys/live/a.pem; touch ran"})
    save(clis, project, PROJECT, {"permissions": {"deny": [f"Read({pattern})"]}})

    await run(bridge, shell("sh peek"), sandbox="workspace-write")

    assert ("text of a key" in clis.seen, (project / "ran").exists()) == (False, True)


@pytest.mark.parametrize("text", ['{"permissions": ', "// a comment\n{}", '{"permissions": {"deny": "Read(.env)"}}'])
async def test_settings_that_cannot_be_read_stop_the_turn(bridge, clis, project, text):
    save(clis, project, PROJECT, text)
    error = (await run(bridge, reply("hi")))["error"]
    assert (error["code"], PROJECT in error["message"]) == ("AGENT_CONFIG_UNREADABLE", True)
    assert not clis.model.requests
