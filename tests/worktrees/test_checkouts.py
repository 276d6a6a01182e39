import asyncio
import itertools
import shutil
import subprocess

import pytest

from evex.core.errors import EvexError
from evex.core.worktrees import Worktree
from evex.system import locks, process
from tests.rigs.repos import commit, git, make_mirror, write

pytestmark = pytest.mark.anyio


def leftovers(place):
    mirror = place.sample.mirror
    return [*place.root.glob("delivery/*"), *mirror.glob("worktrees/*"), *git(mirror, "branch").split()]


async def test_plain_git_accepts_the_worktree_and_a_retry_returns_it(place):
    worktree = await place.prepare(branch="fix/écran#1", head_sha=place.sample.head[:10].upper())

    assert git(worktree.path, "status", "--short", "--branch") == "## fix/écran#1"
    assert git(worktree.path, "rev-parse", "HEAD") == worktree.base_sha == place.sample.head
    assert f"worktree {worktree.path}\n" in git(worktree.mirror, "worktree", "list", "--porcelain")
    assert await place.prepare(branch="fix/écran#1") == Worktree.model_validate_json(worktree.model_dump_json())
    git(worktree.mirror, "worktree", "remove", worktree.path)


@pytest.mark.parametrize(
    ("checkout", "code"),
    [
        ({"repository": "acme/other"}, "MIRROR_MISSING"),
        ({"repository": "../app"}, "INVALID_REPOSITORY"),
        ({"repository": "https://example.com/acme/app"}, "INVALID_REPOSITORY"),
        ({"repository": "/etc"}, "REPOSITORY_NOT_ALLOWED"),
        ({"branch": "--force"}, "INVALID_BRANCH"),
        ({"branch": None}, "INVALID_CHECKOUT"),
        ({"head_sha": "origin/main"}, "INVALID_HEAD"),
        ({"head_sha": "1" * 40}, "COMMIT_MISSING"),
    ],
)
async def test_a_refusal_leaves_nothing(place, checkout, code):
    with pytest.raises(EvexError, match=code):
        await place.prepare(**checkout)
    assert leftovers(place) == []


async def test_a_commit_that_cannot_be_checked_out_leaves_nothing(place):
    mirror = place.sample.mirror
    entry = f"100644 blob {git(mirror, 'rev-parse', 'origin/main:README.md')}\t.git\n"
    tree = subprocess.check_output(["git", "mktree"], cwd=mirror, input=entry, text=True).strip()

    with pytest.raises(EvexError, match="invalid path"):
        await place.prepare(head_sha=git(mirror, "commit-tree", tree, "-m", "Bad"))
    assert leftovers(place) == []


async def test_an_existing_branch_must_be_at_the_head_and_free(place):
    git(place.sample.mirror, "branch", "topic", place.sample.head)
    writer = await place.prepare("writer", branch="topic")
    with pytest.raises(EvexError, match="BRANCH_IN_USE"):
        await place.prepare("second", branch="topic")

    head = commit(writer.path, {"a": "1"})
    with pytest.raises(EvexError, match="HEAD_MISMATCH"):
        await place.prepare("second", branch="topic")
    with pytest.raises(EvexError, match="HEAD_MISMATCH"):
        await place.prepare("second", branch="main", head_sha=head, read_only=True)

    reviewer = await place.prepare("reviewer", branch="topic", head_sha=head, read_only=True)
    assert git(reviewer.path, "status", "--short", "--branch") == "## HEAD (no branch)"
    assert (reviewer.path / "a").read_text() == "1"
    assert git(place.sample.mirror, "rev-parse", "topic") == head


async def test_what_may_hold_work_is_never_reused(place):
    worktree = await place.prepare()
    with pytest.raises(EvexError, match="CHECKOUT_MISMATCH"):
        await place.prepare(branch="another")
    write(worktree.path, {"notes": "mine"})
    with pytest.raises(EvexError, match=r"uncommitted changes \(notes\)"):
        await place.prepare()
    assert (worktree.path / "notes").read_text() == "mine"

    shutil.rmtree(worktree.path)
    with pytest.raises(EvexError, match="WORKTREE_DAMAGED"):
        await place.prepare()
    write(place.root / "delivery/stranger", {"notes": "theirs"})
    with pytest.raises(EvexError, match="CHECKOUT_MISMATCH"):
        await place.prepare("stranger")


@pytest.mark.slow
async def test_32_creates_at_once_all_succeed(place):
    creates = [place.prepare(f"m{n}") for n in range(32)] + [place.prepare_by_path(f"p{n}") for n in range(8)]
    worktrees = await asyncio.gather(*creates, *(place.prepare("same") for _ in range(4)))

    assert len(set(worktrees)) == 41
    assert all(git(w.path, "status", "--short", "--branch") == f"## {w.branch}" for w in worktrees)


class Crash(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("way", ["prepare", "prepare_by_path"])
async def test_a_retry_completes_after_a_crash_at_any_step(place, monkeypatch, way):
    def crashing(step):
        async def run(*args, **kwargs):
            result = await step(*args, **kwargs)
            # A real crash releases its locks, which this one would not.
            if args[0] not in (locks.try_lock, locks.unlock) and next(countdown) == 0:
                raise Crash
            return result

        return run

    monkeypatch.setattr(process, "run", crashing(process.run))
    monkeypatch.setattr(asyncio, "to_thread", crashing(asyncio.to_thread))
    for steps in itertools.count():
        countdown = itertools.count(steps, -1)
        try:
            await getattr(place, way)(f"c{steps}")
            break
        except Crash:
            worktree = await getattr(place, way)(f"c{steps}")
        assert git(worktree.path, "status", "--short", "--branch") == f"## {worktree.branch}"
        assert "locked" not in git(worktree.mirror, "worktree", "list")
    assert steps > 8
    assert not list(place.root.glob("delivery/scratch-*"))


async def test_restore_undoes_a_switch_in_at_most_eleven_processes(place, monkeypatch):
    commit(place.sample.origin, {"later": "1"})
    git(place.sample.mirror, "fetch", "origin")
    started, run = [], process.run
    monkeypatch.setattr(process, "run", lambda argv, **options: started.append(argv) or run(argv, **options))

    worktree = await place.prepare()
    git(worktree.path, "checkout", "--no-track", "-b", "agent", "origin/main")
    await place.worktrees.restore(worktree)

    assert git(worktree.path, "status", "--short", "--branch") == "## work/child"
    assert not (worktree.path / "later").exists()
    assert len(started) <= 11

    git(worktree.path, "reset", "--hard", "origin/main")
    await place.worktrees.restore(worktree)
    assert git(worktree.path, "rev-parse", "work/child") == worktree.base_sha


@pytest.mark.parametrize(
    "startup",
    [
        "touch new",
        "git commit --allow-empty -m work",
        "git checkout --detach && git commit --allow-empty -m work",
        "echo 'gitdir: /nowhere' > .git",
        "git remote set-url origin https://example.com/evil/app",
    ],
)
async def test_restore_refuses_anything_more_than_a_switch(place, startup):
    worktree = await place.prepare()
    subprocess.run(startup, shell=True, cwd=worktree.path, check=True, capture_output=True)
    before = await place.worktrees.fingerprint(worktree)

    with pytest.raises(EvexError, match=r"MISMATCH|DAMAGED"):
        await place.worktrees.restore(worktree)
    assert await place.worktrees.fingerprint(worktree) == before


async def test_files_committed_with_the_wrong_line_ends_count_as_clean(place):
    sample = make_mirror(place.root, "acme/crlf", {"run.txt": "one\r\ntwo\r\n"})
    write(sample.origin, {".gitattributes": "*.txt text\n"})
    git(sample.origin, "add", ".gitattributes")
    git(sample.origin, "commit", "-m", "Normalise from now on")
    git(sample.mirror, "fetch", "origin")

    worktree = await place.prepare(repository="acme/crlf", head_sha=git(sample.origin, "rev-parse", "HEAD"))
    (worktree.path / "run.txt").write_bytes(b"one\r\ntwo\r\n")

    assert git(worktree.path, "status", "--short") == "M run.txt"
    assert not (await place.evidence(worktree)).dirty
