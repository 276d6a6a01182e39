"""Reads a task's events: which belong to a call, what they answer, and whether the task has come to rest."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from evex.manus.rules.requests import Action, Boundary, ManusRequest

TaskId = Annotated[str, Field(pattern=r"^[A-Za-z0-9]{22}$")]

_QUESTIONS = ("messageAskUser", "cascadeAskUser")
_OWN_JOB = "cascadeJobCall"
_NAME = re.compile(r"[A-Za-z0-9_-]{1,200}")


class Received(BaseModel):
    """Manus adds fields, so unknown ones are ignored."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Attachment(Received):
    type: str | None = None
    filename: str | None = None
    content_type: str | None = None
    url: str | None = None


class Said(Received):
    content: str | None = None
    attachments: list[Attachment] | None = None


class Awaited(Received):
    waiting_for_event_id: str | None = None
    waiting_for_event_type: str | None = None


class StatusUpdate(Received):
    agent_status: str | None = None
    status_detail: Awaited | None = None


class TaskEvent(Received):
    id: str
    type: str
    timestamp: int
    user_message: Said | None = None
    assistant_message: Said | None = None
    error_message: Said | None = None
    status_update: StatusUpdate | None = None

    @property
    def status(self) -> str | None:
        if self.type == "user_stop":
            return "stopped"
        return self.status_update.agent_status if self.status_update else None

    @property
    def action(self) -> Action | None:
        if self.status != "waiting" or not self.status_update:
            return None
        awaited = self.status_update.status_detail or Awaited()
        names = awaited.waiting_for_event_id, awaited.waiting_for_event_type
        id, type = (name if name and _NAME.fullmatch(name) else "unknown" for name in names)
        return Action(event_id=id, event_type=type)

    def is_after(self, boundary: Boundary) -> bool:
        return self.timestamp >= boundary.timestamp and self.id not in boundary.ids


class MessagePage(Received):
    task_id: str | None = None
    messages: list[TaskEvent]
    has_more: bool = False
    next_cursor: str | None = None


class Task(Received):
    id: str
    status: str | None = None
    title: str | None = None
    credit_usage: float | None = Field(None, allow_inf_nan=False)
    has_running_background_jobs: bool | None = None


class Detail(Received):
    task: Task


class Tasks(Received):
    data: list[Task]
    has_more: bool = False
    next_cursor: str | None = None


class Receipt(Received):
    task_id: TaskId
    confirmed: bool | None = None


@dataclass(frozen=True)
class Rest:
    move: str
    action: Action | None = None


def boundary_of(events: Sequence[TaskEvent]) -> Boundary:
    newest = max((event.timestamp for event in events), default=-1)
    return Boundary(timestamp=newest, ids=tuple(event.id for event in events if event.timestamp == newest))


def events_of(call: ManusRequest, events: Sequence[TaskEvent]) -> list[TaskEvent]:
    """Of a task's events, oldest first, those that this call caused. None means that it has not shown up yet."""
    fresh = [event for event in events if event.is_after(call.boundary)]
    if call.verb == "task.confirmAction":
        return [event for event in fresh if not (event.action and event.action.event_id == call.body["event_id"])]
    if call.verb == "task.create":
        return fresh
    # What comes before our own message may be a straggler of the previous turn. Manus can rewrite a long message.
    sent = [place for place, event in enumerate(fresh) if event.type == "user_message"]
    ours = [place for place in sent if (fresh[place].user_message or Said()).content == call.body["message"]["content"]]
    return fresh[(ours or sent)[0] :] if sent else []


def may_be_at_rest(events: Sequence[TaskEvent]) -> bool:
    return any(event.status != "running" for event in _last_statuses(events))


def rest_of(events: Sequence[TaskEvent], task: Task) -> Rest | None:
    """How the task has come to rest, if it has."""
    last = _last_statuses(events)
    if len({event.status for event in last}) > 1:  # their order within a millisecond means nothing
        last = [event for event in last if event.status == task.status]
    if not last or task.status == "running":
        return None
    match last[-1].status, last[-1].action:
        case "stopped", _ if not task.has_running_background_jobs:
            return Rest("finish")
        case "error", _:
            return Rest("err")
        case "waiting", Action() as action if action.event_type != _OWN_JOB:
            return Rest("ask") if action.event_type in _QUESTIONS else Rest("wait", action)
    return None


def _last_statuses(events: Sequence[TaskEvent]) -> list[TaskEvent]:
    statuses = [event for event in events if event.status]
    return [event for event in statuses if event.timestamp == statuses[-1].timestamp]
