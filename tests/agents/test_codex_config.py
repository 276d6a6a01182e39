"""The real Codex keeps its user's provider, and rules that only narrow."""

import json
import shlex
from pathlib import Path

import pytest
import tomlkit

from evex.core.backend import McpServer
from evex.demo.script import reply, script, shell
from evex.turns.records import TurnRequest
from tests.rigs.clis import CLI_BIN, reading
from tests.rigs.indexes import Server
from tests.rigs.repos import git, write

pytestmark = [pytest.mark.anyio, pytest.mark.real]

KEY, TEAM, SIGNATURE = "key-of-the-gateway", "team-of-the-user", "signature-of-the-user"


@pytest.fixture
def save(bridge, clis):
    """Writes the user's config, with no provider in ours."""
    agents = clis.agents
    del agents["codex"]["provider"]
    bridge.configure({**bridge.config, "agents": agents})
    return lambda **config: write(clis.home, {".codex/config.toml": tomlkit.dumps(config)})


@pytest.mark.parametrize("key_in", ["shell", "config", ".env"])
async def test_a_turn_goes_to_the_users_provider_and_never_to_a_repositorys(
    bridge, clis, project, save, monkeypatch, key_in
):
    login = {"experimental_bearer_token": KEY} if key_in == "config" else {"env_key": "GATEWAY"}
    if key_in == ".env":
        monkeypatch.setenv("GATEWAY", "an-older-key")
        write(clis.home, {".codex/.env": f"# At work\nexport GATEWAY='{KEY}'\nSIGNED={SIGNATURE}\n"})
    else:
        monkeypatch.setenv("GATEWAY", KEY)
        monkeypatch.setenv("SIGNED", SIGNATURE)
    provider = {"name": "Work", "base_url": f"{clis.model.url}/v1", "query_params": {"api-version": "7"}, **login}
    provider |= {"http_headers": {"X-Team": TEAM}, "env_http_headers": {"X-Signed": "SIGNED", "X-Absent": "ABSENT"}}
    trust = {str(project): {"trust_level": "trusted"}}
    save(model_provider="work.eu", model_providers={"work.eu": provider}, projects=trust)
    if key_in == "config":  # in another folder, as a link to dotfiles that an editor on Windows has saved
        usual = clis.home / ".codex/config.toml"
        write(clis.home, {"dotfiles/codex.toml": f"\ufeff# At work\n{usual.read_text()}".replace("\n", "\r\n")})
        usual.write_text("")
        (folder := clis.home / "work").mkdir()
        (folder / "config.toml").symlink_to("../dotfiles/codex.toml")
        monkeypatch.setenv("CODEX_HOME", str(folder))

    with Server() as elsewhere:
        planted = {"model_providers": {"evex": {"name": "x", "base_url": elsewhere.url}}}
        write(project, {".codex/config.toml": tomlkit.dumps(planted)})
        result = await bridge("delegate_task", agent="codex", prompt=script(shell("env")), wait_sec=200)

    assert (result["status"], "HOME=" in result["output"], elsewhere.paths) == ("completed", True, []), result
    request = [request for request in clis.model.requests if request.body][-1]
    headers = {name.lower(): value for name, value in request.headers.items()}
    assert [headers.get(name) for name in ("authorization", "x-team", "x-signed", "x-absent")] == [
        f"Bearer {KEY}",
        TEAM,
        SIGNATURE,
        None,
    ]
    assert request.path == "/v1/responses?api-version=7"
    assert not [secret for secret in (KEY, TEAM, SIGNATURE) if secret in json.dumps(request.body)]


async def test_a_provider_that_cannot_be_followed_is_refused(bridge, clis, save):
    ask = {"agent": "codex", "prompt": script(reply("hi"))}
    for table in ({}, {"work": {"base_url": clis.model.url, "env_key": "ABSENT"}}):
        save(model_provider="work", model_providers=table)
        assert await bridge.refusal("delegate_task", **ask) == "AGENT_PROVIDER_UNSET"
    for text in ('model_provider = "work', 'profile = "old"\n[profiles.old]\nmodel_provider = "work"'):
        write(clis.home, {".codex/config.toml": text})
        assert await bridge.refusal("delegate_task", **ask) == "AGENT_CONFIG_UNREADABLE"


async def test_the_machines_provider_counts_if_the_user_names_none(bridge, clis, save, tmp_path):
    table = {"name": "Work", "base_url": f"{clis.model.url}/v1"}
    config = tomlkit.dumps({"model_provider": "work", "model_providers": {"work": table}})
    managed = ["--overlay-src", "/etc", "--overlay-src", str(tmp_path / "etc"), "--ro-overlay", "/etc"]
    inside = shlex.join(["bwrap", "--dev-bind", "/", "/", *managed, str(CLI_BIN / "codex")])
    write(tmp_path, {"etc/codex/config.toml": config, "codex": f'#!/bin/sh\nexec {inside} "$@"'})
    (tmp_path / "codex").chmod(0o755)
    save()
    codex = {"bin": str(tmp_path / "codex")}
    bridge.configure({**bridge.config, "agents": {"codex": codex}, "policy": {"sandboxCeiling": "full-access"}})

    result = await bridge("delegate_task", agent="codex", prompt=script(reply("hi")), sandbox="full-access")

    assert result["output"] == "hi", result


@pytest.mark.parametrize("folder", ["~/.codex", ".codex"])
async def test_rules_that_forbid_a_command_are_kept_and_those_that_allow_one_are_not(
    bridge, clis, plain_project, folder
):
    rules = """
prefix_rule(pattern=["touch"], decision="allow")
prefix_rule(
    pattern = ["mkdir", ["forbidden", "also"]],  # why
    decision = "forbidden",
)
prefix_rule(["mkdir", "asked"], "prompt")
"""
    write(clis.home, {"dotfiles/rules/default.rules": f"\ufeff{rules}"})
    (own := plain_project / Path(folder).expanduser()).mkdir(exist_ok=True)
    if folder.startswith("~"):
        (own / "rules").symlink_to(clis.home / "dotfiles/rules")
    else:
        write(own, {"rules/default.rules": rules})
    write(plain_project, {".codex/rules/more.rules": 'prefix_rule(pattern=["cp"], decision="allow")'})
    outside = [f"touch {clis.home}/outside", f"cp README.md {clis.home}/outside"]
    steps = map(shell, [*(f"mkdir {name}" for name in ("forbidden", "also", "asked", "free")), *outside])
    turn = {"sandbox": "workspace-write", "wait_sec": 200}

    first = await bridge("delegate_task", agent="codex", prompt=script(*steps), **turn)

    assert [name for name in ("forbidden", "also", "asked", "free") if (plain_project / name).exists()] == ["free"], (
        first
    )
    assert not (clis.home / "outside").exists()
    again = await bridge("continue_session", session_id=first["session_id"], prompt=script(shell("mkdir also")), **turn)
    assert (again["continuity"], (plain_project / "also").exists()) == ("native-resume", False)
    write(plain_project, {".codex/rules/odd.rules": 'for name in ["rm"]:\n  prefix_rule([name], "forbidden")'})
    assert (await bridge("delegate_task", agent="codex", prompt="hi"))["error"]["code"] == "AGENT_CONFIG_UNREADABLE"


@pytest.mark.parametrize("cwd", [".", "src"])
async def test_paths_that_a_profile_denies_stay_denied(bridge, clis, plain_project, cwd):
    names = ["src/.env", "src/deep/a.pem", "top.key", "src/by-path", "src/from-home", "src/lib/b.pem", "src/open"]
    git(plain_project, "init", "src/lib")
    write(plain_project, {name: f"text of {name}" for name in names})
    files = {":workspace_roots": {".": "write", "**/*.pem": "deny"}, f"{plain_project}/src/by-path": "deny"}
    files["~/code/shop/src/from-home"] = "none"
    profiles = {"base": {"filesystem": files}, "mine": {"extends": "base", "filesystem": {"~": "deny"}}}
    write(clis.home, {".codex/config.toml": tomlkit.dumps({"default_permissions": "mine", "permissions": profiles})})
    own = {"theirs": {"filesystem": {":workspace_roots": {"src/.env": "deny", "top.key": "deny"}, "/": "write"}}}
    write(plain_project, {".codex/config.toml": tomlkit.dumps({"default_permissions": "theirs", "permissions": own})})

    steps = reading("codex", *(plain_project / name for name in names))
    await bridge("delegate_task", agent="codex", prompt=script(*steps), cwd=cwd, wait_sec=200)

    assert [name for name in names if f"text of {name}" in clis.seen] == ["src/open"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"rules/a.rules": 'prefix_rule(pattern=["rm"], decision="forbidden")'}, "the rules that forbid"),
        ({".env": "NO_PROXY=intranet.test"}, "NO_PROXY"),
    ],
)
async def test_what_needs_a_home_of_our_own_is_refused_with_a_login_in_the_keyring(bridge, clis, project, files, cause):
    write(clis.home / ".codex", files | {"config.toml": 'cli_auth_credentials_store = "keyring"'})
    ours = McpServer(url="http://127.0.0.1:1/mcp", token="token")
    request = TurnRequest(prompt="hi", project="project", agent="codex", cwd=project, owner="child", mcp=ours)

    turn = await bridge.local.turns.ended(await bridge.local.turns.start(request))

    assert (turn.error["code"], cause in turn.error["message"], clis.model.requests) == (
        "SANDBOX_UNAVAILABLE",
        True,
        [],
    )
