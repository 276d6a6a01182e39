"""Tells which Children's worktrees are still in use, with no daemon running."""

import asyncio
from contextlib import aclosing
from pathlib import Path

from evex.missions.questions import Questions
from evex.missions.roster import Roster
from evex.missions.spool import Spool
from evex.providers.local import records
from evex.providers.openhands.provider import OpenHands
from evex.service.keys import open_control, openhands_client
from evex.settings import Settings
from evex.system.database import read_without_daemon


async def unfinished_worktrees(settings: Settings) -> set[Path]:
    """A Child that cannot be seen from here counts as unfinished."""
    control, authority = open_control(lambda: settings)
    roster = Roster(control)
    known = {child_id for main_id in await roster.main_ids() for child_id in await roster.ids_of(main_id)}
    seen = await asyncio.to_thread(read_without_daemon, settings.state_dir, lambda db: records.sightings(db, None))
    if client := openhands_client(settings):
        async with aclosing(client):
            seen += await OpenHands(client, lambda: settings).survey()
    # An EVEX with another stateDir can give a Child the same id, and then the record bears its signature.
    ours = {child.id for main_id in await roster.main_ids() for child in await roster.children_of(main_id)}
    settled = {sighting.child.id for sighting in seen if sighting.settled} - await Questions(control).open_ids()
    over = (settled | await authority.canceled_ids()) - (known - ours)
    owed = {child_id for name in ("orders", "outbox") for child_id in await Spool(control, name).child_ids()}
    unfinished = (known | {sighting.child.id for sighting in seen}) - over | owed
    return {settings.workspace_root / "delivery" / f"child-{child_id}" for child_id in unfinished}
