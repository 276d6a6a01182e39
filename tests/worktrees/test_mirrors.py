import json
import os
import re
import subprocess

import pytest

from evex.core.errors import EvexError
from evex.worktrees.mirrors import open_mirror, update_mirror
from tests.rigs import BIN
from tests.rigs.repos import commit, git, make_repository

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.mark.parametrize(
    ("url", "matches"),
    [
        ("https://github.com/acme/app", True),
        ("https://user:token@git.example.com:8443/scm/ACME/App.git/", True),
        ("git@gitlab.example.com:group/acme/app.git", True),
        ("ssh://git@host:22/acme/app.git", True),
        ("https://dev.azure.com/acme/project/_git/app", True),
        ("https://user:token@github.com/evil/app", False),
        ("https://github.com/acme/app-fork", False),
    ],
)
async def test_origin_forms(place, url, matches):
    git(place.sample.mirror, "remote", "set-url", "origin", url)
    if matches:
        assert await open_mirror(place.sample.mirror, "acme/app")
    else:
        with pytest.raises(EvexError, match="ORIGIN_MISMATCH") as refusal:
            await open_mirror(place.sample.mirror, "acme/app")
        assert "token" not in refusal.value.message


async def test_the_commands_in_each_refusal_put_it_right(place):
    async def follow_advice(code, origin, **checkout):
        with pytest.raises(EvexError, match=code) as refusal:
            await place.prepare(code, **checkout)
        commands = re.search(r": (git .*)$", refusal.value.message)[1].replace("URL", f"'{origin}'")
        subprocess.run(commands, shell=True, check=True, capture_output=True)
        await place.prepare(code, **checkout)

    origin = make_repository(place.root / "origins/acme/new")
    await follow_advice("MIRROR_MISSING", origin, repository="acme/new", head_sha=git(origin, "rev-parse", "HEAD"))
    await follow_advice("COMMIT_MISSING", origin, repository="acme/new", head_sha=commit(origin, {"a": "1"}))
    origin = make_repository(place.root / "origins/acme/old")
    git(place.root, "clone", "--mirror", origin, "mirrors/acme--old.git")
    await follow_advice("MIRROR_UNSAFE", origin, repository="acme/old", head_sha=git(origin, "rev-parse", "HEAD"))


async def test_a_fetch_prunes_upstream_branches_but_never_a_childs(place):
    origin = place.sample.origin
    git(origin, "branch", "gone")
    mirror = await update_mirror(place.root, "team/any.name", str(origin))
    worktree = await place.prepare(repository="team/any.name")
    work = commit(worktree.path, {"mine": "1"})
    git(origin, "branch", "-D", "gone")
    git(origin, "branch", "work/child")
    upstream = commit(origin, {"theirs": "1"})

    await update_mirror(place.root, "team/any.name", str(origin))

    assert git(mirror, "rev-parse", "work/child", "origin/HEAD").split() == [work, upstream]
    assert "gone" not in git(mirror, "branch", "--all")
    git(worktree.path, "push", "origin", "HEAD")


async def test_sha256_repositories_work(place):
    origin = place.root / "origins/wide"
    git(place.root, "init", "--object-format=sha256", origin)
    head = commit(origin, {"a": "1"})
    await update_mirror(place.root, "acme/wide", str(origin))

    for name, repository in [("named", "acme/wide"), ("path", str(origin))]:
        worktree = await place.prepare(name, repository=repository, head_sha=head)
        (worktree.path / "b").touch()
        await place.worktrees.commit(worktree, "Add b")
        assert await place.worktrees.publish(worktree) is None
        assert (await place.evidence(worktree)).changed_files == ("b",)


def test_the_command_uses_the_users_git_config_and_stores_no_password(place):
    url = "https://bot:hunter2@git.invalid/acme/lib.git"
    git(place.root, "config", "--file", f"{os.environ['HOME']}/.gitconfig", f"url.{place.sample.origin}.insteadOf", url)

    def mirror(*args):
        env = {**os.environ, "EVEX_WORKSPACE__ROOT": str(place.root)}
        return subprocess.run([BIN / "evex", "mirror", *args], cwd=place.root, env=env, capture_output=True, text=True)

    made = json.loads(mirror("acme/lib", url, "--json").stdout)["mirror"]
    assert git(made, "rev-parse", "origin/main") == place.sample.head
    assert "hunter2" not in git(made, "config", "--list")
    assert mirror("acme/near", "origins/acme/app").returncode == 0
    assert "does not appear to be a git repository" in mirror("acme/typo", "/no/such/place").stderr
    assert not (place.root / "mirrors/acme--typo.git").exists()
