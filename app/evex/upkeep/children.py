"""Prunes the records of Children whose work is over and whose worktree `evex clean` has removed."""

import asyncio
import os
from dataclasses import dataclass
from functools import partial

from evex.core.missions import LOCAL, Child
from evex.core.ports import Sighting
from evex.core.wakes import DELETED
from evex.missions.local import records
from evex.missions.service import Missions
from evex.system.database import Connection, Database
from evex.turns.pruning import forget, is_needed


@dataclass(frozen=True)
class ChildPruner:
    """While its worktree exists a Child can be resumed, and its record is how `evex clean` knows that it is over."""

    missions: Missions
    database: Database | None

    async def prune(self, before: float) -> None:
        sightings = await self.missions.statuses.of_all()
        with_children = {one.child.main_id for one in sightings}
        for sighting in sightings:
            if sighting.child.id not in with_children and await self._is_over(sighting, before):
                await self._forget(sighting.child, before)

    async def _is_over(self, sighting: Sighting, before: float) -> bool:
        child = sighting.child
        # The record of a conversation that still exists would only be rebuilt from its tags.
        is_ours_to_end = child.provider == LOCAL or sighting.status == DELETED
        if not (is_ours_to_end and sighting.settled and (sighting.updated_at or child.created_at) < before):
            return False
        return not await asyncio.to_thread(os.path.lexists, child.worktree.path)

    async def _forget(self, child: Child, before: float) -> None:
        async with self.missions.files.lock(f"create-{child.main_id}"):  # its key is about to be free
            if self.database and not await self.database.write(partial(_forget_history, child, before)):
                return
            await self.missions.forget(child)


def _forget_history(child: Child, before: float, db: Connection) -> bool:
    """False if some of it is unread or recent."""
    owner = records.OWNER_PREFIX + child.id
    if is_needed(db, child.id, before, owner=owner):
        return False
    forget(db, child.id, owner=owner)
    records.remove_child(db, child.id)
    return True
