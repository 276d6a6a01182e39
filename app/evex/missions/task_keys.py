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
from evex.missions.queue import MessageQueue, PendingMessage
from evex.missions.signed_files import SignedFiles
from evex.missions.store import ChildStore

_KEPT = 64  # an older Child is still found by its id


class _Later(Model):
    ids: tuple[str, ...] = ()  # newest first
    pruned: int = 0


@dataclass(frozen=True, kw_only=True)
class TaskKeys:
    files: SignedFiles
    store: ChildStore
    orders: MessageQueue

    async def named(self, main: Main, name: str) -> Child:
        if children := await self.children(main, name):
            return children[0]
        if _is_id(name) and (child := await self.find(main.id, name)):
            return child
        raise EvexError("UNKNOWN_CHILD", f"You have no Child with the task_key {name!r}. See list_children.")

    async def children(self, main: Main, task_key: str) -> list[Child]:
        """The caller's own first, another live host's last, and else the newest first."""
        ids = [*(await self._later(main.id, task_key)).ids, child_id(main.id, task_key)]
        found = [child for one in ids if (child := await self.find(main.id, one))]
        if len(found) < 2:
            return found
        rank = {child.id: get_args(Hearer).index(await main.hearer_of(child.id)) for child in found}
        return sorted(found, key=lambda child: rank[child.id])

    async def find(self, main_id: str, wanted: str) -> Child | None:
        # Orders first: a Child is admitted before its Mission leaves them.
        child = with_mission(await self.orders.pending(wanted)) or await self.store.get(main_id, wanted)
        return child if child and child.main_id == main_id else None

    async def new_id(self, main_id: str, task_key: str, request_digest: str) -> str:
        """A repeated call gets the same one, and so finds its half-made worktree."""
        first, record = child_id(main_id, task_key), await self._later(main_id, task_key)
        later = [one for one in record.ids if await self.find(main_id, one)]
        if not (later or record.pruned or await self.find(main_id, first)):
            return first
        seed = [task_key, request_digest, str(record.pruned), *later[:1]]
        new = child_id(main_id, "\n".join(seed))  # no key holds a line break
        await self._write(main_id, task_key, _Later(ids=(new, *later[:_KEPT]), pruned=record.pruned))
        return new

    async def retire(self, child: Child) -> None:
        """Before it is pruned. A Child with the same id would inherit its branch."""
        record = await self._later(child.main_id, child.task_key)
        await self._write(child.main_id, child.task_key, record.model_copy(update={"pruned": record.pruned + 1}))

    async def _later(self, main_id: str, task_key: str) -> _Later:
        return await asyncio.to_thread(self.files.read, _file(main_id, task_key), _Later) or _Later()

    async def _write(self, main_id: str, task_key: str, record: _Later) -> None:
        await asyncio.to_thread(self.files.write, _file(main_id, task_key), record)


def with_mission(orders: list[PendingMessage]) -> Child | None:
    """The Child as its waiting Mission has it, which is the record that counts until it is admitted."""
    return next((order.child for order in orders if order.order in ("checkout", "mission")), None)


def _file(main_id: str, task_key: str) -> str:
    return f"keys/{child_id(main_id, task_key)}"


def _is_id(name: str) -> bool:
    try:
        return str(UUID(name)) == name
    except ValueError:
        return False
