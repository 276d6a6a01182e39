import os

import pytest

from evex.worktrees.clean import clean
from tests.rigs.repos import commit, git, write

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_only_what_is_finished_clean_and_merged_or_pushed_goes(place):
    user = place.sample.origin
    made = {name: await place.prepare(name) for name in ("pushed", "unpushed", "dirty", "busy", "idle", "fresh")}
    made |= {name: await place.prepare_by_path(name) for name in ("merged", "squashed", "copied")}
    for name in ("pushed", "unpushed", "merged", "squashed", "copied"):
        commit(made[name].path, {name: "x" * 1000})
        await place.worktrees.publish(made[name])
    git(made["pushed"].path, "push", "origin", "HEAD")
    git(user, "merge", "evex/merged")
    git(user, "merge", "--squash", "evex/squashed")
    git(user, "commit", "-m", "Squashed")
    write(made["dirty"].path, {"notes": ""})
    write(place.root / "delivery", {"stranger/notes": "", "scratch-crashed/file": "", "scratch-busy/file": ""})
    os.utime(place.sample.mirror / "worktrees/idle/evex-worktree.json", (0, 0))

    async def unfinished(present):
        return {made["busy"].path}

    listed = await clean(place.settings(), unfinished, apply=False)
    assert all(finding.path.exists() and not finding.removed for finding in listed)
    assert next(finding.size_bytes for finding in listed if finding.branch == "work/pushed") > 1000

    findings = await clean(place.settings(), unfinished, apply=True)
    kept = {finding.path.name: finding.kept_because for finding in findings if not finding.removed}
    assert kept == {
        "busy": "still in use",
        "scratch-busy": "still in use",
        "copied": "commits that are neither merged nor pushed",
        "unpushed": "commits that are neither merged nor pushed",
        "dirty": "uncommitted changes",
        "fresh": "made in the last minute",
        "stranger": "not made by EVEX, or damaged",
    }
    assert set(os.listdir(place.root / "delivery")) == set(kept)
    assert "work/pushed" not in git(place.sample.mirror, "worktree", "list")
    assert git(place.sample.mirror, "branch", "--list", "work/pushed")
