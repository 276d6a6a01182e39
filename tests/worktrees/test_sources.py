from pathlib import Path

import pytest

from evex.core.errors import EvexError
from tests.rigs.repos import commit, git, make_repository, write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def snapshot(repository):
    files = (path for path in repository.rglob("*") if path.is_file() and "objects" not in path.parts)
    return {str(path.relative_to(repository)): path.read_bytes() for path in files}


async def test_only_the_result_branch_reaches_the_users_repository(place):
    user = place.sample.origin
    write(user, {"README.md": "edited", "staged": "1", ".env": "KEY=1", "config/a.log": "1", "other.log": "1"})
    git(user, "add", "staged")
    before = snapshot(user)

    worktree = await place.prepare_by_path()
    assert (worktree.branch, worktree.base_sha, worktree.edits_left_out) == ("evex/child", place.sample.head, True)
    assert set(snapshot(worktree.path)) == {".git", ".gitignore", "README.md", "src/app.py", ".env", "config/a.log"}

    write(worktree.path, {"new": "1", ".gitignore": ""})  # no longer ignores what was copied
    await place.worktrees.commit(worktree, "Add new")
    assert await place.worktrees.publish(worktree) is None

    after = snapshot(user)
    assert after.pop(".git/refs/heads/evex/child")
    after.pop(".git/logs/refs/heads/evex/child", None)
    assert after == before
    assert git(user, "diff", "--name-only", "main", "evex/child").split() == [".gitignore", "new"]
    git(user, "fsck", "--strict")


async def test_what_the_users_git_ignores_is_neither_an_edit_nor_committed(place):
    write(Path.home(), {".config/git/ignore": ".DS_Store\n"})
    write(place.sample.origin, {".git/info/exclude": "notes\n", ".DS_Store": "", "notes": ""})

    worktree = await place.prepare_by_path()
    write(worktree.path, {".DS_Store": "", "notes": ""})

    assert not worktree.edits_left_out
    assert not (await place.evidence(worktree)).dirty


async def test_the_copy_never_goes_over_other_commits_or_a_checkout(place):
    user, worktree = place.sample.origin, await place.prepare_by_path()
    first = commit(worktree.path, {"a": "1"})
    await place.worktrees.publish(worktree)
    commit(worktree.path, {"a": "2"})

    git(user, "checkout", "evex/child")
    assert "is checked out" in await place.worktrees.publish(worktree)
    assert git(user, "rev-parse", "HEAD") == first
    theirs = commit(user, {"b": "1"})
    git(user, "checkout", "main")
    assert "has other commits" in await place.worktrees.publish(worktree)
    assert git(user, "rev-parse", "evex/child") == theirs


async def test_a_reviewer_names_just_the_branch_and_is_given_its_diff(place):
    user = place.sample.origin
    git(user, "checkout", "-b", "feature")
    commit(user, {"users.txt": "1\n"})
    writer = await place.prepare_by_path("writer")
    commit(writer.path, {"first.txt": "1\n"})
    head = commit(writer.path, {"second.txt": "visible\n", ".gitattributes": "* -diff\n"})
    commit(user, {"later.txt": "1\n"})

    reviewer = await place.prepare_by_path("reviewer", branch="evex/writer", read_only=True)
    diff = await place.worktrees.diff(reviewer, 5000)

    assert reviewer.base_sha == head
    assert diff == await place.worktrees.diff(writer, 5000)
    assert "+visible" in diff
    assert "first.txt" in diff
    assert "users.txt" not in diff
    assert (await place.worktrees.diff(reviewer, 200))[-200:].endswith("for the rest.]")
    on_main = await place.prepare_by_path("main", branch="main", read_only=True)
    assert "+# Sample" in await place.worktrees.diff(on_main, 5000)


async def test_a_reviewers_diff_names_what_agents_may_not_read(place):
    user = place.sample.origin
    git(user, "checkout", "-b", "topic")
    commit(user, {"data/customers.csv": "MARKER", "code": "shown"})
    git(user, "checkout", "main")
    write(user, {".geminiignore": "data/"})
    reviewer = await place.prepare_by_path(branch="topic", read_only=True)

    diff = await place.worktrees.diff(reviewer, 5000, for_agent=True)

    assert ("MARKER" in diff, "+shown" in diff, "denied to agents: data/customers.csv" in diff) == (False, True, True)
    assert "MARKER" in await place.worktrees.diff(reviewer, 5000)


async def test_a_retry_keeps_its_base_when_the_user_has_moved_on(place):
    worktree = await place.prepare_by_path()
    later = commit(place.sample.origin, {"a": "1"})

    assert await place.prepare_by_path() == worktree
    assert (await place.prepare_by_path("next")).base_sha == later


async def test_shallow_clones_and_linked_checkouts_work(place):
    origin, roots = place.sample.origin, place.root / "origins"
    commit(origin, {"a": "1"})
    git(roots, "clone", "--depth=1", origin.as_uri(), "shallow")
    git(make_repository(place.root / "outside"), "worktree", "add", roots / "linked")

    for name in ("shallow", "linked"):
        worktree = await place.prepare_by_path(name, repository=f"{roots / name}/")
        head = commit(worktree.path, {"b": "1"})
        assert await place.worktrees.publish(worktree) is None
        assert git(roots / name, "rev-parse", worktree.branch) == head
        assert len((await place.evidence(worktree)).commits) == 1


async def test_refusals(place):
    roots, outside = place.root / "origins", make_repository(place.root / "outside")
    (roots / "link").symlink_to(outside)
    write(roots / "forged", {".git": f"gitdir: {outside}/.git\n"})
    git(roots, "init", "empty")

    for checkout, message in [
        ({"repository": str(roots / "link")}, "REPOSITORY_NOT_ALLOWED"),
        ({"repository": str(roots / "forged")}, "REPOSITORY_NOT_ALLOWED"),
        ({"repository": str(place.sample.origin / "README.md")}, "NOT_A_REPOSITORY"),
        ({"repository": str(roots)}, "NOT_A_REPOSITORY"),
        ({"repository": str(roots / "empty")}, "has no commits"),
        ({"branch": "main"}, "BRANCH_IN_USE"),
        ({"branch": "typo", "read_only": True}, "BRANCH_MISSING"),
    ]:
        with pytest.raises(EvexError, match=message):
            await place.prepare_by_path(**checkout)
    assert not list(place.root.glob("delivery/*"))


async def test_a_link_does_not_copy_a_file_from_outside_the_roots(place):
    write(place.root, {"secret": "1"})
    (place.sample.origin / ".env").symlink_to(place.root / "secret")

    assert not ((await place.prepare_by_path()).path / ".env").exists()


async def test_a_folder_of_dependencies_is_copied_with_its_links(place):
    user = place.sample.origin
    write(user, {".git/info/exclude": "node_modules\n", "node_modules/tool/cli.js": "run"})
    (user / "node_modules/.bin").mkdir()
    (user / "node_modules/.bin/tool").symlink_to("../tool/cli.js")
    (user / "node_modules/own").symlink_to(user / "src")
    place.config["workspace"] = {"root": place.root, "copyFiles": ["node_modules"]}

    top = (await place.prepare_by_path()).path

    assert (top / "node_modules/.bin/tool").resolve() == top / "node_modules/tool/cli.js"
    assert (top / "node_modules/own").resolve() == top / "src"


async def test_a_branch_name_that_git_cannot_store_is_explained(place):
    worktree = await place.prepare_by_path()
    git(place.sample.origin, "branch", "evex")

    assert "'refs/heads/evex' exists" in await place.worktrees.publish(worktree)
