"""Which host hears of what.

News is for the connection that asked for the work, and stays unread until that connection has received it. If the
connection has gone, the news is for a host of the same project that connected later. Any host may look at a subject
by its id; that takes nothing from a live one.

The news in one answer is a parcel. While it is on its way no host is given it again, and it stays unread until the
connection says that its host has read it. So a crash cannot lose a message.
"""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakValueDictionary

from evex.core.grants import Hearer
from evex.core.host import Host
from evex.core.model import Json
from evex.core.sizes import REPLY_BYTES, fitting_items, json_bytes
from evex.sessions.look import AMONG, BATCH, Look, json_list, project_of_subject
from evex.sessions.places import project_of
from evex.settings import CurrentSettings
from evex.system.database import Connection, Database
from evex.system.events import Event, Events
from evex.system.trees import was_running_at

_PENDING_BYTES = 9_000


def record_follower(db: Connection, host: Host, project: str, subject: str) -> None:
    db.execute("REPLACE INTO readers VALUES (?, ?, ?)", (host.connection_id, host.pid, time.time()))
    db.execute("REPLACE INTO followers VALUES (?, ?, ?)", (subject, project, host.connection_id))
    claim = "UPDATE events SET reader = ? WHERE subject = ? AND unread AND reader IS NULL"
    db.execute(claim, (host.connection_id, subject))


@dataclass(eq=False)
class Parcel:
    """The news in one answer."""

    events: dict[int, str] = field(default_factory=dict)  # with the subject of each
    dropped: bool = False  # the answer will not be read
    marked_read: list[int] = field(default_factory=list)  # those that were unread until it was received


# A connection sets it for each call that it serves.
current_parcel: ContextVar[Parcel | None] = ContextVar("current_parcel", default=None)


@dataclass
class _Visit:
    """What is known of one connection while it lasts."""

    parcels: set[Parcel] = field(default_factory=set)  # on their way
    shown: dict[str, int] = field(default_factory=dict)  # for each subject named by id, the last event shown

    @property
    def unsettled(self) -> set[int]:
        return {id for parcel in self.parcels for id in parcel.events}


class News:
    def __init__(self, settings: CurrentSettings, database: Database, events: Events) -> None:
        # Each lists the subjects of a project that have more to say. One stays listed until its news is stored.
        self.sources: list[Callable[[str], Awaitable[set[str]]]] = []
        self._settings = settings
        self._database = database
        self._events = events
        self._hosts: WeakValueDictionary[str, Host] = WeakValueDictionary()
        self._visits: WeakKeyDictionary[Host, _Visit] = WeakKeyDictionary()

    async def project(self, host: Host) -> str:
        self._visit(host)
        host.project = host.project or await asyncio.to_thread(project_of, self._settings(), host.cwd)
        return host.project

    async def follow(self, host: Host, subject: str) -> None:
        """From now on, news of the subject is for this connection."""
        project = await self.project(host)
        await self._database.write(lambda db: record_follower(db, host, project, subject))

    async def wait(
        self, host: Host, *, ids: Collection[str] | None, after: int | None, wait_sec: float, pending: set[str]
    ) -> Json:
        """Reply once there is news or nothing to wait for. `pending` is kept up to date meanwhile."""
        project = await self.project(host)
        projects = (
            await self._database.read(lambda db: {project_of_subject(db, id) for id in ids}) if ids else {project}
        )
        deadline = asyncio.get_running_loop().time() + wait_sec
        while True:
            change = self._events.next_change()
            # In this order: what stops being pending has stored its news by then.
            busy = {subject for source in self.sources for each in projects for subject in await source(each)}
            look = Look(
                host=host,
                ids=ids,
                after=after,
                busy=busy,
                shown=self._visit(host).shown,
                in_flight=self._in_flight(host),
                is_live=self._is_live,
            )
            rows, awaited, latest = await self._database.read(look.run)
            pending.clear()
            pending.update(awaited)
            on_their_way = self._visit(host).unsettled if after is None else set()
            rows = [row for row in rows if row["id"] not in on_their_way]
            idle = not (pending or (host.whole_project and not ids))
            if rows or idle or asyncio.get_running_loop().time() >= deadline:
                return self._reply(host, rows, pending, latest)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await change.wait()

    async def told(self, host: Host, project: str, subject: str, key: str) -> None:
        """The reply that is about to go out holds this news, so `wait` need not repeat it."""
        if event_id := await self._database.read(lambda db: self._events.find(db, project, subject, key)):
            self._sent(host, [(event_id, subject)])

    def pack(self, host: Host, parcel: Parcel, events: list[tuple[int, str]]) -> Parcel:
        """These events, each with its subject, are on their way to the host."""
        if events and not parcel.dropped:
            visit = self._visit(host)
            visit.parcels.add(parcel)
            parcel.events.update(events)
            for event_id, subject in events:
                if subject in visit.shown:
                    visit.shown[subject] = max(visit.shown[subject], event_id)
        return parcel

    async def received(self, host: Host, parcel: Parcel) -> None:
        def mark(db: Connection) -> None:
            # The subject too, because a shim may bring a receipt that was made out for another database.
            query = f"SELECT id, subject, reader FROM events WHERE unread AND id {AMONG}"
            rows = [row for row in db.execute(query, (json_list(sent),)) if row["subject"] == sent[row["id"]]]
            if host.whole_project:
                db.execute(f"UPDATE events SET watched = 1 WHERE id {AMONG}", (json_list(row["id"] for row in rows),))
                return
            own = [row["id"] for row in rows if row["reader"] == me or not self._is_live(db, row["reader"])]
            db.execute(f"UPDATE events SET unread = 0, reader = ? WHERE id {AMONG}", (me, json_list(own)))
            parcel.marked_read = own

        me, sent = host.connection_id, dict(parcel.events)
        await self._database.write(mark)
        self._visit(host).parcels.discard(parcel)

    def drop(self, host: Host, parcel: Parcel) -> None:
        """The host will not read this answer, so its news is to be told again."""
        visit, parcel.dropped = self._visit(host), True
        visit.parcels.discard(parcel)
        for subject in parcel.events.values():
            visit.shown.pop(subject, None)
        self._events.wake()

    async def take_back(self, host: Host, parcel: Parcel) -> None:
        """Drop an answer that may have been counted as received."""

        def mark_unread(db: Connection) -> None:
            db.execute(f"UPDATE events SET unread = 1 WHERE id {AMONG}", (json_list(parcel.marked_read),))

        try:
            if parcel.events:
                await self._database.write(mark_unread)
        finally:
            self.drop(host, parcel)

    async def goodbye(self, host: Host) -> None:
        """For a caller in this process, which has no connection to vouch for it: it has read every answer."""
        for parcel in list(self._visit(host).parcels):
            await self.received(host, parcel)

    def left(self, host: Host) -> None:
        """What it has not read is now for a later host, which may be waiting already."""
        host.connected = False
        self._events.wake()

    def _is_live(self, db: Connection, reader: str | None) -> bool:
        if host := self._hosts.get(reader or ""):
            return host.connected
        row = db.execute("SELECT * FROM readers WHERE id = ?", (reader,)).fetchone()
        return bool(row and row["pid"] and was_running_at(row["pid"], row["seen"]))

    def _visit(self, host: Host) -> _Visit:
        if host not in self._visits:
            self._hosts[host.connection_id] = host
        return self._visits.setdefault(host, _Visit())

    def _in_flight(self, host: Host) -> set[int]:
        takers = [other for other in self._visits if other is host or (other.connected and not other.whole_project)]
        return {id for taker in takers for id in self._visits[taker].unsettled}

    def _reply(self, host: Host, rows: list[sqlite3.Row], pending: set[str], latest: int) -> Json:
        listed = fitting_items(sorted(pending), _PENDING_BYTES)
        events = list(map(Event.from_row, rows))
        messages = fitting_items(
            ({**event.data, "id": event.subject, "kind": event.kind} for event in events),
            REPLY_BYTES - json_bytes(listed),
        )
        sent = events[: len(messages)]
        self._sent(host, [(event.id, event.subject) for event in sent])
        more = len(sent) < len(events) or len(events) >= BATCH
        reply = {"messages": messages, "pending": listed, "cursor": sent[-1].id if more else latest}
        unlisted = {"pending_count": len(pending)} if len(listed) < len(pending) else {}
        return {**reply, **unlisted, **({"more": True} if more else {})}

    def _sent(self, host: Host, events: list[tuple[int, str]]) -> None:
        self.pack(host, current_parcel.get() or Parcel(), events)

    async def hearer_of(self, host: Host, subject: str) -> Hearer:
        def look(db: Connection) -> Hearer:
            row = db.execute("SELECT reader FROM followers WHERE subject = ?", (subject,)).fetchone()
            if row and row["reader"] == host.connection_id:
                return "this host"
            return "another host" if row and self._is_live(db, row["reader"]) else "no live host"

        return await self._database.read(look)

    async def has_unread(self, host: Host, subject: str) -> bool:
        sent, query = self._in_flight(host), "SELECT id FROM events WHERE unread AND subject = ?"
        return await self._database.read(lambda db: any(id not in sent for (id,) in db.execute(query, (subject,))))
