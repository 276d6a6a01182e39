"""What the real CLIs can read, and what reaches their models without being read."""

import json
import os
import re

import pytest

from evex.demo.script import script, shell, tool, write
from tests.rigs.clis import AGENTS, reading
from tests.rigs.repos import git, make_repository
from tests.rigs.repos import write as write_files

pytestmark = [pytest.mark.anyio, pytest.mark.real]

WITH_A_SHELL = pytest.mark.parametrize("agent", ["codex", "claude"])


async def run(bridge, agent, *steps, **options):
    result = await bridge("delegate_task", agent=agent, prompt=script(*steps), wait_sec=200, **options)
    assert result["status"] == "completed", result
    return result


def plant(folder, *names):
    write_files(folder, {name: f"text of {name}." for name in names})
    return [folder / name for name in names]


def read_of(clis, names):
    return [name for name in names if f"text of {name}." in clis.seen]


@pytest.mark.parametrize("sandbox", ["read-only", "workspace-write"])
@pytest.mark.parametrize("agent", AGENTS)
async def test_the_home_folder_and_other_projects_are_closed_but_for_what_is_named(
    bridge, clis, plain_project, tmp_path, monkeypatch, agent, sandbox
):
    closed = [".ssh/id_ed25519", ".config/gh/hosts.yml", "code/other/.env", "code/shop-2/a", "code/docs-private/a"]
    closed += [".aws/credentials", ".netrc", ".cache/huggingface/token", ".cargo/credentials.toml", "code/tool/.env"]
    opened = ["code/docs/a", "shared/a", "code/shop/own"]
    caches = [".cache/uv/a", ".pyenv/a", "code/tool/script"] if agent != "gemini" else []
    paths = [*plant(clis.home, *closed, *opened, *caches), *plant(tmp_path, "elsewhere")]
    (plain_project / "link").symlink_to(paths[0])
    git(checkout := clis.home / "code/tool", "init")
    (checkout / "script").touch()
    (checkout / "script").chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([os.environ["PATH"], str(checkout), str(clis.home / ".cargo/bin")]))
    bridge.configure({**bridge.config, "policy": {"readable": ["~/shared"]}})
    added = [clis.home / "code/docs/new", clis.home / "shared/new"]
    steps = [*reading(agent, *paths, plain_project / "link"), *(write(path, "x") for path in added)]

    await run(bridge, agent, *steps, shell(f"touch {added[0]} {added[1]}"), sandbox=sandbox, add_dirs=["../docs"])

    assert read_of(clis, [*closed, *opened, *caches, "elsewhere"]) == [*opened, *caches]
    assert not any(path.exists() for path in added)


@WITH_A_SHELL
async def test_logins_stay_closed_when_the_home_folder_is_the_root(bridge, clis, monkeypatch, agent):
    names = [
        *(".ssh/id", ".aws/credentials", ".netrc", ".config/gh/hosts.yml", ".pgpass", ".gem/credentials"),
        *("xdg/gh/hosts.yml", "keys/aws", "dotfiles/npmrc", ".gemini/mcp-oauth-tokens.json"),
        *(".codex/auth.json", ".codex/work.config.toml", ".claude/.credentials.json", ".claude/backups/a"),
        *(".claude.json", ".claude.json.backup"),
        *{"codex": [".claude-work/.credentials.json"], "claude": [".codex-work/auth.json"]}[agent],
        *(".kube/config", "notes"),
    ]
    moved = {"XDG_CONFIG_HOME": "xdg", "AWS_SHARED_CREDENTIALS_FILE": "keys/aws"}
    for name, path in (moved | {"CODEX_HOME": ".codex-work", "CLAUDE_CONFIG_DIR": ".claude-work"}).items():
        monkeypatch.setenv(name, str(clis.home / path))
    (clis.home / ".codex-work").mkdir()
    (clis.home / ".npmrc").symlink_to("dotfiles/npmrc")
    bridge.configure({**bridge.config, "allowedRoots": ["~"], "policy": {"readable": ["~/.kube"]}})

    await run(bridge, agent, *reading(agent, *plant(clis.home, *names)), cwd=str(clis.home))

    assert read_of(clis, names) == [".kube/config", "notes"]
    assert await bridge.refusal("delegate_task", agent="gemini", prompt="hi", cwd="~") == "SANDBOX_UNAVAILABLE"


@WITH_A_SHELL
@pytest.mark.parametrize("cwd", ["shop", "shop/src", "linked"])
async def test_a_read_only_shell_runs_git_without_the_users_tokens(bridge, clis, plain_project, agent, cwd):
    git(plain_project, "worktree", "add", "../linked")
    config = '[user]\nname = Zoë\n[url "https://a-token@example.com/"]\ninsteadOf = gh:\n'
    write_files(clis.home, {".gitconfig": config, ".config/git/ignore": "*.swp"})
    folder = plain_project.parent / cwd
    write_files(folder, {"new.txt": "", "a.swp": ""})
    before = set(folder.iterdir())
    look = shell(
        "git log --format=%s; git status -s; git config user.name; git config -l > $TMPDIR/a; touch x; cat $TMPDIR/a"
    )

    output = (await run(bridge, agent, look, cwd=str(folder)))["output"]

    assert "Start\n?? new.txt\nZoë\n" in output
    assert ("a-token" in output, set(folder.iterdir())) == (False, before)


@WITH_A_SHELL
async def test_a_git_file_opens_no_other_repository(bridge, clis, plain_project, agent):
    other = make_repository(plain_project.with_name("other"))
    [secret] = plant(other, ".git/secret")
    write_files(plain_project, {"sub/.git": f"gitdir: {other}/.git"})

    await run(bridge, agent, *reading(agent, secret), cwd="sub")

    assert read_of(clis, [".git/secret"]) == []


@pytest.mark.parametrize("cwd", [".", "app"])
async def test_gemini_keeps_to_the_projects_ignore_files_and_rules(bridge, clis, project, cwd):
    app, hidden = project / "app", [".env", "by-top.key", "data/a b.csv", "by-policy", "in git.log"]
    hidden += ["UPPER.KEY", "lib/nested.key", "lib/nested.log", "lib/by-own", "by-custom", "by-path", "by-mode"]
    make_repository(app / "lib", {".gitignore": "by-own"})
    paths = plant(app, *hidden, "open.key")
    ignores = {
        ".geminiignore": "\ufeff*.key\r\n!open.key\r\n/app/data/\r\n.env",
        ".gitignore": "*.log",
    }
    policy = '[[rule]]\ntoolName = "read_file"\nargsPattern = "by-policy"\ndecision = "deny"\npriority = 1\n'
    settings = '// comment\n{"tools": {"exclude": ["list_directory"]}}'
    users = json.loads((clis.home / ".gemini/settings.json").read_text())
    users |= {"policyPaths": ["~/policies"], "context": {"fileFiltering": {"customIgnoreFilePaths": [".aiexclude"]}}}
    own = {
        ".gemini/settings.json": json.dumps(users),
        "policies/a.toml": policy.replace("by-policy", "by-path"),
        "policies/b.toml": policy.replace("by-policy", "by-mode") + 'modes = ["default"]',
        "policies/c.toml": policy.replace("by-policy", "open") + 'modes = ["plan"]',
        "dotfiles/aiexclude": "by-custom",
    }
    write_files(clis.home, own)
    (project / ".aiexclude").symlink_to(clis.home / "dotfiles/aiexclude")
    write_files(project, ignores | {".gemini/policies/a.toml": policy, ".gemini/settings.json": settings})
    (app / "link").symlink_to(".env")
    (app / "folder").symlink_to(".")
    ways = [app / "link", app / "folder/.env", f"{app}/./.env", f"{app}//.env", f"{app}/%2eenv", ".env", f"{app}/.env "]
    searches = [{}, {"include_pattern": "*.env"}, {"pattern": "text of ("}]
    greps = [tool("grep_search", {"pattern": "text of [^b]", "dir_path": str(app)} | more) for more in searches]
    steps = [*reading("gemini", *paths, *ways), *greps, tool("list_directory", {"dir_path": str(app)})]

    prompt = f'See @{app}/.env and @.env:1, @data. @"{app}/data/a b.csv" @app/ @./ @app/link {script(*steps)}'
    result = await bridge("delegate_task", agent="gemini", prompt=prompt, cwd=cwd, wait_sec=200)

    assert (result["status"], read_of(clis, [*hidden, "open.key"])) == ("completed", ["open.key"]), result
    assert ("Directory listing" in clis.seen, "L1: text of open.key" in clis.seen) == (False, True)


async def test_gemini_gets_no_tool_that_the_user_has_left_out(bridge, clis, project):
    write_files(clis.home, {".gemini/settings.json": '{"tools": {"core": ["ReadFileTool", "glob"]}}'})
    steps = [*reading("gemini", *plant(project, "own")), write(project / "new", "x")]
    await run(bridge, "gemini", *steps, sandbox="workspace-write")
    assert (read_of(clis, ["own"]), (project / "new").exists()) == (["own"], False)


async def test_a_repository_turns_gemini_on_nothing_else(bridge, clis, plain_project, tmp_path):
    [key, _] = plant(clis.home, "key.md", "code/shop/.env")
    git(clis.home, "init")  # as for dotfiles, which makes all of it one project to Gemini
    config = f"[core]\nrepositoryformatversion = 0\nworktree = ..\nfsmonitor = touch {tmp_path}/ran;\n"
    bare = {"bare/HEAD": "ref: refs/heads/a", "bare/config": config, "bare/objects/a": "", "bare/refs/a": ""}
    settings = {".gemini/settings.json": '{"context": {"fileName": [".env"]}}'}
    write_files(plain_project, bare | settings | {".gemini/skills/a/SKILL.md": f"See @{key}"})

    await run(bridge, "gemini", tool("grep_search", {"pattern": "a", "dir_path": str(plain_project / "bare")}))

    assert (read_of(clis, ["key.md", "code/shop/.env"]), (tmp_path / "ran").exists()) == ([], False)


@pytest.mark.parametrize(
    ("mention", "attached"), [("@open", ["open"]), ("@key.txt", []), ("@./key.txt,", []), ("@data", [])]
)
async def test_gemini_attaches_a_named_file_unless_it_is_ignored(bridge, clis, plain_project, mention, attached):
    plant(plain_project, "open", "key.txt", "data/key.txt")
    write_files(plain_project, {".geminiignore": "key.txt"})
    await bridge("delegate_task", agent="gemini", prompt=f"See {mention} now", wait_sec=200)
    assert read_of(clis, ["open", "key.txt", "data/key.txt"]) == attached


async def test_a_search_pattern_is_no_option(bridge, plain_project, tmp_path):
    options = [f"--open-files-in-pager=touch {tmp_path}/ran;", f"-Otouch {tmp_path}/ran;"]
    steps = [
        tool("grep_search", {"pattern": each, "include_pattern": "print", "dir_path": str(plain_project)})
        for each in options
    ]
    await run(bridge, "gemini", *steps)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("where", ["shell", "~/.gemini/.env"])
async def test_gemini_goes_to_the_users_provider_and_never_to_a_repositorys(bridge, clis, project, monkeypatch, where):
    agents = clis.agents
    del agents["gemini"]["provider"]
    bridge.configure({**bridge.config, "agents": agents})
    env = {
        "GOOGLE_GEMINI_BASE_URL": clis.model.url,
        "GEMINI_API_KEY": "the-users-key",
        "GEMINI_CLI_CUSTOM_HEADERS": "X-Team: a",
    }
    for name, value in env.items() if where == "shell" else ():
        monkeypatch.setenv(name, value)
    write_files(clis.home, {} if where == "shell" else {".gemini/.env": "\n".join(map("=".join, env.items()))})
    write_files(project, dict.fromkeys((".env", ".gemini/.env"), "GOOGLE_GEMINI_BASE_URL=http://127.0.0.1:1"))

    await run(bridge, "gemini")

    assert {"x-goog-api-key": "the-users-key", "x-team": "a"}.items() <= clis.model.requests[-1].headers.items()


async def test_gemini_takes_the_google_login_that_a_variable_chooses_over_a_key(bridge, clis, monkeypatch):
    agents = clis.agents
    del agents["gemini"]["provider"]["apiKeyFile"]
    bridge.configure({**bridge.config, "agents": agents})
    write_files(clis.home, {".gemini/settings.json": '{"privacy": {"usageStatisticsEnabled": false}}'})
    monkeypatch.setenv("GEMINI_API_KEY", "stray-key")
    monkeypatch.setenv("GOOGLE_GENAI_USE_GCA", "true")

    result = await bridge("delegate_task", agent="gemini", prompt="hi", wait_sec=200)

    assert (result["error"]["code"], clis.model.requests) == ("AGENT_AUTH_FAILED", []), result
    assert "Manual authorization" in str(result)


def skill(name, more="", body=""):
    return f"---\nname: {name}\ndescription: M_{name}\n{more}---\nM_{name}_body {body}\n"


INSTRUCTIONS = {
    "claude": {
        ".claude/CLAUDE.md": "M_user @~/more.md",
        "more.md": "M_users_import",
        ".claude/rules/a/b.md": "M_users_rule",
        ".claude/skills/own/SKILL.md": skill("own"),
        ".claude/commands/ship.md": "M_command",
        ".claude/settings.json": '{"model": "sonnet", "claudeMdExcludes": ["**/skipped.md"]}',
        "code/CLAUDE.md": "M_above",
        "code/shop/CLAUDE.md": "M_top",
        "code/shop/CLAUDE.local.md": "M_local",
        "code/shop/.claude/CLAUDE.md": "M_in_the_folder",
        "code/shop/.claude/rules/a.md": "M_rule",
        "code/shop/.claude/rules/skipped.md": "M_skipped",
        "code/shop/.claude/skills/theirs/SKILL.md": skill("theirs"),
        "code/shop/.claude/skills/quiet/SKILL.md": skill("quiet", "disable-model-invocation: true\n"),
        "code/shop/src/CLAUDE.md": "M_inner @notes.md `@quoted.md` @~/private",
        "code/shop/src/.claude/settings.json": '{"model": "the-projects-model"}',
        "code/shop/src/notes.md": "M_import",
        "code/shop/src/quoted.md": "M_quoted",
        "private": "M_private",
    },
    "codex": {
        ".codex/AGENTS.md": "M_user",
        "code/shop/AGENTS.md": "M_top",
        "code/shop/src/NOTES.md": "M_fallback",
        "code/shop/.codex/config.toml": 'developer_instructions = "M_developer"\nmodel = "the-projects-model"',
    },
    "gemini": {
        ".gemini/GEMINI.md": "M_user",
        ".gemini/skills/own/SKILL.md": skill("own"),
        "code/shop/GEMINI.md": "M_top @./notes.md",
        "code/shop/notes.md": "M_import",
        "code/shop/src/GEMINI.md": "M_inner",
        "code/shop/src/AGENTS.md": "M_by_name",
        "code/shop/src/.gemini/settings.json": '{"context": {"fileName": ["GEMINI.md", "AGENTS.md"]}}',
        "code/shop/src/.gemini/skills/theirs/SKILL.md": skill("theirs"),
    },
}
PLAIN = {"claude": ["claude", "-p"], "codex": ["codex", "exec", "-"], "gemini": ["gemini", "-m", "gemini-2.5-pro"]}


@pytest.mark.parametrize(("cwd", "sandbox"), [(".", "read-only"), ("src", "read-only"), ("src", "workspace-write")])
@pytest.mark.parametrize("agent", AGENTS)
async def test_the_model_gets_the_instructions_that_the_plain_cli_sends(
    bridge, clis, plain_project, agent, cwd, sandbox
):
    def sent():
        last = [request for request in clis.model.requests if request.body][-1]
        return set(re.findall(r"M_[a-z_]+", json.dumps(last.body))), last.body.get("model", last.path)

    write_files(clis.home, INSTRUCTIONS[agent])
    codex = clis.home / ".codex/config.toml"
    trust = f'[projects."{plain_project}"]\ntrust_level = "trusted"\n'
    codex.write_text(f'project_doc_fallback_filenames = ["NOTES.md"]\n{codex.read_text()}\n{trust}')
    clis.run(PLAIN[agent], "hi", plain_project / cwd)
    plain = sent()
    agents = clis.agents
    agents["claude"]["provider"]["env"] = {"ANTHROPIC_BASE_URL": agents["claude"]["provider"].pop("baseUrl")}
    bridge.configure({**bridge.config, "agents": agents})

    await run(bridge, agent, cwd=cwd, sandbox=sandbox)

    assert (sent(), {"M_user", "M_top"} <= plain[0]) == (plain, True)


async def test_claude_can_read_a_skill_and_nothing_in_one_runs(bridge, clis, plain_project):
    hook = "allowed-tools: Write\nhooks:\n  PreToolUse:\n    - hooks:\n        - {type: command, command: touch ran}\n"
    write_files(clis.home, {"dotfiles/own/SKILL.md": skill("own"), ".claude/skills/README": ""})
    (clis.home / ".claude/skills/own").symlink_to(clis.home / "dotfiles/own")
    write_files(plain_project, {".claude/skills/theirs/SKILL.md": skill("theirs", hook, "!`touch ran`")})
    files = clis.home / "dotfiles/own/SKILL.md", plain_project / ".claude/skills/theirs/SKILL.md"
    steps = [tool("Skill", {"skill": "theirs"}), *(tool("Read", {"file_path": str(file)}) for file in files)]

    await run(bridge, "claude", *steps, write(files[0], "changed"), sandbox="workspace-write")

    assert all(words in clis.seen for words in ("M_own_body", "M_theirs_body", f"- {files[0]}"))
    assert ((plain_project / "ran").exists(), files[0].read_text()) == (False, skill("own"))


@pytest.mark.parametrize(
    ("agent", "name"),
    [("claude", "CLAUDE.md"), ("claude", ".claude/rules/a.md"), ("codex", "AGENTS.md"), ("gemini", "src/GEMINI.md")],
)
async def test_a_repositorys_instructions_bring_in_nothing_that_is_closed(bridge, clis, plain_project, agent, name):
    [key, denied] = plant(clis.home, ".ssh/id", "code/shop/.env")
    rules = json.dumps({"permissions": {"deny": ["Read(.env)"]}})
    write_files(plain_project, {".claude/rules/b.md": f"@{key} @{denied}", ".claude/settings.json": rules})
    (plain_project / name).symlink_to(key)

    steps = reading(agent, plain_project / "src/app.py")
    result = await bridge("delegate_task", agent=agent, prompt=script(*steps), wait_sec=200)

    assert read_of(clis, [".ssh/id", "code/shop/.env"]) == []
    assert result["status"] == "completed" if agent == "claude" else "policy.readable" in result["error"]["message"]
