from dataclasses import dataclass, field
from pathlib import Path

import pytest

from evex.settings import Settings
from evex.worktrees.service import Worktrees
from tests.rigs.repos import Sample, make_mirror


@dataclass
class Place:
    """A workspace with one mirror, whose origin also serves as a user's checkout."""

    root: Path
    sample: Sample
    config: dict = field(default_factory=dict)

    def settings(self):
        workspace = {"root": self.root, "copyFiles": [".env", "config/*.log"]}
        base = {"workspace": workspace, "allowedRoots": [self.root / "origins"], "stateDir": self.root / "state"}
        return Settings.model_validate(base | self.config)

    @property
    def worktrees(self):
        return Worktrees(self.settings)

    async def prepare(self, name="child", *, read_only=False, **checkout):
        checkout = self.sample.checkout(f"work/{name}") | checkout
        return await self.worktrees.prepare(name, **checkout, read_only=read_only, new_branch=f"evex/{name}")

    async def prepare_by_path(self, name="child", **more):
        return await self.prepare(
            name, **{"repository": str(self.sample.origin), "branch": None, "head_sha": None} | more
        )

    async def deliver(self, worktree, *checks, **more):
        """Commit and publish as at the end of a turn. Returns the evidence."""
        await self.worktrees.commit(worktree, "Do the work")
        evidence = await self.evidence(worktree, checks=checks, **more)
        assert await self.worktrees.publish(worktree, evidence.head_sha) is None
        return evidence

    async def run(self, worktree, command, **check):
        """What a shell command prints as a check."""
        self.config["checks"] = {"it": {"command": ["sh", "-c", command], **check}}
        [result] = (await self.evidence(worktree, checks=["it"])).checks
        assert not result.could_not_run, result
        return result.output

    def configure(self, folder=None, **entry):
        self.config["projects"] = {str(folder or self.sample.origin): entry}

    async def evidence(self, worktree, **more):
        return await self.worktrees.evidence(worktree, **{"read_only": False, "allowed_paths": (), "checks": ()} | more)


@pytest.fixture
def place(tmp_path):
    root = tmp_path / "work space"
    return Place(root, make_mirror(root))
