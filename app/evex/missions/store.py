"""Which Children have been admitted, which have a turn open, and what they have reported in it."""

import asyncio
from pathlib import Path

from evex.core.capabilities import Capability
from evex.core.errors import EvexError
from evex.core.missions import Child
from evex.core.model import Model
from evex.missions.signed_files import SignedFiles

_MAX_REMEMBERED = 10_000


class Reported(Model):
    checkout_state: str | None = None  # at its last RESULT


class ChildStore:
    """An admitted Child has a file, which is the gate that opens its tools. Providers can rebuild all of these."""

    def __init__(self, files: SignedFiles) -> None:
        self._files = files
        self._admitted: dict[str, Child] = {}

    def gate(self, child: Child) -> Path:
        return self._files.root / f"admitted/{child.main_id}/{child.id}"

    async def admit(self, child: Child) -> None:
        await asyncio.to_thread(self._files.write, f"admitted/{child.main_id}/{child.id}", child)
        self._remember(child)

    async def dismiss(self, child: Child) -> None:
        self._admitted.pop(child.id, None)
        await asyncio.to_thread(self.gate(child).unlink, missing_ok=True)

    async def get(self, main_id: str, child_id: str) -> Child | None:
        return self._admitted.get(child_id) or await asyncio.to_thread(self._load, main_id, child_id)

    async def holder(self, capability: Capability) -> Child:
        if child := await self.get(capability.main_id, capability.holder_id):
            return child
        raise EvexError("NOT_ADMITTED", "You have no Mission yet, so you may use no tool. Reply in plain text.")

    async def ids_of(self, main_id: str) -> list[str]:
        return await asyncio.to_thread(self._files.names, f"admitted/{main_id}")

    async def children_of(self, main_id: str) -> list[Child]:
        def read() -> list[Child]:
            ids = self._files.names(f"admitted/{main_id}")
            return [
                child for child_id in ids if (child := self._admitted.get(child_id) or self._load(main_id, child_id))
            ]

        return await asyncio.to_thread(read)

    async def main_ids(self) -> list[str]:
        return await asyncio.to_thread(self._files.names, "admitted")

    async def open_turn(self, child: Child) -> None:
        """Noted here as well as by its Provider, which may lose the Child altogether."""
        await asyncio.to_thread(self._files.mark, f"working/{child.main_id}.{child.id}")

    async def close_turn(self, child: Child) -> None:
        def remove() -> None:
            self._files.remove(f"reported/{child.id}")
            self._files.remove(f"working/{child.main_id}.{child.id}")

        await asyncio.to_thread(remove)

    async def has_open_turn(self, child: Child) -> bool:
        return await asyncio.to_thread(self._files.has, f"working/{child.main_id}.{child.id}")

    async def ids_with_open_turns(self) -> set[str]:
        return {name.partition(".")[2] for name in await asyncio.to_thread(self._files.names, "working")}

    async def with_open_turns(self) -> list[Child]:
        names = await asyncio.to_thread(self._files.names, "working")
        ids = [name.partition(".") for name in names]
        return [child for main_id, _, child_id in ids if (child := await self.get(main_id, child_id))]

    def note_report(self, child: Child, checkout_state: str | None) -> None:
        """Blocks. A Child cannot be tagged while it is inside its call, so this waits here for its turn to end."""
        name = f"reported/{child.id}"
        if checkout_state or not self._files.has(name):
            self._files.write(name, Reported(checkout_state=checkout_state))

    async def report(self, child: Child) -> Reported | None:
        return await asyncio.to_thread(self._files.read, f"reported/{child.id}", Reported)

    async def forget_report(self, child: Child) -> None:
        await asyncio.to_thread(self._files.remove, f"reported/{child.id}")

    def _load(self, main_id: str, child_id: str) -> Child | None:
        if child := self._files.read(f"admitted/{main_id}/{child_id}", Child):
            self._remember(child)
        return child

    def _remember(self, child: Child) -> None:
        if len(self._admitted) >= _MAX_REMEMBERED:
            self._admitted.clear()
        self._admitted[child.id] = child
