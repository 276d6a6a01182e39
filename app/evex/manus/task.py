"""Reads one task at Manus. Nothing here can change it."""

from evex.core.errors import EvexError
from evex.manus.api import Api, NotFound
from evex.manus.rules.events import Detail, MessagePage, Rest, Task, TaskEvent, Tasks, boundary_of, rest_of
from evex.manus.rules.requests import Action, Boundary

MAX_PAGES = 100
_TASK_PAGES = 5


class Moved(EvexError):
    """The task no longer stands as it did when the call was planned."""


class TaskReader:
    def __init__(self, api: Api, task_id: str) -> None:
        self._api = api
        self._id = task_id
        self._events: list[TaskEvent] = []  # newest first, as Manus lists them

    async def detail(self) -> Task:
        task = (await self._api.get("task.detail", Detail, task_id=self._id)).task
        self._require_own(task.id)
        return task

    async def events(self, since: Boundary) -> list[TaskEvent]:
        """All since the boundary, oldest first. A later call fetches only the pages that are new."""
        known = {event.id for event in self._events}
        fetched: list[TaskEvent] = []
        cursor = None
        for _ in range(MAX_PAGES):
            page = await self._page(cursor)
            fetched += page.messages
            caught_up = any(event.id in known or event.timestamp < since.timestamp for event in page.messages)
            if caught_up or not (page.has_more and (cursor := page.next_cursor)):
                newest: dict[str, TaskEvent] = {}
                for event in (*fetched, *self._events):
                    newest.setdefault(event.id, event)
                self._events = list(newest.values())
                return _oldest_first(self._events)
        raise EvexError("MANUS_TOO_MANY_EVENTS", f"The turn has over {MAX_PAGES} pages of events. Read it in Manus.")

    async def require_ready(self, action: Action | None) -> Boundary:
        """Check that the task still waits for this action, or else for a message, and mark its newest events."""
        try:
            events = _oldest_first((await self._page(None)).messages)
            rest = rest_of(events, await self.detail())
        except NotFound:
            events, rest = [], None
        if action:
            if rest != Rest("wait", action):
                raise Moved("MANUS_WAITING_ACTION_STALE", "Manus no longer waits for that. Call reconcile_manus_task.")
        elif rest not in (Rest("finish"), Rest("ask")):
            # A message would be queued behind other work, or would skip the action that the task waits for.
            raise Moved("MANUS_RECONCILIATION_REQUIRED", "The task has moved on at Manus. Call reconcile_manus_task.")
        return boundary_of(events)

    async def _page(self, cursor: str | None) -> MessagePage:
        page = await self._api.get(
            "task.listMessages", MessagePage, task_id=self._id, order="desc", limit=200, cursor=cursor
        )
        self._require_own(page.task_id or self._id)
        return page

    def _require_own(self, task_id: str) -> None:
        if task_id != self._id:
            raise EvexError("MANUS_BAD_RESPONSE", "Manus answered about another task, which was not read.")


async def task_titled(api: Api, title: str) -> str | None:
    """Finds a task whose id never reached us."""
    cursor = None
    for _ in range(_TASK_PAGES):
        page = await api.get("task.list", Tasks, limit=100, cursor=cursor)
        if found := [task.id for task in page.data if task.title == title]:
            return found[0]
        if not (page.has_more and (cursor := page.next_cursor)):
            break
    return None


def _oldest_first(events: list[TaskEvent]) -> list[TaskEvent]:
    """Events of the same millisecond keep the order that Manus gave them."""
    return sorted(events, key=lambda event: event.timestamp, reverse=True)[::-1]
