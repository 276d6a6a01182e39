"""Carries one call from whatever state it is in to the next at which it rests. Each step is stored before the next."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from evex.core.backend import Report
from evex.core.errors import EvexError, Unavailable
from evex.core.model import Json
from evex.core.sizes import fitting_items, to_json, well_formed
from evex.manus.api import Api, Bounced, NotFound, Refused
from evex.manus.rules.events import Receipt, Received, Rest, TaskEvent, events_of, may_be_at_rest, rest_of
from evex.manus.rules.requests import ManusRequest
from evex.manus.store import ManusRequests
from evex.manus.task import TaskReader, task_titled

_POST_LINGER_SEC = 8
_STOP_SEC = 5
_SLOWEST_POLL = 8  # times the first pause
_ATTACHMENT_BYTES = 6000


class ManusRun:
    def __init__(self, api: Api, calls: ManusRequests, call: ManusRequest, report: Report) -> None:
        self._api = api
        self._calls = calls
        self._call = call
        self._report = report
        self._details: Json = {}

    async def run(self, permit: Callable[[], Awaitable[None]]) -> Literal["completed", "waiting"]:
        try:
            while self._call.state == "cleared":
                await self._send(permit)
            if self._call.can("accept"):
                await self._seek()
            return await self._watch()
        except asyncio.CancelledError:
            if self._report.stopped_as != "interrupted":  # otherwise the task goes on, and the next daemon takes it up
                await self._halt("cancel" if self._report.stopped_as else "time_out")
            raise
        finally:
            # Not stored: `Calls.last_sent` reads a call that no turn is at work on in the same way.
            call = self._call.after("leave") if self._call.can("leave") else self._call
            self._report.details = {**call.standing, **self._details}

    async def _send(self, permit: Callable[[], Awaitable[None]]) -> None:
        await self._api.slot(self._call.verb)
        boundary = self._call.boundary
        if self._call.task_id:
            try:
                boundary = await self._reader().require_ready(self._call.action)
            except Unavailable as fault:
                self._note(fault)
                return
        await self._move("post", boundary=boundary)
        # A cancellation must not cut off the answer, which holds the id of a task that is being paid for.
        posting = asyncio.create_task(self._post(permit))
        try:
            await asyncio.shield(posting)
        except asyncio.CancelledError:
            with suppress(EvexError, TimeoutError):
                await asyncio.wait_for(posting, _POST_LINGER_SEC)
            raise

    async def _post(self, permit: Callable[[], Awaitable[None]]) -> None:
        call = self._call
        try:
            await permit()
        except EvexError:
            await self._move("refuse")
            raise
        try:
            receipt = await self._api.post(call.verb, Receipt, call.body)
            if call.verb == "task.confirmAction" and receipt.confirmed is False:
                raise Refused("MANUS_CONFIRMATION_UNACCEPTED", "Manus did not take the decision, and still waits.")
        except Bounced as fault:
            self._note(fault)
            await self._move("bounce")
        except Refused:
            await self._move("refuse")
            raise
        except EvexError as fault:
            self._note(fault)  # it stays `sending`, and is looked for
        else:
            if call.task_id in (None, receipt.task_id) and (call.verb != "task.confirmAction" or receipt.confirmed):
                await self._move("accept", task_id=receipt.task_id)

    async def _seek(self) -> None:
        """Find out by reading whether a POST arrived."""
        task_id, reader = self._call.task_id, self._reader()
        async for overdue in self._looks():
            with self._persisting():
                if not self._call.task_id:
                    task_id = await task_titled(self._api, self._call.body["title"])
                if task_id and (not self._call.task_id or await self._own_events(reader)):
                    await self._move("accept", task_id=task_id)
                    return
                if overdue:
                    await self._move("miss")
                    raise EvexError("MANUS_NOT_ARRIVED", "Manus shows no trace of the request. It was not repeated.")

    async def _watch(self) -> Literal["completed", "waiting"]:
        await self._report.remember(self._call.task_id or "")
        self._report.progress("Manus has the task")
        reader = self._reader()
        async for overdue in self._looks():
            with self._persisting():
                if rest := await self._look(reader, overdue):
                    await self._move(rest.move, action=rest.action)
                    break
        if self._call.state in ("error", "failed"):
            raise EvexError("MANUS_TASK_FAILED", f"The task failed. Manus said: {self._report.stderr or 'nothing'}")
        if self._call.state == "stopped" and not self._answered:
            raise EvexError("MANUS_NO_ANSWER", "The task has stopped with no answer. Continue the session to go on.")
        return "completed" if self._call.state == "stopped" else "waiting"

    async def _look(self, reader: TaskReader, overdue: bool) -> Rest | None:
        try:
            events = await self._own_events(reader)
        except NotFound:
            if overdue:
                await self._give_up(reader)
            return None
        self._details.pop("last_fault", None)
        self._record_output(events)
        if not (may_be_at_rest(events) if events else overdue):
            return None
        try:
            task = await reader.detail()
        except NotFound:
            if overdue:
                await self._give_up(reader)
            return None
        if not events and task.status != "running":
            await self._move("miss")
            raise EvexError("MANUS_MESSAGES_NOT_VISIBLE", "Manus took the request, but shows nothing that came of it.")
        if task.credit_usage is not None:
            self._details["task_credits_used"] = task.credit_usage
        rest = rest_of(events, task)
        halted = any(event.type == "user_stop" for event in events)
        early = rest == Rest("finish") and not (self._answered or halted or overdue)  # the answer can lag the status
        return None if early else rest

    async def _give_up(self, reader: TaskReader) -> None:
        try:
            await reader.detail()
        except NotFound:
            await self._move("vanish")
            raise
        raise EvexError("MANUS_MESSAGES_NOT_VISIBLE", "Manus has the task, but does not show its messages.")

    async def _halt(self, move: str) -> None:
        if self._call.task_id and self._call.state in ("sending", "running"):
            self._details["stop_requested"] = False
            with suppress(EvexError, TimeoutError):
                async with asyncio.timeout(_STOP_SEC):
                    await self._api.slot("task.stop")
                    await self._api.post("task.stop", Received, {"task_id": self._call.task_id})
                    self._details["stop_requested"] = True
        if self._call.can(move):
            await self._move(move)

    async def _looks(self) -> AsyncIterator[bool]:
        """Yields ever more slowly, with whether the visibility grace is over."""
        account = self._api.account
        pause, grace_ends = account.poll_sec, time.monotonic() + account.visibility_grace_sec
        while True:
            yield time.monotonic() >= grace_ends
            await asyncio.sleep(pause)
            pause = min(pause * 1.25, account.poll_sec * _SLOWEST_POLL)

    @contextmanager
    def _persisting(self) -> Iterator[None]:
        """A fault that passes is no reason to give up on a task that is being paid for."""
        try:
            yield
        except Unavailable as fault:
            self._note(fault)

    def _note(self, fault: EvexError) -> None:
        self._report.progress(fault.message)
        self._details["last_fault"] = fault.as_json()

    async def _own_events(self, reader: TaskReader) -> list[TaskEvent]:
        return events_of(self._call, await reader.events(self._call.boundary))

    def _record_output(self, events: Sequence[TaskEvent]) -> None:
        task_id = self._call.task_id or ""
        said = [event.assistant_message for event in events if event.assistant_message]
        files = [
            # A link that names the task would give its id away. The user finds that file in Manus.
            {name: well_formed(value) for name, value in each if value and task_id not in value}
            for message in said
            for each in message.attachments or ()
        ]
        listed = fitting_items(files, _ATTACHMENT_BYTES)
        texts = [message.content for message in said if message.content]
        texts += [f"Attachment: {to_json(file)}" for file in files[len(listed) :]]
        errors = [event.error_message.content or "" for event in events if event.error_message]
        self._report.output = "\n\n".join(texts).replace(task_id, "[task]")
        self._report.stderr = "\n".join(errors).replace(task_id, "[task]")
        if listed:
            self._details["attachments"] = listed

    @property
    def _answered(self) -> bool:
        return bool(self._report.output or "attachments" in self._details or self._call.verb == "task.confirmAction")

    def _reader(self) -> TaskReader:
        return TaskReader(self._api, self._call.task_id or "")

    async def _move(self, move: str, **changes: object) -> None:
        self._call = self._call.after(move, **changes)
        await self._calls.save(self._call)
