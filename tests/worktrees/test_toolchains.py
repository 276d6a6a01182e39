"""A toolchain that works in the user's checkout works in a check."""

import os
import shutil
from pathlib import Path

import pytest

from tests.rigs.projects import conda_program
from tests.rigs.repos import commit, write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture(autouse=True)
def managers_in_their_usual_places(monkeypatch):
    for name in ("PYENV_ROOT", "NVM_DIR", "FNM_DIR", "ASDF_DATA_DIR", "MISE_DATA_DIR"):
        monkeypatch.delenv(name, raising=False)


def install(folder, program, says):
    write(Path.home() / folder, {program: f"#!/bin/sh\necho {says}\n"})
    (Path.home() / folder / program).chmod(0o755)


@pytest.mark.parametrize("where", ["committed", "ignored", "above"])
@pytest.mark.parametrize(
    ("file", "text", "folder", "program"),
    [
        (".python-version", "3.7\r\n", ".pyenv/versions/{}/bin", "python"),
        (".nvmrc", "v3.7 # old\n", ".nvm/versions/node/v{}/bin", "node"),
        (".nvmrc", "lts/*\n", ".nvm/versions/node/v{}/bin", "node"),
        (".node-version", "3.7.10", ".local/share/fnm/node-versions/v{}/installation/bin", "node"),
        (".tool-versions", "ruby 1\nnodejs 3.7.10\n", ".asdf/installs/nodejs/{}/bin", "node"),
        ("mise.toml", '[tools]\njust = "3.7"\n', ".local/share/mise/installs/just/{}", "just"),
    ],
)
async def test_the_version_that_a_manager_would_pick_is_used(place, where, file, text, folder, program):
    for version in ("3.7.9", "3.7.10", "3.70.0", "4.0.0"):
        install(folder.format(version), program, version)
    write(Path.home(), {".nvm/alias/lts/*": "lts/old\n", ".nvm/alias/lts/old": "v3.7.10\n"})
    user = place.sample.origin
    if where == "committed":
        commit(user, {file: text})
    else:
        write(user, {".git/info/exclude": file, file if where == "ignored" else f"../{file}": text})

    assert await place.run(await place.prepare_by_path(), program) == "3.7.10\n"


@pytest.mark.real
async def test_a_shim_of_mise_accepts_the_checkout(place, monkeypatch):
    install(".local/share/mise/installs/node/3.7.10/bin", "node", "$GREETING")
    (shims := Path.home() / ".local/share/mise/shims").mkdir()
    shutil.copy(conda_program("mise"), mise := Path.home() / ".local/share/mise/mise")
    (shims / "node").symlink_to(mise)
    monkeypatch.setenv("PATH", f"{shims}:{os.environ['PATH']}")
    commit(place.sample.origin, {"mise.toml": '[tools]\nnode = "3.7.10"\n[env]\nGREETING = "hello"\n'})

    assert (await place.run(await place.prepare_by_path(), f"{shims}/node 2> /dev/null")) == "hello\n"


async def test_a_bare_path_still_finds_the_usual_places_and_not_the_users_checkout(place, monkeypatch):
    install(".local/bin", "own-tool", "found")
    install(place.sample.origin / "bin", "own-tool", "the users")
    monkeypatch.setenv("PATH", f"{place.sample.origin}/bin:{os.defpath}")

    assert await place.run(await place.prepare_by_path(), "own-tool") == "found\n"


async def test_a_link_that_a_commit_puts_among_its_programs_opens_no_folder(place):
    install("other", "run", "hello")
    write(Path.home(), {"other/.env": "MARKER"})
    (programs := place.sample.origin / "node_modules/.bin").mkdir(parents=True)
    (programs / "node").symlink_to(Path.home() / "other/run")
    commit(place.sample.origin, {"package.json": "{}"})
    place.configure(setup=[])

    assert await place.run(await place.prepare_by_path(), "cat ~/other/.env 2> /dev/null; true") == ""
