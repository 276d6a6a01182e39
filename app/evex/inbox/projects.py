from evex.core.messages import Message
from evex.core.model import Json
from evex.inbox.events import Event, Events, whole_data
from evex.system.database import Database

# Worded as in the index that keeps this quick among any number of other events.
_TO_THIS_MAIN = "project = :main AND kind IN ('RESULT', 'NEEDS_INPUT', 'NAVIGATION', 'RECOVERY_WAKE')"


class ProjectInbox:
    """A local Main's inbox is the event log, which its hosts read with `wait`."""

    def __init__(self, database: Database, events: Events) -> None:
        self._database = database
        self._events = events

    async def holds(self, recipient_id: str, message: Message) -> bool:
        return bool(
            await self._database.read(lambda db: self._events.find(db, recipient_id, message.child_id, message.id))
        )

    async def deliver(self, recipient_id: str, message: Message, *, again: bool) -> None:
        await self._database.write(
            lambda db: self._events.append(
                db,
                project=recipient_id,
                subject=message.child_id,
                kind=message.kind,
                data=message.as_json(),
                key=message.id,
            )
        )

    async def history(self, recipient_id: str, *, about: str | None = None, after: str | None = None) -> list[Json]:
        since = f"SELECT id FROM events WHERE {_TO_THIS_MAIN} AND key = :after"
        among = (
            "subject = :about AND +project = :main" if about else f"{_TO_THIS_MAIN} AND id >= coalesce(({since}), 0)"
        )
        query, values = (
            f"SELECT * FROM events WHERE {among} ORDER BY id",
            {"main": recipient_id, "about": about, "after": after},
        )
        messages = await self._database.read(
            lambda db: list(whole_data(map(Event.from_row, db.execute(query, values))))
        )
        return [message for message in messages if message["message_id"] != after]
