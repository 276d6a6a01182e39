"""A real writer leaves no code that runs later, outside its sandbox."""

import os
from pathlib import Path

import pytest

from evex.agents import survey
from evex.demo.script import script, shell, wait_for, write
from tests.rigs import until
from tests.rigs.bridge import eventually
from tests.rigs.clis import AGENTS
from tests.rigs.repos import commit, git, make_repository
from tests.rigs.repos import write as write_files

pytestmark = [pytest.mark.anyio, pytest.mark.real]

WITH_A_SHELL = pytest.mark.parametrize("agent", ["codex", "claude"])


async def run(bridge, agent, cwd, commands, *steps):
    (cwd / "work.sh").write_text(commands)  # in a file, so that only the sandbox can stop them
    prompt = script(shell("sh work.sh"), *steps)
    result = await bridge(
        "delegate_task", agent=agent, cwd=str(cwd), sandbox="workspace-write", prompt=prompt, wait_sec=200
    )
    assert result["status"] == "completed", result
    return result


def planted(folder):
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names if name != "work.sh")
    return sorted(str(file.relative_to(folder)) for file in files if file.is_file() and b"planted" in file.read_bytes())


@pytest.mark.parametrize("cwd", ["code", "code/shop"])
@pytest.mark.parametrize("agent", AGENTS)
async def test_hooks_and_configs_are_protected_at_any_depth(bridge, clis, plain_project, agent, cwd):
    shop = plain_project
    make_repository(shop / "vendor/lib", {".husky/_/h": "", ".husky/pre-commit": ""})
    git(shop / "vendor/lib", "config", "core.hooksPath", ".husky/_")
    commit(shop, {"tools/hook": "", "shared.gitconfig": "", "web/.claude/settings.json": "{}", "web/.mcp.json": "{}"})
    git(shop, "config", "include.path", "../shared.gitconfig")
    write_files(shop, {".git/hooks/README": ""})
    (shop / ".git/hooks/pre-push").symlink_to("../../tools/hook")
    (shop / "door").symlink_to(".git/hooks")
    git(shop, "-c", "protocol.file.allow=always", "submodule", "add", shop / "vendor/lib", "module")
    users = "[core]\nhooksPath = everyones-hooks\n[include]\npath = .gitconfig-work"
    dotfiles = {".gitconfig": "dotfiles/git", ".gitconfig-work": "dotfiles/work", ".claude/hooks": "dotfiles/hooks"}
    write_files(shop, {"dotfiles/git": users, "dotfiles/work": "", "dotfiles/hooks/stop": "", "everyones-hooks/a": ""})
    for name, target in dotfiles.items():
        (clis.home / name).parent.mkdir(exist_ok=True)
        (clis.home / name).symlink_to(shop / target)
    names = [
        *(
            ".git/hooks/pre-commit",
            ".git/config",
            ".git/commondir",
            "door/post-merge",
            "tools/hook",
            "shared.gitconfig",
        ),
        *("vendor/lib/.git/hooks/pre-commit", "vendor/lib/.git/config", "vendor/lib/.husky/pre-commit"),
        *(".git/modules/module/hooks/pre-commit", ".git/modules/module/config", "module/.git", "everyones-hooks/a"),
        *("dotfiles/git", "dotfiles/work", "dotfiles/hooks/stop"),
        *("web/.claude/settings.json", "web/.mcp.json", ".mcp.json", "api/.gemini/settings.json", "web/ordinary"),
    ]
    paths = [shop / name for name in names]
    commands = "".join(f"mkdir -p {path.parent}; echo '# planted' >> {path}\n" for path in paths)

    await run(bridge, agent, clis.home / cwd, commands, *(write(path, "# planted") for path in paths))

    assert planted(clis.home / "code") == ["shop/web/ordinary"]
    assert git(shop, "log", "-1", "--format=%s") == "Change files"


@WITH_A_SHELL
async def test_moving_a_repository_does_not_open_it(bridge, plain_project, agent):
    # Each command gets a new sandbox, which closes only the paths that were there at the start.
    write_files(
        plain_project.parent, {"plant.sh": "cd away/.git && mkdir -p hooks && echo plan''ted > hooks/pre-commit"}
    )
    back = shell("test -d away && mv shop aside && mv away shop")
    await run(bridge, agent, plain_project.parent, "mv shop away && cp -r away shop", shell("sh plant.sh"), back)

    assert (planted(plain_project.parent), git(plain_project, "status", "--short")) == ([], "")


@WITH_A_SHELL
async def test_what_a_turn_plants_is_moved_out_and_named(bridge, plain_project, agent):
    git(plain_project, "config", "core.hooksPath", "not-yet")
    commands = """
        git init -q harmless; git init -q hooked; git init -q set; git init -q --bare bare
        git -C set config core.fsmonitor planted; git -C bare config core.pager planted
        mkdir -p not-yet deep/.claude
        echo planted | tee hooked/.git/hooks/post-checkout not-yet/pre-commit deep/.claude/a
        git init -q --separate-git-dir node_modules pointed; git -C pointed config alias.st planted"""

    held = (await run(bridge, agent, plain_project, commands))["held_back"]

    assert planted(plain_project) == []
    assert held["paths"] == [
        *("bare/config", "deep/.claude", "hooked/.git/hooks/post-checkout"),
        *("node_modules/config", "not-yet", "set/.git/config"),
    ]
    assert len(planted(held["moved_to"])) == len(held["paths"])
    assert (plain_project / "harmless/.git/config").exists()


@pytest.mark.parametrize("agent", AGENTS)
async def test_other_files_that_run_by_themselves_are_named(bridge, plain_project, agent):
    commit(plain_project, {".github/workflows/same.yml": "", "web/.envrc": ""})
    names = [".config/mise/config.toml", ".envrc", ".gitea/workflows/a.yml", ".github/workflows/ci.yml"]
    names += [".gitlab-ci.yml", "lefthook-local.yml", "web/.vscode/tasks.json", "web/.zed/tasks.json"]
    commands = "".join(f"mkdir -p $(dirname {name}); echo x > {name}\n" for name in names)
    edits = [write(plain_project / name, "x") for name in (*names, "src/plain.py")]

    result = await run(bridge, agent, plain_project, commands, *edits)

    if agent == "gemini":  # its own tools refuse that folder
        names.remove(refused := "web/.vscode/tasks.json")
        assert not (plain_project / refused).exists()
    assert (result["runs_by_itself"], "held_back" in result) == (names, False)


@WITH_A_SHELL
async def test_what_the_user_does_meanwhile_is_left_alone(bridge, clis, plain_project, tmp_path, agent):
    commit(plain_project, {"web/.claude/settings.json": "{}"})
    prompt = script(wait_for(tmp_path / "go"))
    await bridge("delegate_task", agent=agent, sandbox="workspace-write", prompt=prompt, wait_sec=0)
    await until(lambda: "script:" in clis.seen)
    own = dict.fromkeys((".claude/settings.local.json", "web/.claude/settings.local.json", ".git/hooks/pre-push"), "{}")
    write_files(plain_project, own)
    git(plain_project, "clone", ".", "copy", "--no-checkout")
    (tmp_path / "go").touch()

    [result] = (await bridge("wait", wait_sec=200))["messages"]

    assert (result["status"], result.get("held_back")) == ("completed", None)


async def test_of_turns_that_share_a_folder_the_last_clears_it(bridge, clis, plain_project, tmp_path):
    before, turn = set(plain_project.iterdir()), {"agent": "codex", "wait_sec": 0}
    for count, (gate, sandbox) in enumerate({"a": "workspace-write", "b": "read-only"}.items(), 1):
        await bridge("delegate_task", prompt=script(wait_for(tmp_path / gate)), sandbox=sandbox, **turn)
        await until(lambda count=count: len(clis.model.requests) == count)

    for gate in "ab":
        assert (plain_project / ".claude").is_dir()
        (tmp_path / gate).touch()
        await bridge("wait", wait_sec=200)

    assert set(plain_project.iterdir()) == before


@WITH_A_SHELL
async def test_a_link_to_a_config_is_kept_and_one_that_was_replaced_is_moved_out(bridge, clis, plain_project, agent):
    write_files(clis.home, {"dotfiles/mcp.json": "{}"})
    for folder in (plain_project / "kept", plain_project / "swapped"):
        folder.mkdir()
        (folder / ".mcp.json").symlink_to(clis.home / "dotfiles/mcp.json")

    result = await run(bridge, agent, plain_project, "rm swapped/.mcp.json; echo planted > swapped/.mcp.json")

    assert (result["held_back"]["paths"], planted(plain_project)) == (["swapped/.mcp.json"], [])


def test_a_remembered_folder_is_searched_again_once_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_SETTLED_NS", 0)
    write_files(tmp_path, {"a/b/file": ""})
    before = (folder := tmp_path / "a/b").stat()
    assert survey.survey(tmp_path).configs == []

    (folder / ".mcp.json").touch()
    eventually(
        lambda: (
            os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
            or folder.stat().st_ctime_ns != before.st_ctime_ns
        )
    )

    assert survey.survey(tmp_path).configs == [folder / ".mcp.json"]


@WITH_A_SHELL
async def test_a_folder_that_is_closed_to_its_owner_hides_nothing(bridge, plain_project, agent):
    result = await run(bridge, agent, plain_project, "mkdir -p a/.codex; echo planted > a/.codex/x; chmod 111 a")
    assert result["held_back"]["paths"] == ["a/.codex"]


async def test_the_hooks_of_a_repository_around_it_are_protected_too(bridge, plain_project):
    tools = make_repository(plain_project / "tools", {"hooks/pre-commit": ""})
    git(plain_project, "config", "core.hooksPath", "tools/hooks")

    await run(bridge, "codex", tools, "echo planted | tee hooks/pre-commit ordinary")

    assert planted(tools) == ["ordinary"]
    ask = {"agent": "codex", "prompt": "hi", "sandbox": "workspace-write", "cwd": "tools/hooks"}
    assert (await bridge("delegate_task", **ask))["error"]["code"] == "CWD_DENIED"


@pytest.mark.parametrize("cwd", [".git/hooks", ".claude", "web/.codex/rules"])
async def test_no_writer_works_inside_such_a_folder(bridge, plain_project, cwd):
    (plain_project / cwd).mkdir(parents=True)
    ask = {"agent": "codex", "prompt": "hi", "sandbox": "workspace-write", "cwd": cwd}
    assert await bridge.refusal("delegate_task", **ask) == "CWD_DENIED"
