import asyncio
import json
import os
import shutil
import subprocess

import pytest

from evex.core.worktrees import MAX_EVIDENCE_CHARS
from evex.demo.script import script, shell
from evex.worktrees.clean import clean
from tests.rigs import until
from tests.rigs.local import running
from tests.rigs.repos import commit, git, make_repository, write

pytestmark = pytest.mark.anyio


async def test_a_writer_that_changed_nothing_shows_as_that(place):
    worktree = await place.prepare()
    write(worktree.path, {"ignored.log": "1"})
    await place.worktrees.commit(worktree, "Nothing")

    assert (await place.evidence(worktree)).model_dump(exclude_defaults=True) == {
        "base_sha": place.sample.head,
        "head_sha": place.sample.head,
        "left_out": ("ignored: ignored.log",),
    }


async def test_commit_takes_every_kind_of_change_and_no_ignored_file(place):
    worktree = await place.prepare()
    shutil.rmtree(worktree.path / "src")
    write(worktree.path, {"src": "now a file", "-a b\n*": "1", os.fsdecode(b"caf\xe9"): "1", ".env": "KEY"})
    (worktree.path / "README.md").chmod(0o755)
    git(worktree.path, "add", "--force", ".env")
    (worktree.mirror / "worktrees/child/index.lock").touch()
    assert (await place.evidence(worktree)).dirty

    await place.worktrees.commit(worktree, "Rework\0 it\n\nBecause.")
    evidence = await place.evidence(worktree)

    assert evidence.changed_files == ("-a b\n*", "README.md", "caf\\xe9", "src", "src/app.py")
    assert [(c.sha, c.subject) for c in evidence.commits] == [(git(worktree.path, "rev-parse", "HEAD"), "Rework it")]
    assert not evidence.dirty
    assert git(worktree.path, "status", "--short") == ""
    assert evidence.model_dump_json()


async def test_a_nested_repository_stays_uncommitted(place):
    worktree = await place.prepare()
    make_repository(worktree.path / "vendor")
    await place.worktrees.commit(worktree, "Vendor")

    evidence = await place.evidence(worktree)
    assert (evidence.commits, evidence.changed_files, evidence.dirty) == ((), ("vendor/",), True)


@pytest.mark.parametrize(
    ("act", "rules", "violation"),
    [
        ("touch new", {"read_only": True}, "change by a read-only role"),
        ("git commit --allow-empty -m x", {"read_only": True}, "change by a read-only role"),
        ("git mv README.md src/ && git commit -m x", {"allowed_paths": ["src"]}, "outside allowed_paths: README.md"),
        ("git checkout -b other", {}, "moved branch: expected work/child, but it is on other"),
        ("git commit --amend -m rewritten", {}, "moved branch: its head no longer descends"),
        ("git update-ref -d HEAD", {}, "moved branch: expected work/child, but it is deleted"),
        ("git update-index --assume-unchanged README.md && echo x > README.md", {}, "hidden from git status"),
        ("rm -r $PWD/../child", {}, "damaged worktree"),
        ("rm .git && mkfifo .git", {}, "damaged worktree"),
        ('echo junk > "$(git rev-parse --git-dir)/index"', {}, "unreadable worktree"),
        ('rm -r "$(git rev-parse --git-common-dir)"', {}, "unreadable worktree"),
    ],
)
async def test_violations(place, act, rules, violation):
    worktree = await place.prepare()
    subprocess.run(act.replace("$PWD", '"$PWD"'), shell=True, cwd=worktree.path, check=True, capture_output=True)

    (found,) = (await place.evidence(worktree, **rules)).violations
    assert found.startswith(violation)
    assert await place.worktrees.fingerprint(worktree)


async def test_the_commits_of_a_deleted_worktree_are_still_reported(place):
    worktree = await place.prepare()
    head = commit(worktree.path, {"a": "1"})
    shutil.rmtree(worktree.path)

    evidence = await place.evidence(worktree, checks=["test"])
    assert (evidence.head_sha, evidence.changed_files, evidence.checks[0].passed) == (head, ("a",), False)


async def test_large_evidence_is_cut_after_it_is_judged(place):
    worktree = await place.prepare()
    write(worktree.path, {f"src/module_{n}.py": "" for n in range(600)} | {"zz": ""})

    evidence = await place.evidence(worktree, allowed_paths=["src/"])

    assert evidence.violations == ("outside allowed_paths: zz",)
    assert len(evidence.changed_files) + evidence.omitted["changed_files"] == 601
    assert len(json.dumps(evidence.model_dump())) <= MAX_EVIDENCE_CHARS


async def test_the_fingerprint_follows_content_head_and_branch(place):
    worktree = await place.prepare()
    seen = [await place.worktrees.fingerprint(worktree)]
    for act in ("echo 1 > a", "echo 2 > a", "git add a && git commit -m a", "chmod +x a", "git checkout -b b"):
        subprocess.run(act, shell=True, cwd=worktree.path, check=True, capture_output=True)
        seen.append(await place.worktrees.fingerprint(worktree))
    assert len(set(seen)) == len(seen)

    write(worktree.path, {"a": "2\n", "ignored.log": ""})
    assert await place.worktrees.fingerprint(worktree) == seen[-1]


@pytest.mark.real
@pytest.mark.parametrize("agent", ["codex", "claude"])
async def test_what_a_sandbox_puts_in_the_worktree_during_a_command_is_not_work(place, clis, agent):
    worktree = await place.prepare()
    work = {".gitkeep", "read-only"}
    command = "touch read-only; chmod 444 read-only; touch .gitkeep; sleep 200"
    async with running(clis.config(worktree.path)) as bridge:
        await bridge("delegate_task", agent=agent, sandbox="workspace-write", prompt=script(shell(command)), wait_sec=0)
        await until((worktree.path / ".gitkeep").exists)
        assert (worktree.path / ".gemini").exists()
        assert set((await place.evidence(worktree)).changed_files) == work
        await place.worktrees.commit(worktree, "Work")
        during = await place.evidence(worktree), await place.worktrees.fingerprint(worktree)
    assert not (worktree.path / ".gemini").exists()
    assert (set(during[0].changed_files), during[0].dirty) == (work, False)
    assert during == (await place.evidence(worktree), await place.worktrees.fingerprint(worktree))


@pytest.mark.slow
async def test_an_ignored_source_file_fails_the_check_is_named_and_keeps_its_worktree(place):
    commit(place.sample.origin, {".gitignore": "lib/\nbuild/\ntarget\n"})
    worktree = await place.prepare_by_path()
    by_products = {"src/__pycache__/a.pyc": "", ".coverage": "", "target/CACHEDIR.TAG": "", "target/debug/a": ""}
    write(worktree.path, {"src/lib/util.sh": "true", "run.sh": ". src/lib/util.sh", **by_products})
    write(worktree.path, {f"build/{number}": "" for number in range(50)})
    place.config["checks"] = {"run": ["sh", "run.sh"]}

    evidence = await place.deliver(worktree, "run")

    assert (evidence.checks[0].passed, evidence.changed_files) == (False, ("run.sh",))
    assert evidence.left_out == ("ignored: build/", "ignored: src/lib/util.sh")
    git(place.sample.origin, "merge", worktree.branch)
    [finding] = await clean(place.settings(), lambda present: asyncio.sleep(0, ()), apply=True)
    assert finding.kept_because == "no commit has build/, src/lib/util.sh"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rules", "act", "lacking"),
    [
        ({".git/info/exclude": "util.sh"}, "true", "ignored: src/util.sh"),
        ({}, "echo '*.sh' > src/.gitignore", "ignored: src/util.sh"),
        ({}, "echo '*' > src/.gitignore; git add -f src/util.sh", "ignored: src/util.sh"),
        ({}, "mkdir other; mv src/util.sh other; git init -q other; ln -s ../other/util.sh src", "repository: other/"),
    ],
)
async def test_a_check_lacks_whatever_the_commit_lacks(place, rules, act, lacking):
    write(place.sample.origin, rules)
    worktree = await place.prepare_by_path()
    write(worktree.path, {"src/util.sh": "true"})
    subprocess.run(f"{act}; sh src/util.sh", shell=True, cwd=worktree.path, check=True)
    place.config["checks"] = {"run": ["sh", "-c", "cat src/util.sh"]}

    evidence = await place.deliver(worktree, "run")

    assert evidence.checks[0].verdict == "failed"
    assert any(entry.endswith(lacking) for entry in evidence.left_out), evidence.left_out
    git(place.sample.origin, "merge", worktree.branch)
    assert (await clean(place.settings(), lambda present: asyncio.sleep(0, ()), apply=True))[0].kept_because


@pytest.mark.slow
@pytest.mark.parametrize(
    "act", ["mkfifo pipe a.log", "ln -s loop loop", "touch \"$(printf 'a\\nb\\377')\" ./-x ':(top)'"]
)
async def test_odd_files_beside_good_work_fail_no_check(place, act):
    worktree = await place.prepare_by_path()
    subprocess.run(f"touch good; {act}", shell=True, cwd=worktree.path, check=True)
    place.config["checks"] = {"run": ["cat", "good"]}

    evidence = await place.deliver(worktree, "run")

    assert (evidence.checks[0].verdict, evidence.violations) == ("passed", ())


@pytest.mark.parametrize(
    ("act", "violation"),
    [
        ("git merge other", "unfinished merge: conflicts remain in README.md"),
        ("git merge other; git add -A", "unfinished merge: conflicts remain in README.md"),
        ("git merge --squash other; git add -A", "unfinished merge: conflicts remain in README.md"),
        ("git cherry-pick other", "unfinished merge: conflicts remain in README.md"),
        (
            "git rm -q README.md; git commit -qm Drop; git merge other",
            "unfinished merge: conflicts remain in README.md",
        ),
        ("echo 3 > README.md; git stash; echo 4 > README.md; git commit -am 4; git stash pop", "unfinished merge"),
        ("echo 3 > README.md; git commit -am 3; git revert HEAD~", "unfinished merge: conflicts remain in README.md"),
        ("git format-patch -1 --stdout other | git am", "unfinished rebase"),
        ("git rebase other", "unfinished rebase"),
        ("git rebase --apply other", "unfinished rebase"),
    ],
)
async def test_an_unfinished_merge_or_rebase_is_not_committed(place, act, violation):
    worktree = await place.prepare()
    git(worktree.path, "checkout", "-b", "other")
    commit(worktree.path, {"README.md": "1\n"})
    git(worktree.path, "checkout", worktree.branch)
    commit(worktree.path, {"README.md": "2\n"})
    subprocess.run(act, shell=True, cwd=worktree.path, capture_output=True)
    before = git(worktree.mirror, "rev-parse", worktree.branch)

    await place.worktrees.commit(worktree, "Done")

    assert git(worktree.mirror, "rev-parse", worktree.branch) == before
    assert (await place.evidence(worktree)).violations[0].startswith(violation)


async def test_a_resolved_merge_is_concluded_and_markers_outside_one_are_content(place):
    worktree, markers = await place.prepare(), "<<<<<<< a\n=======\n>>>>>>> b\n"
    git(worktree.path, "checkout", "-b", "other")
    other = commit(worktree.path, {"a": "1"})
    git(worktree.path, "checkout", worktree.branch)
    git(worktree.path, "merge", "--no-ff", "--no-commit", "other")
    await place.worktrees.commit(worktree, "Merge")
    write(worktree.path, {"sample.txt": markers})

    assert not (await place.deliver(worktree)).dirty
    assert git(worktree.path, "rev-parse", "HEAD~^2") == other


async def test_the_message_says_why_the_users_branch_does_not_hold_the_head(place):
    worktree = await place.prepare_by_path()
    first = commit(worktree.path, {"a": "1"})
    commit(worktree.path, {"a": "2"})
    assert await place.worktrees.publish(worktree, first) is None
    assert git(place.sample.origin, "rev-parse", worktree.branch) == first

    await place.worktrees.publish(worktree)
    assert "has later commits" in await place.worktrees.publish(worktree, first)
    git(worktree.path, "checkout", "--detach")
    assert "has left evex/child" in await place.worktrees.publish(worktree, commit(worktree.path, {"a": "3"}))
