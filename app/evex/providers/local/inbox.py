from evex.core.messages import Message
from evex.system.database import Database
from evex.system.events import Events


class HostInbox:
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
