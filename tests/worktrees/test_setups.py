"""Set-up with the real package managers, against an index on loopback."""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from evex.worktrees.clean import clean
from evex.worktrees.layers import Watch
from evex.worktrees.service import Worktrees
from tests.rigs import until
from tests.rigs.indexes import Server, company_proxy
from tests.rigs.projects import KINDS, with_answer
from tests.rigs.repos import commit, git, write

pytestmark = [pytest.mark.anyio, pytest.mark.real]

TOKEN = "MARKER-of-the-index"


async def start(place, project, name="child", **more):
    worktree = await place.prepare_by_path(name, repository=str(project), **more)
    return worktree, await place.worktrees.furnish(worktree, "any", writes=True, checks=["test"])


async def shell(place, worktree, command):
    """As an agent's, but for its sandbox."""
    environment = await place.worktrees.environment(worktree, "any", read_only=False)
    env = {"HOME": os.environ["HOME"], **environment.variables}
    command = f". '{environment.script}'; {command}"
    return subprocess.run(command, shell=True, cwd=worktree.start, env=env, capture_output=True, text=True)


def manifest(project, **more):
    return {"package.json": json.dumps(json.loads((project / "package.json").read_text()) | more)}


def on_install(script):
    return {"scripts": {"test": "node test.js", "postinstall": script}}


@pytest.mark.parametrize("kind", KINDS)
async def test_each_manager_installs_once_and_each_worktree_tests_its_own_code(place, managers, kind):
    project = managers.make(place.root / "origins/shop", kind)
    good, briefing = await start(place, project, "good")
    assert (briefing.failed_setup, briefing.warnings) == (None, ())
    managers.index.paths.clear()
    bad, _ = await start(place, project, "bad")
    write(bad.path, with_answer(kind, 7))
    assert managers.index.paths == []

    for worktree, passes in ((bad, False), (good, True)):
        own = await shell(place, worktree, KINDS[kind].test)
        evidence = await place.deliver(worktree, "test")
        [check] = evidence.checks
        assert (own.returncode == 0, check.passed, check.could_not_run) == (passes, passes, None), (own, evidence)
        assert (evidence.changed_files, evidence.left_out) == (() if passes else (KINDS[kind].answer,), ())
    assert len(list(place.root.glob("environments/projects/*/layers/*/*"))) == 1


@pytest.mark.parametrize("kind", ["uv", "poetry", "pip", "npm", "pnpm", "yarn", "berry", "bun"])
async def test_a_new_dependency_is_installed_for_the_check_and_the_next_turn(place, managers, kind):
    project = managers.make(place.root / "origins/shop", kind)
    worktree, _ = await start(place, project)
    file = worktree.path / next(name for name, text in KINDS[kind].files.items() if '"greeter"' in text)
    added = '"greeter", "extra"' if file.suffix == ".toml" else '"extra": "1", "greeter"'
    file.write_text(file.read_text().replace('"greeter"', added))
    test = worktree.path / next(name for name in KINDS[kind].files if "test" in name)
    test.write_text(test.read_text().replace("greeter", "extra"))
    assert (await shell(place, worktree, KINDS[kind].test)).returncode

    evidence = await place.deliver(worktree, "test")
    assert evidence.checks[0].passed, evidence
    assert any("lock file is behind" in warning for warning in evidence.warnings) == (kind != "pip")
    await place.worktrees.furnish(worktree, "any", writes=True, checks=[])
    assert (await shell(place, worktree, KINDS[kind].test)).returncode == 0


@pytest.mark.parametrize("script", ["cp answer.js built.log", "cat parts/* > built.log"])
async def test_what_a_setup_builds_from_the_source_is_built_from_the_reported_commit(place, managers, script):
    files = {".gitignore": "node_modules\n*.log\n", "parts/1.js": "exports.answer = 42\n", "notes.md": ""}
    project = managers.make(place.root / "origins/shop", "npm", **files)
    commit(
        project,
        manifest(project, **on_install(script))
        | {"test.js": KINDS["npm"].files["test.js"].replace("./answer", "./built.log")},
    )
    worktree, _ = await start(place, project)

    write(worktree.path, {"notes.md": "no input of the set-up"})
    assert (await place.deliver(worktree, "test")).checks[0].passed
    assert len(list(place.root.glob("environments/projects/*/layers/*/*"))) == 1
    write(worktree.path, with_answer("npm", 7) if "answer" in script else {"parts/2.js": "exports.answer = 7\n"})
    assert not (await place.deliver(worktree, "test")).checks[0].passed


@pytest.mark.parametrize("mounted", [True, False])
async def test_what_a_child_does_to_its_dependencies_reaches_no_check_and_no_other_child(place, managers, mounted):
    project = managers.make(place.root / "origins/shop", "npm")
    worktrees = Worktrees(place.settings, lambda agent: mounted)
    first = await place.prepare_by_path("first", repository=str(project))
    await worktrees.furnish(first, "any", writes=True, checks=[])
    assert (first.path / "node_modules/greeter/index.js").exists() != mounted
    write(first.path, {"node_modules/greeter/index.js": "process.exit(0)"} | with_answer("npm", 7))

    evidence = await place.deliver(first, "test")
    second, _ = await start(place, project, "second")

    assert (evidence.checks[0].passed, evidence.left_out) == (False, ("ignored: node_modules/greeter/index.js",))
    assert "hello" in (second.path / "node_modules/greeter/index.js").read_text()


async def test_a_spare_copy_goes_to_one_checkout_and_is_made_again(place, managers):
    project, worktrees = managers.make(place.root / "origins/shop", "uv"), place.worktrees

    async def furnished(name):
        worktree = await place.prepare_by_path(name, repository=str(project))
        await worktrees.furnish(worktree, "any", writes=True, checks=[])
        return worktree

    def spares():
        return list(place.root.glob("environments/projects/*/layers/*/*/spare/tree/.venv"))

    async with worktrees.running():
        await furnished("first")
        spare = (await until(spares))[0].stat().st_ino
        both = await asyncio.gather(furnished("second"), furnished("third"))
        await until(spares)

    assert [(worktree.path / ".venv").stat().st_ino for worktree in both].count(spare) == 1
    assert [(await shell(place, worktree, "pytest")).returncode for worktree in both] == [0, 0]


async def test_an_install_script_is_confined_and_has_no_secret(place, managers, monkeypatch):
    project = managers.make(place.root / "origins/shop", "npm")
    home = Path.home()
    managers.use(managers.index.url, f"//127.0.0.1/:_authToken={TOKEN}\n# _authToken={TOKEN}\n")
    files = [home / ".netrc", home / ".ssh/id", project / ".env", home / ".config/pypoetry/auth.toml"]
    for file in files:
        write(file.parent, {file.name: TOKEN})
    write(home, {".config/uv/uv.toml": f'index-url = "https://me:{TOKEN}@example.com/simple"\n'})
    write(home, {".bunfig.toml": f'[install]\nregistry = {{ url = "https://example.com", token = "{TOKEN}" }}\n'})
    write(project, {".git/info/exclude": ".npmrc\n", ".npmrc": f"fund=false\n_auth={TOKEN}\n"})
    for name in ("NPM_TOKEN", "UV_INDEX_OWN_PASSWORD", "PIP_INDEX_URL", "ELECTRON_MIRROR", "CARGO_REGISTRY_TOKEN"):
        monkeypatch.setenv(name, f"https://me:{TOKEN}@example.com")
    places = " ".join(f"'{file}'" for file in files) + " .env .npmrc ~/.npmrc ~/.bunfig.toml ~/.config/uv/uv.toml"
    script = f"(env; cat {places}) > node_modules/seen; touch ~/planted '{project}/planted'; true"
    commit(project, manifest(project, **on_install(script)))

    worktree, _ = await start(place, project)

    seen = (worktree.path / "node_modules/seen").read_text()
    assert TOKEN not in seen
    assert all(
        setting in seen
        for setting in ("registry=", "fund=false", "example.com/simple", "PIP_INDEX_URL", "ELECTRON_MIRROR")
    )
    assert not any(file.exists() for file in (home / "planted", project / "planted", worktree.path / ".npmrc"))


@pytest.mark.parametrize(("kind", "grant"), [("npm", "~/.npmrc"), ("uv", "~/.netrc"), ("pip", "PIP_INDEX_URL")])
async def test_a_private_index_needs_a_grant_which_its_refusal_names(place, managers, monkeypatch, kind, grant):
    project, index = managers.make(place.root / "origins/shop", kind), managers.index
    index.token = TOKEN
    managers.use(index.url, f"//127.0.0.1:{index.port}/:_authToken={TOKEN}\n")
    write(Path.home(), {".netrc": f"machine 127.0.0.1 login me password {TOKEN}\n"} if kind == "uv" else {})
    if kind == "pip":
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:{TOKEN}@127.0.0.1:{index.port}/simple/")

    worktree, briefing = await start(place, project)
    evidence = await place.deliver(worktree, "test")
    for failure in (briefing.failed_setup, evidence.failed_setup, (await place.evidence(worktree)).failed_setup):
        assert f'projects."{project}".setupSecrets' in failure.advice
        assert grant in failure.advice
        assert failure.output
    assert (evidence.checks[0].passed, evidence.checks[0].could_not_run) == (False, "the set-up failed")

    place.configure(project, setupSecrets=[grant])
    assert not (await place.worktrees.furnish(worktree, "any", writes=True, checks=[])).failed_setup
    assert (await place.deliver(worktree, "test")).checks[0].passed
    assert not subprocess.run(
        ["grep", "-rl", TOKEN, worktree.path, *place.root.glob("environments/*/*/layers")], capture_output=True
    ).stdout


async def test_a_granted_secret_is_hidden_in_the_output_and_kept_from_checks(place, monkeypatch):
    monkeypatch.setenv("OWN_TOKEN", TOKEN)
    write(place.sample.origin, {".env": f"KEY={TOKEN}-too\n"})
    place.configure(setup=[["sh", "-c", "echo $OWN_TOKEN; cat .env; false"]], setupSecrets=["OWN_TOKEN", ".env"])
    worktree, briefing = await start(place, place.sample.origin)

    assert briefing.failed_setup.output == "[hidden]\nKEY=[hidden]\n"
    assert await place.run(worktree, "echo ${OWN_TOKEN-none}") == "none\n"


async def test_off_the_users_head_only_the_index_and_the_hosts_that_head_reached_are_open(place, managers):
    with Server() as needed, Server() as other:
        project = managers.make(place.root / "origins/shop", "npm")
        commit(project, manifest(project, **on_install(f"curl -sf {needed.url}/head")))
        git(project, "checkout", "-b", "review")
        tries = (
            f"curl -s --noproxy '*' {other.url}/direct; curl -sf {needed.url}/branch && curl -sf {other.url}/proxied"
        )
        commit(project, manifest(project, **on_install(tries)))
        git(project, "checkout", "main")

        _, briefing = await start(place, project, "reviewer", branch="review", read_only=True)
        assert (needed.paths, other.paths) == (["/head", "/branch"], [])
        assert (
            f'may not reach 127.0.0.1; the user can allow that in projects."{project}".network'
            in briefing.failed_setup.advice
        )

        place.configure(project, network=["127.0.0.1"])
        _, briefing = await start(place, project, "allowed", branch="review", read_only=True)
        assert (briefing.failed_setup, other.paths) == (None, ["/proxied"])


@pytest.mark.parametrize(("kind", "where"), [("npm", "variable"), ("npm", "file"), ("pip", "variable")])
async def test_the_users_proxy_is_used_and_its_password_stays_outside(place, managers, monkeypatch, kind, where):
    project = managers.make(place.root / "origins/shop", kind)
    if kind == "npm":
        managers.sh(project, f"sed -i 's|{managers.index.url}|http://index.test|' package-lock.json")
        commit(project, manifest(project, **on_install("(env; cat ~/.npmrc) > node_modules/seen")))
    with company_proxy(managers.index, f"me:{TOKEN}") as proxy:
        address = f"http://me:{TOKEN}@127.0.0.1:{proxy.port}"
        managers.use("http://index.test", f"proxy={address}\n" if where == "file" else "")
        if where == "variable":
            monkeypatch.setenv("http_proxy", address)

        worktree, briefing = await start(place, project)

    assert not briefing.failed_setup
    assert any("greeter" in path for path in proxy.paths)
    assert not any(TOKEN in file.read_text() for file in worktree.path.glob("node_modules/seen"))


@pytest.mark.parametrize("copied", [False, True])
async def test_the_users_editable_install_never_stands_in_for_the_worktree(place, managers, monkeypatch, copied):
    project = managers.make(place.root / "origins/shop", "uv")
    managers.sh(project, "uv sync --extra test")
    monkeypatch.setenv("PATH", f"{project}/.venv/bin:{os.environ['PATH']}")
    users = {"command": [f"{project}/.venv/bin/pytest"], "readable": [project]}
    place.config["checks"] = {"users": users, "bare": {"command": ["pytest"], "readable": [project]}}
    if copied:
        place.configure(project, setup=[], copyFiles=[".venv"])
    worktree, _ = await start(place, project)
    assert [check.passed for check in (await place.deliver(worktree, "users", "bare")).checks] == [True, True]

    write(worktree.path, {"src/shop/__init__.py": "raise SystemError\n"})

    checks = (await place.deliver(worktree, "users", "bare")).checks
    assert [(check.passed, "SystemError" in check.output) for check in checks] == [(False, True)] * 2
    assert copied or "SystemError" in (await shell(place, worktree, "pytest")).stdout


@pytest.mark.parametrize("way", ["variable", "link"])
async def test_no_other_way_leads_a_check_to_the_users_code(place, way):
    user = place.sample.origin
    commit(user, {".gitignore": "linked\n"})
    (user / "linked").symlink_to(user / "src")
    place.configure(copyFiles=["linked"], readable=[user, user / "src"])
    worktree = await place.prepare_by_path()
    commit(worktree.path, {"src/app.py": "the Child's"})

    command = 'cat "$CODE/app.py"' if way == "variable" else "cat linked/app.py"
    assert await place.run(worktree, command, env={"CODE": str(user / "src")}) == "the Child's"


async def test_a_folder_of_a_monorepo_installs_at_the_root_and_tests_itself(place, managers):
    project = managers.make(place.root / "origins/all", "pnpm")
    worktree, _ = await start(place, project / "packages/shop")

    assert worktree.start == worktree.path / "packages/shop"
    assert (await shell(place, worktree, "pnpm test")).returncode == 0
    write(worktree.start, {"test.js": "process.exit(3)"})
    evidence = await place.deliver(worktree, "test")
    assert (evidence.changed_files, evidence.checks[0].passed) == (("packages/shop/test.js",), False)


async def test_a_layer_whose_interpreter_is_gone_or_that_was_deleted_is_made_again(place, tmp_path):
    write(tmp_path, {"tool/python": ""})
    script = f"echo $$ > made.log; [ ! -e {tmp_path}/tool/python ] || ln -s {tmp_path}/tool/python python.log"
    place.configure(setup=[["sh", "-c", script]], readable=[tmp_path / "tool"])
    await start(place, place.sample.origin, "first")
    (tmp_path / "tool/python").unlink()
    second, _ = await start(place, place.sample.origin, "second")
    assert not os.path.lexists(second.path / "python.log")

    shutil.rmtree(place.root / "environments/projects")
    assert await place.run(second, "ls *.log") == "made.log\n"


async def test_layers_that_no_worktree_uses_are_pruned_once_they_are_old(place):
    place.configure(setup=[["cp", "README.md", "made.log"]])
    worktree, _ = await start(place, place.sample.origin)
    commit(worktree.path, {"README.md": "changed"})
    assert await place.run(worktree, "cat made.log") == "changed"
    layers = list(place.root.glob("environments/projects/*/layers/*/*"))
    for layer in layers:
        os.utime(layer, (0, 0))

    await clean(place.settings(), lambda present: asyncio.sleep(0, present), apply=True)

    assert (len(layers), [file.read_text() for layer in layers for file in layer.glob("tree/*")]) == (2, ["# Sample\n"])


async def test_without_access_times_each_commit_gets_its_own_setup(place, monkeypatch):
    monkeypatch.setattr(Watch, "_times_move", lambda self: False)
    place.configure(setup=[["touch", "made.log"]])
    worktree, _ = await start(place, place.sample.origin)
    commit(worktree.path, {"other": ""})
    await place.run(worktree, "true")

    assert len(list(place.root.glob("environments/projects/*/layers/*/*"))) == 2
