"""The time limit of a turn. It is read from the conversation's log, so every replica finds the same, at any time."""

import asyncio
import time
from contextlib import aclosing

from evex.core.messages import Message
from evex.core.missions import Child
from evex.core.ports import Listener
from evex.openhands.client import OpenHandsClient, at
from evex.openhands.commands import run_python
from evex.openhands.log import TIME_OUT_KEY, status_in
from evex.settings import CurrentSettings

# The log's times are the server's own and name no zone, so only the server can subtract them.
_SECONDS_BETWEEN = (
    "import sys, time; from datetime import datetime; "
    "times = [datetime.fromisoformat(text).timestamp() for text in sys.argv[1:]] + [time.time()]; "
    "print(times[1] - times[0])"
)


class Deadlines:
    def __init__(self, client: OpenHandsClient, settings: CurrentSettings, listener: Listener) -> None:
        self._client = client
        self._settings = settings
        self._listener = listener
        self._alarms: dict[str, asyncio.TimerHandle] = {}

    def begin(self, child: Child) -> None:
        """A run has just been asked for."""
        self._set_alarm(child, self._settings().limits.child_turn_sec)

    async def overdue(self, child: Child, *, is_running: bool) -> Message | None:
        """The notice to stop it with, if its latest run has passed the limit. Else the listener hears when it could."""
        if child.id in self._alarms:
            return None
        limit_sec = self._settings().limits.child_turn_sec
        run_id, ran_sec = None, time.time() - child.created_at  # no run is older than its Child, and this asks nothing
        if ran_sec >= limit_sec:
            run_id, ran_sec = await self._latest_run(child, is_running)
        if ran_sec >= limit_sec:
            reason = f"The turn was stopped after limits.childTurnSec, {limit_sec} s. resume_mission continues it."
            return child.message("CANCEL_MISSION", f"{TIME_OUT_KEY}{run_id}", reason=f"TURN_TIMED_OUT: {reason}")
        self._set_alarm(child, limit_sec - ran_sec)
        return None

    def forget(self, child: Child) -> None:
        if alarm := self._alarms.pop(child.id, None):
            alarm.cancel()

    def close(self) -> None:
        for alarm in self._alarms.values():
            alarm.cancel()

    def _set_alarm(self, child: Child, delay_sec: float) -> None:
        self.forget(child)
        self._alarms[child.id] = asyncio.get_running_loop().call_later(delay_sec, self._ring, child)

    def _ring(self, child: Child) -> None:
        del self._alarms[child.id]
        self._listener.changed(child)

    async def _latest_run(self, child: Child, is_running: bool) -> tuple[str | None, float]:
        """Its id, and how long it has run or did run."""
        search = f"{at(child.id)}/events/search?sort_order=TIMESTAMP_DESC&kind=ConversationStateUpdateEvent"
        ended_at: list[str] = []
        async with aclosing(self._client.pages(search)) as events:
            async for event in events:
                if (status := status_in(event)) == "running":
                    times = event["timestamp"], *ended_at
                    seconds = await run_python(self._client, _SECONDS_BETWEEN, *times, purpose="time the turn")
                    return event["id"], float(seconds)
                if status and is_running:
                    break  # this run is too new to be in the log
                if status:
                    ended_at = [event["timestamp"]]
        return None, 0
