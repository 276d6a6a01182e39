import asyncio
import shutil

import pytest

from evex.worktrees import packing
from tests.rigs.repos import commit, git, make_repository, write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(packing, "MAX_LOOSE", 2)
    monkeypatch.setattr(packing, "MAX_PACKS", 2)


def objects(repository):
    return set(git(repository, "cat-file", "--batch-all-objects", "--batch-check=%(objectname)").split())


def loose(git_dir):
    return set(git_dir.glob("objects/??/*"))


async def test_two_replicas_pack_a_mirror_and_drop_nothing(place, tmp_path):
    mirror, worktree = place.sample.mirror, (await place.prepare("child")).path
    for number in range(6):
        commit(worktree, {"file": str(number)})
        git(mirror, "repack", "-d")
    git(mirror, "multi-pack-index", "write")
    git(worktree, "checkout", "--detach")
    commit(worktree, {"file": "only in the reflog"})
    git(worktree, "reset", "--hard", "HEAD~")
    commit(worktree, {"file": "only at a detached head"})
    write(worktree, {"staged": "only in the index", "named by nothing": "yet"})
    git(worktree, "add", "staged")
    git(worktree, "hash-object", "-w", "named by nothing")
    before, config = objects(mirror), (mirror / "config").read_text()
    (mirror / "config").write_text(f"{config}[pack]\n\tindexVersion = 99\n")  # fatal to a git that reads it

    await asyncio.gather(packing.pack_mirrors(place.root), packing.pack_mirrors(place.root))

    (mirror / "config").write_text(config)
    assert (objects(mirror), loose(mirror)) == (before, set())
    assert len(list(mirror.glob("objects/pack/*.pack"))) <= 2
    git(worktree, "fsck", "--strict")


async def test_a_child_can_commit_meanwhile(place):
    worktree = (await place.prepare("child")).path
    work = asyncio.create_task(asyncio.to_thread(lambda: [commit(worktree, {f"f{n}": str(n)}) for n in range(40)]))
    while not work.done():
        await packing.pack_mirrors(place.root)
    assert set(await work) <= objects(worktree)
    assert len(loose(place.sample.mirror)) < 3 * 40
    git(worktree, "fsck", "--strict")


async def test_a_mirror_that_lacks_history_and_files_is_packed(place):
    mirror, worktree = place.sample.mirror, (await place.prepare("child")).path
    first = commit(worktree, {"absent": "never downloaded"})
    (mirror / "shallow").write_text(commit(worktree, {"present": "here"}) + "\n")
    for name in (first, git(worktree, "rev-parse", "HEAD:absent")):
        (mirror / "objects" / name[:2] / name[2:]).unlink()
    before = objects(mirror)
    await packing.pack_mirrors(place.root)
    assert (objects(mirror), loose(mirror), (mirror / "shallow").exists()) == (before, set(), True)


@pytest.mark.parametrize("way", ["objects", "a folder", "alternates"])
async def test_another_repository_is_neither_read_nor_changed(place, tmp_path, way):
    mirror, other = place.sample.mirror, make_repository(tmp_path / "private", {"secret": "s"}) / ".git"
    before = loose(other)
    if way == "alternates":
        write(mirror, {"objects/info/alternates": str(other / "objects")})
    else:
        name = "objects" if way == "objects" else min(before).parent.relative_to(other)
        shutil.rmtree(mirror / name, ignore_errors=True)
        (mirror / name).symlink_to(other / name)
    await packing.pack_mirrors(place.root)
    assert (loose(other), list(mirror.glob("objects/pack/*"))) == (before, [])
