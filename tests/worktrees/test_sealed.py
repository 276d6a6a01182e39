"""A Child can write its mirror. Nothing that it puts there may run."""

import pytest

from evex.core.errors import EvexError
from evex.worktrees.layout import mirror_git
from evex.worktrees.merges import Integration
from evex.worktrees.mirrors import update_mirror
from tests.rigs.repos import commit, git, make_repository, write

pytestmark = pytest.mark.anyio

HOOKS = [
    "post-checkout",
    "pre-commit",
    "post-commit",
    "reference-transaction",
    "post-index-change",
    "pre-receive",
    "update",
]
KEYS = [
    "core.fsmonitor",
    "core.sshCommand",
    "core.alternateRefsCommand",
    "core.pager",
    "credential.helper",
    "gpg.program",
    "diff.external",
    "diff.x.command",
    "diff.x.textconv",
    "merge.x.driver",
    "filter.x.clean",
    "filter.x.smudge",
    "filter.lfs.process",
    "remote.origin.uploadpack",
    "uploadpack.packObjectsHook",
]
ATTRIBUTES = "* diff=x merge=x\n*.bin filter=lfs\n*.py filter=x\n"


@pytest.fixture
def plant(tmp_path):
    """Sets up a git directory so that plain git would run a program that leaves a mark."""
    program = f'#!/bin/sh\necho "$0" >> {tmp_path}/ran\n'

    def plant(git_dir):
        write(git_dir, {f"hooks/{hook}": program for hook in HOOKS} | {"info/attributes": ATTRIBUTES})
        write(tmp_path, {"program": program})
        for file in (tmp_path / "program", *git_dir.glob("hooks/*")):
            file.chmod(0o755)
        options = [(*key.rsplit(".", 1), tmp_path / "program") for key in KEYS]
        options += [("commit", "gpgSign", "true"), ("log", "showSignature", "true"), ("include", "path", "more")]
        sections = ['[{} "{}"]'.format(*name.split(".")) if "." in name else f"[{name}]" for name, _, _ in options]
        text = "".join(f"{head}\n{key} = {value}\n" for head, (_, key, value) in zip(sections, options, strict=True))
        write(git_dir, {"config": (git_dir / "config").read_text() + text, "more": text.replace("path = more", "")})

    plant.mark = tmp_path / "ran"
    return plant


@pytest.mark.parametrize("way", ["prepare", "prepare_by_path"])
async def test_nothing_in_a_mirror_a_submodule_or_the_users_repository_runs(place, plant, way):
    origin = place.sample.origin
    head = commit(origin, {".gitattributes": ATTRIBUTES})
    git(place.sample.mirror, "fetch", "origin")
    first = await getattr(place, way)("first", head_sha=head)
    submodule = make_repository(first.path / "sub")
    commit(first.path, {".gitmodules": '[submodule "sub"]\npath = sub\nurl = ./sub\nignore = none\n'})
    for git_dir in (first.mirror, submodule / ".git", *([origin / ".git"] if first.from_path else [])):
        plant(git_dir)
    for checkout in (origin, submodule, first.path):
        write(
            checkout, {"README.md": "# Elpmas\n", "src/app.py": "print('olleh')\n", "a.bin": "1"}
        )  # the same size, so git has to read it

    second = await getattr(place, way)("second", head_sha=head)
    await place.worktrees.restore(second)
    await place.worktrees.fingerprint(first)
    await place.worktrees.commit(first, "Edit")
    assert await place.worktrees.publish(first) is None
    assert "+# Elpmas" in await place.worktrees.diff(first, 5000)
    evidence = await place.evidence(first)
    assert (len(evidence.commits), evidence.violations) == (2, ())
    if first.from_path:
        write(second.path, {"README.md": "# Other\n"})
        await place.worktrees.commit(second, "Edit too")
        integration = Integration(place.settings, place.worktrees, second)
        await integration.writing_checkout("first", first.branch, (await place.evidence(second)).head_sha, "Edit")
        assert "<<<<<<<" in (first.path / "README.md").read_text()
    else:
        await update_mirror(place.root, "acme/app", str(origin))

    assert not plant.mark.exists()
    git(first.path, "status", check=False)
    assert plant.mark.exists()


@pytest.mark.parametrize("way", ["prepare", "prepare_by_path"])
async def test_a_filter_over_every_file_is_never_run(place, plant, way):
    head = commit(place.sample.origin, {".gitattributes": "* filter=x diff=x merge=x\n"})
    git(place.sample.mirror, "fetch", "origin")
    first = await getattr(place, way)("first", head_sha=head)
    for git_dir, checkout in ((first.mirror, first.path), (place.sample.origin / ".git", place.sample.origin)):
        plant(git_dir)
        write(checkout, {"README.md": "# Elpmas\n"})

    await place.worktrees.restore(await getattr(place, way)("second", head_sha=head))
    await place.worktrees.fingerprint(first)

    assert (await place.deliver(first)).left_out == ("under the filter x, which EVEX does not run: README.md",)
    assert not plant.mark.exists()
    git(first.path, "status", check=False)
    assert plant.mark.exists()


async def test_a_redirected_git_file_is_not_followed(place, plant):
    worktree, decoy = await place.prepare(), make_repository(place.root / "decoy")
    plant(decoy / ".git")
    write(worktree.path, {".git": f"gitdir: {decoy}/.git\n", "new": "1"})

    await place.worktrees.commit(worktree, "Edit")
    evidence = await place.evidence(worktree)

    assert evidence.violations == ("damaged worktree: the worktree's .git file was changed",)
    assert not plant.mark.exists()


async def test_a_missing_object_is_not_fetched(place, plant):
    for key, value in {"core.repositoryFormatVersion": 1, "extensions.partialClone": "origin"}.items():
        git(place.sample.mirror, "config", key, value)
    plant(place.sample.mirror)

    with pytest.raises(EvexError, match="COMMIT_MISSING"):
        await place.prepare(head_sha=commit(place.sample.origin, {"a": "1"}))
    assert not plant.mark.exists()


@pytest.mark.parametrize("file", ["packed-refs", "shallow", "objects/info/alternates"])
async def test_a_link_to_a_secret_is_not_quoted_in_errors(place, file):
    worktree = await place.prepare()
    commit(worktree.path, {"a": "1"})
    write(place.root, {"secret": "MARKER\n"})
    (worktree.mirror / file).symlink_to(place.root / "secret")

    command = ("log", "work/child", "1" * 40)
    assert b"MARKER" in (await mirror_git(worktree).run(*command)).stderr
    with pytest.raises(EvexError) as refusal:
        await mirror_git(worktree)(*command)

    assert (
        "MARKER" not in f"{refusal.value} {await place.evidence(worktree)} {await place.worktrees.diff(worktree, 999)}"
    )
