"""Rebuilds what is owed: on start, after losing a Provider, and when another replica dies."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from uuid import uuid4

from evex.core.errors import EvexError
from evex.core.messages import MISSION_KEY
from evex.core.missions import Child
from evex.core.ports import Inbox, Provider
from evex.missions.queue import MessageQueue
from evex.missions.sender import Sender
from evex.missions.signed_files import SignedFiles
from evex.missions.store import ChildStore
from evex.missions.supervisor import Supervisor
from evex.missions.tokens import Tokens
from evex.system.locks import try_lock, unlock
from evex.system.reconciler import Reconciler
from evex.system.signals import Signal
from evex.system.tasks import Background

log = logging.getLogger(__name__)

TAKEOVER_SEC = 1
_TIDY_EVERY_SEC = 3600


@dataclass(kw_only=True)
class Recovery:
    """The Providers' listener."""

    files: SignedFiles
    providers: Mapping[str, Provider]
    inboxes: Mapping[str, Inbox]
    store: ChildStore
    tokens: Tokens
    sender: Sender
    supervisor: Supervisor
    orders: MessageQueue
    outbox: MessageQueue

    def __post_init__(self) -> None:
        self.rested: Signal[None] = Signal()
        # One for each source, so that a Provider that is down holds up no other.
        self.reconciler: Reconciler[Provider | None] = Reconciler(self._sweep, lambda source: self.rested.send(None))

    def changed(self, child: Child) -> None:
        self.supervisor.changed(child)

    def lost_track(self) -> None:
        self.reconciler.request("control", None)
        for name, provider in self.providers.items():
            self.reconciler.request(name, provider)

    @asynccontextmanager
    async def as_replica(self) -> AsyncIterator[None]:
        """Hold a lock for as long as we live. A replica that finds it free takes over what we leave."""
        name = uuid4().hex
        try:
            alive = await asyncio.to_thread(try_lock, self.files.root / "replicas" / name)
        except OSError as error:
            raise EvexError(
                "WORKSPACE_UNWRITABLE",
                f"Cannot write in {self.files.root}: {error.strerror}. "
                "Set workspace.root to a folder that EVEX can write and its agents see at the same path.",
            ) from None
        self.lost_track()
        background = Background()
        background.start(self._keep_watch(name))
        try:
            yield
        finally:
            await background.close()
            if alive:
                alive.close()

    async def _keep_watch(self, own_name: str) -> None:
        for tick in itertools.count():
            try:
                if await asyncio.to_thread(self._bury_dead_replicas, own_name):
                    self.lost_track()
                if not tick % (_TIDY_EVERY_SEC // TAKEOVER_SEC):
                    await asyncio.to_thread(self.tokens.tidy)
            except OSError as error:
                log.warning("cannot read control/", extra={"cause": error.strerror})
            await asyncio.sleep(TAKEOVER_SEC)

    def _bury_dead_replicas(self, own_name: str) -> bool:
        others = [name for name in self.files.names("replicas") if name != own_name]
        dead = [lock for name in others if (lock := try_lock(self.files.root / "replicas" / name))]
        for lock in dead:
            unlock(lock)
        return bool(dead)

    async def _sweep(self, provider: Provider | None) -> None:
        if provider is None:
            for entry in await self.outbox.all_pending():
                if self._is_ours(entry.child):
                    self.sender.look_at(entry.child)
            owed = [entry.child for entry in await self.orders.all_pending()]
            owed += await self.store.with_open_turns()  # one that was deleted is in no Provider's survey
        else:
            owed = [
                sighting.child
                for sighting in await provider.survey()
                if self._is_ours(sighting.child)
                and await self._is_admitted(provider, sighting.child)
                and not sighting.settled
            ]
        for child in filter(self._is_ours, owed):
            self.changed(child)

    def _is_ours(self, child: Child) -> bool:
        """Another install may use the same OpenHands, or the same workspace with other paths turned on."""
        in_workspace = child.worktree.path.is_relative_to(self.files.root.parent)
        return in_workspace and child.provider in self.providers and child.inbox in self.inboxes

    async def _is_admitted(self, provider: Provider, child: Child) -> bool:
        if await self.store.get(child.main_id, child.id):
            return True
        # Its gate was deleted, or signed by a key that has been dropped.
        if admitted := await provider.holds(child.id, child.message("MISSION", MISSION_KEY)):
            await self.store.admit(child)
        return admitted
