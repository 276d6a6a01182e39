"""Messages that are accepted but not yet handed over."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from pydantic import Field

from evex.core.errors import EvexError, Unavailable
from evex.core.messages import Message
from evex.core.missions import Checkout, Child
from evex.core.model import Model
from evex.core.wakes import undeliverable_wake
from evex.missions.refusals import Refusals
from evex.missions.rules.states import OrderKind
from evex.missions.signed_files import SignedFiles
from evex.system.metrics import DELIVERY_SECONDS, MESSAGES
from evex.system.process import despite_cancellation

log = logging.getLogger(__name__)
GONE = "gone"  # the outcome of a message that another replica dealt with
MAX_WAITING = 256
_TRIED = ".tried"
_NEVER_REFUSED = ("MISSION", "CANCEL_MISSION", "RECOVERY_WAKE", "ANSWERED")


class PendingMessage(Model):
    child: Child
    message: Message
    accepted_at: float = Field(default_factory=time.time)
    checkout_state: str | None = None  # a fingerprint, taken with a RESULT's evidence
    tried: bool = Field(False, exclude=True)  # a post went out and may have arrived, or may still
    checkout: Checkout | None = None  # of a Mission, until it has been made
    notice: Message | None = None  # for the Child's Main, of an order that somebody else gave
    begins_turn: bool = False  # of mail: the rest is only laid before the deputy
    stands_in_for: str | None = None  # the id of a message that could not be delivered

    @property
    def is_mail(self) -> bool:
        """From one of a deputy's Children to the deputy."""
        return self.message.child_id != self.child.id

    @property
    def lacks_evidence(self) -> bool:
        takes_it = self.message.kind in ("RESULT", "RECOVERY_WAKE") and not self.stands_in_for
        return takes_it and bool(self.child.worktree.base_sha) and "evidence" not in self.message.fields

    @property
    def order(self) -> OrderKind:
        if self.is_mail:
            return "mail"
        if self.message.kind == "MISSION":
            return "checkout" if self.checkout else "mission"
        return "cancel" if self.message.kind == "CANCEL_MISSION" else "resume"


@dataclass(eq=False)
class _Caller:
    message: Message
    outcome: asyncio.Future[str | EvexError]
    stored: bool = False


class MessageQueue:
    """One folder of messages for each Child. Only the holder of the folder's lock may hand them over."""

    def __init__(self, files: SignedFiles, name: str) -> None:
        self.refusals = Refusals()
        self._files = files
        self._name = name
        self._callers: dict[str, list[_Caller]] = {}  # by Child
        self._unstored: dict[str, PendingMessage] = {}  # cancels, which a full disk must not hold up

    async def put(self, entry: PendingMessage) -> bool:
        """Store the message so that it survives a crash. False if one with its key is already waiting."""
        try:
            # Whoever is told of it next must find it there, even if our caller has left.
            await despite_cancellation(asyncio.ensure_future(asyncio.to_thread(self._store, entry)))
        except FileExistsError:
            return False
        except OSError as error:
            if entry.message.kind != "CANCEL_MISSION":
                raise Unavailable(
                    "STORAGE_FAILED",
                    f"The message was not accepted, because it could not be stored: {error.strerror}. "
                    "Send it again once the workspace has room.",
                ) from None
            self._unstored[self._file(entry)] = entry
        _note(entry.message, "accepted")
        return True

    async def update(self, entry: PendingMessage) -> None:
        await asyncio.to_thread(self._files.write, self._file(entry), entry)

    async def pending(self, child_id: str) -> list[PendingMessage]:
        """Oldest first."""
        unstored = [entry for entry in self._unstored.values() if entry.child.id == child_id]
        return sorted([*await asyncio.to_thread(self._read, child_id), *unstored], key=lambda one: one.accepted_at)

    async def pending_under_lock(self, child_id: str) -> list[PendingMessage]:
        """The messages, for the holder of the lock. A call that waits for one that is no longer there is told."""
        expected = [caller.message for caller in self._callers.get(child_id, ()) if caller.stored]
        pending = await self.pending(child_id)
        for message in expected:
            if all(entry.message.id != message.id for entry in pending):
                self.answer(message, GONE)
        return pending

    async def child_ids(self) -> list[str]:
        return await asyncio.to_thread(self._files.names, self._name)

    async def all_pending(self) -> list[PendingMessage]:
        def read() -> list[PendingMessage]:
            return [entry for child_id in self._files.names(self._name) for entry in self._read(child_id)]

        return sorted([*await asyncio.to_thread(read), *self._unstored.values()], key=lambda one: one.accepted_at)

    async def mark_tried(self, entry: PendingMessage) -> None:
        await asyncio.to_thread((self._files.root / (self._file(entry) + _TRIED)).touch)

    async def close(
        self, entry: PendingMessage, outcome: str | EvexError, first: Callable[[], None] = lambda: None
    ) -> bool:
        """Delete the message, after `first`, and tell its senders what became of it. False if none was waiting."""
        await asyncio.to_thread(self._delete, entry, first)
        self._unstored.pop(self._file(entry), None)
        self.refusals.forget(entry.message)
        word = outcome if isinstance(outcome, str) else "dropped"
        if word not in ("duplicate", "dropped"):
            DELIVERY_SECONDS.observe(time.time() - entry.accepted_at)
        _note(entry.message, word)
        return self.answer(entry.message, outcome)

    async def set_aside(self, entry: PendingMessage) -> None:
        """Give up on the message, and keep its file where its stand-in says."""
        await self.close(entry, "dropped", first=lambda: self._files.move(self._file(entry), _aside(entry)))

    def stand_in_for(self, entry: PendingMessage, cause: str) -> PendingMessage:
        wake = undeliverable_wake(entry.message, self._files.root / _aside(entry), cause)
        return PendingMessage(child=entry.child, message=wake, stands_in_for=entry.message.id)

    def is_expected(self, message: Message) -> bool:
        return bool(self._waiting_for(message))

    def answer(self, message: Message, outcome: str | EvexError) -> bool:
        """Tell the calls that wait for this message. False if none does."""
        waiting = self._waiting_for(message)
        for caller in waiting:
            caller.outcome.set_result(outcome)
        return bool(waiting)

    @contextmanager
    def expecting(self, message: Message) -> Iterator[Callable[[float], Awaitable[str]]]:
        """Gives a function that waits so many seconds for the stored message's outcome, and else says `queued`."""
        caller = _Caller(message, asyncio.get_running_loop().create_future())
        callers = self._callers.setdefault(message.child_id, [])
        callers.append(caller)

        async def outcome(patience_sec: float) -> str:
            caller.stored = True
            await asyncio.wait([caller.outcome], timeout=patience_sec)
            if isinstance(result := caller.outcome.result() if caller.outcome.done() else "queued", EvexError):
                raise result
            return result

        try:
            yield outcome
        finally:
            callers.remove(caller)
            if not callers:
                del self._callers[message.child_id]

    def _waiting_for(self, message: Message) -> list[_Caller]:
        callers = self._callers.get(message.child_id, ())
        return [caller for caller in callers if caller.message.id == message.id and not caller.outcome.done()]

    def _file(self, entry: PendingMessage) -> str:
        return f"{self._name}/{entry.child.id}/{entry.message.id}"

    def _store(self, entry: PendingMessage) -> None:
        waiting = [name for name in self._files.names(f"{self._name}/{entry.child.id}") if not name.endswith(_TRIED)]
        may_be_refused = not (entry.is_mail or entry.message.kind in _NEVER_REFUSED or entry.message.id in waiting)
        if may_be_refused and len(waiting) >= MAX_WAITING:
            raise EvexError(
                "TOO_MANY_MESSAGES",
                f"The message was not accepted, because {MAX_WAITING} of yours still wait for their recipient. "
                "Send it again later, or end your turn.",
            )
        while True:
            with suppress(FileNotFoundError):  # the folder was removed, being empty, just as we came to write in it
                return self._files.write(self._file(entry), entry, replace=False)

    def _read(self, child_id: str) -> list[PendingMessage]:
        folder = f"{self._name}/{child_id}"
        names = set(self._files.names(folder))
        return [
            entry.model_copy(update={"tried": True}) if name + _TRIED in names else entry
            for name in names
            if not name.endswith(_TRIED) and (entry := self._files.read(f"{folder}/{name}", PendingMessage))
        ]

    def _delete(self, entry: PendingMessage, first: Callable[[], None]) -> None:
        first()
        self._files.remove(self._file(entry) + _TRIED)
        self._files.remove(self._file(entry))
        self._files.remove_if_empty(f"{self._name}/{entry.child.id}")


def _aside(entry: PendingMessage) -> str:
    return f"undelivered/{entry.child.id}/{entry.message.id}"


def _note(message: Message, outcome: str) -> None:
    MESSAGES.labels(message.kind, outcome).inc()
    log.info(f"message {outcome}", extra={"message_id": message.id, "kind": message.kind, "child_id": message.child_id})
