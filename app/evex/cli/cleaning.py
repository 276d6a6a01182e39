"""Tells which worktrees are still in use, with no daemon running."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path

from evex.missions.local import records
from evex.missions.questions import Questions
from evex.missions.queue import MessageQueue
from evex.missions.store import ChildStore
from evex.openhands.provider import OpenHands
from evex.settings import Settings
from evex.system.database import read_without_daemon
from evex.wiring.keys import open_control, openhands_client
from evex.workboards.names import folders_in_use, prefix
from evex.workboards.store import folder_prefixes, open_boards


async def unfinished_worktrees(settings: Settings, present: Sequence[Path]) -> set[Path]:
    return await _of_children(settings) | await _of_boards(settings, present)


async def _of_children(settings: Settings) -> set[Path]:
    """A Child that cannot be seen from here counts as unfinished."""
    files, tokens = open_control(lambda: settings)
    store = ChildStore(files)
    known = {child_id for main_id in await store.main_ids() for child_id in await store.ids_of(main_id)}
    seen = await asyncio.to_thread(read_without_daemon, settings.state_dir, lambda db: records.sightings(db, None))
    if client := openhands_client(settings):
        async with aclosing(client):
            seen += await OpenHands(client, lambda: settings).survey()
    # An EVEX with another stateDir can give a Child the same id, and then the record bears its signature.
    ours = {child.id for main_id in await store.main_ids() for child in await store.children_of(main_id)}
    settled = {sighting.child.id for sighting in seen if sighting.settled}
    done = settled - await Questions(files).open_ids()
    anothers = known - ours
    over = (done | await tokens.canceled_ids()) - anothers
    owed = {child_id for name in ("orders", "outbox") for child_id in await MessageQueue(files, name).child_ids()}
    unfinished = ({*known, *(sighting.child.id for sighting in seen)} - over) | owed
    return {settings.workspace_root / "delivery" / f"child-{child_id}" for child_id in unfinished}


async def _of_boards(settings: Settings, present: Sequence[Path]) -> set[Path]:
    """The worktrees that boards still need, those of another `stateDir` included."""

    def find() -> set[Path]:
        ours = folder_prefixes(settings.state_dir)
        paths = {path for path in present if path.name.startswith(prefix("")) and not path.name.startswith(ours)}
        delivery = settings.workspace_root / "delivery"
        for id, board in open_boards(settings.state_dir).items():
            paths.update(map(delivery.joinpath, folders_in_use(board)) if board else delivery.glob(f"{prefix(id)}-*"))
        return paths

    return await asyncio.to_thread(find)
