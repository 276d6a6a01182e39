"""Which Child a task key names.

A conversation's key names one Child for good. A project lasts for years and has many hosts, so there a key can come to
name several, and each host finds its own first.
"""

import asyncio
from dataclasses import dataclass
from typing import get_args
from uuid import UUID

from evex.core.errors import EvexError
from evex.core.grants import Hearer, Main
from evex.core.missions import Child, child_id
from evex.core.model import Model
from evex.missions.control import Control
from evex.missions.roster import Roster
from evex.missions.spool import Letter, Spool

_KEPT = 64  # an older Child is still found by its id


class _Later(Model):
    ids: tuple[str, ...]  # newest first


@dataclass(frozen=True, kw_only=True)
class TaskKeys:
    control: Control
    roster: Roster
    orders: Spool

    async def named(self, main: Main, name: str) -> Child:
        if children := await self.children(main, name):
            return children[0]
        if _is_id(name) and (child := await self.find(main.id, name)):
            return child
        raise EvexError("UNKNOWN_CHILD", f"You have no Child with the task_key {name!r}. See list_children.")

    async def children(self, main: Main, task_key: str) -> list[Child]:
        """The caller's own first, another live host's last, and else the newest first."""
        ids = [*await self._later(main.id, task_key), child_id(main.id, task_key)]
        found = [child for one in ids if (child := await self.find(main.id, one))]
        if len(found) < 2:
            return found
        rank = {child.id: get_args(Hearer).index(await main.hearer_of(child.id)) for child in found}
        return sorted(found, key=lambda child: rank[child.id])

    async def find(self, main_id: str, wanted: str) -> Child | None:
        # Orders first: a Child is admitted before its Mission leaves them.
        child = with_mission(await self.orders.letters(wanted)) or await self.roster.get(main_id, wanted)
        return child if child and child.main_id == main_id else None

    async def another_id(self, main_id: str, task_key: str, request_digest: str) -> str:
        """For a further Child under the key. A repeated call gets the same one, and so finds its half-made worktree."""
        later = [one for one in await self._later(main_id, task_key) if await self.find(main_id, one)]
        new = child_id(main_id, "\n".join([task_key, request_digest, *later[:1]]))  # no key holds a line break
        record = _Later(ids=(new, *later[:_KEPT]))
        await asyncio.to_thread(self.control.write, _file(main_id, task_key), record)
        return new

    async def _later(self, main_id: str, task_key: str) -> tuple[str, ...]:
        record = await asyncio.to_thread(self.control.read, _file(main_id, task_key), _Later)
        return record.ids if record else ()


def with_mission(orders: list[Letter]) -> Child | None:
    """The Child as its waiting Mission has it, which is the record that counts until it is admitted."""
    return next((order.child for order in orders if order.order in ("checkout", "mission")), None)


def _file(main_id: str, task_key: str) -> str:
    return f"keys/{child_id(main_id, task_key)}"


def _is_id(name: str) -> bool:
    try:
        return str(UUID(name)) == name
    except ValueError:
        return False
