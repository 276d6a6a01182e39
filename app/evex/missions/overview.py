"""Every Child at a glance, for people. All of it is a cache of what the Providers and Inboxes hold."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from evex.core.errors import EvexError
from evex.core.missions import Child
from evex.core.model import Json
from evex.core.ports import Inbox, Sighting
from evex.missions.statuses import Statuses

_GIST_CHARS = 500


@dataclass(frozen=True, kw_only=True)
class Concern:
    """Why a Child may need a person."""

    kind: str  # "question", "failure" or "violation"
    text: str
    message_id: str
    options: Json | None = None


def concern_in(message: Json) -> Concern | None:
    if message["kind"] == "NEEDS_INPUT":
        kind, text = "question", message.get("question") or message["summary"]
    elif message.get("status", "finished") != "finished":
        kind, text = "failure", message.get("error") or message["status"]
    elif violations := message.get("evidence", {}).get("violations"):
        kind, text = "violation", "; ".join(violations)
    elif failed := [check for check in message.get("evidence", {}).get("checks", []) if not check["passed"]]:
        verdict = "could not run" if all(check.get("could_not_run") for check in failed) else "failed"
        kind, text = "failure", f"Checks {verdict}: {', '.join(check['name'] for check in failed)}"
    else:
        return None
    gist = text if len(text) <= _GIST_CHARS else f"{text[:_GIST_CHARS]}…"
    return Concern(kind=kind, text=gist, message_id=message["message_id"], options=message.get("options"))


class Overview:
    def __init__(self, statuses: Statuses, inboxes: Mapping[str, Inbox], faults: Mapping[str, str]) -> None:
        self.sightings: dict[str, Sighting] = {}
        self._statuses = statuses
        self._faults = faults
        self._inboxes = inboxes
        self._stale: dict[str, Child] | None = None  # None: all are
        self._cursors: dict[str, str] = {}  # how far each Main's messages have been read
        self._concerns: dict[str, Concern | None] = {}  # from each Child's latest message
        self._refreshing = asyncio.Lock()

    def forget(self, child: Child | None = None) -> None:
        """This Child, or any, may have changed."""
        if child is None:
            self._stale = None
        elif self._stale is not None:
            self._stale[child.id] = child

    def concern(self, sighting: Sighting) -> Concern | None:
        """A concern lapses when its Child is resumed or canceled."""
        if fault := self._faults.get(sighting.child.id):
            return Concern(kind="failure", text=f"Its Main cannot be reached. {fault}", message_id="undelivered")
        has_lapsed = sighting.status in ("running", "queued", "canceling", "canceled")
        return None if has_lapsed else self._concerns.get(sighting.child.id)

    async def refresh(self) -> None:
        async with self._refreshing:
            stale, self._stale = self._stale, {}
            if stale == {}:
                return
            try:
                await self._reload(stale)
            except BaseException:
                self._stale = None
                raise

    async def child(self, child_id: str) -> Child:
        await self.refresh()
        if child_id not in self.sightings:
            raise EvexError("UNKNOWN_CHILD", "There is no such Child. Go back to the overview.")
        return self.sightings[child_id].child

    async def messages(self, child: Child) -> list[Json]:
        """All that went down to the Child or came up from it, oldest first."""
        down = await self._inboxes[child.provider].history(child.id, about=child.id)
        up = await self._inboxes[child.inbox].history(child.main_id, about=child.id)
        return sorted([*down, *up], key=lambda message: message["sent_at"])

    async def _reload(self, stale: dict[str, Child] | None) -> None:
        found = await (self._statuses.of_all() if stale is None else self._statuses.of_some([*stale.values()]))
        seen = {one.child.id: one for one in found}
        changed = [one.child for one in seen.values() if stale or one != self.sightings.get(one.child.id)]
        for main_id, inbox in {child.main_id: child.inbox for child in changed if child.inbox in self._inboxes}.items():
            for message in await self._inboxes[inbox].history(main_id, after=self._cursors.get(main_id)):
                self._cursors[main_id] = message["message_id"]
                if message["child_id"] != main_id and message["kind"] != "NAVIGATION":
                    self._concerns[message["child_id"]] = concern_in(message)
        kept = {} if stale is None else {key: one for key, one in self.sightings.items() if key not in stale}
        self.sightings = kept | seen
