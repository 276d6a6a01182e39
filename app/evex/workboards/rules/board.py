"""A board: its items, its lifecycle and what it is waiting for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from evex.core.errors import EvexError
from evex.core.worktrees import Worktree
from evex.workboards.rules.item import Gate, Item, Record
from evex.workboards.rules.plan import ItemPlan, require_sound
from evex.workboards.rules.states import BOARD_MOVES, BoardStatus, moved

SCHEMA_VERSION = 1

Activity = Literal["working", "needs_decision", "finished", "idle"]


class Worker(Record):
    """An agent that the board may use."""

    id: str
    writes: bool

    def fits(self, plan: ItemPlan) -> bool:
        return self.writes or not plan.writes


class IntegrationBranch(Record):
    line: Worktree
    head: str
    not_copied_because: str | None = None  # why the user's repository lacks `head`


class Decision(NamedTuple):
    item_key: str
    reason: str
    options: str


class Board(Record):
    id: str
    project: str  # whose `wait` hears of it
    title: str
    objective: str
    cwd: Path
    cwd_is_default: bool = False  # nobody named it, so nothing is written there
    max_parallel: int = Field(ge=1)
    checks: tuple[str, ...] = ()  # for every writing item
    items: list[Item] = Field(default_factory=list)
    status: BoardStatus = "active"
    reason: str | None = None  # for the last change of status
    status_since: float
    updated_at: float
    revision: int = 0
    integration: IntegrationBranch | None = None
    scheduled: bool = False  # whether it starts steps by itself
    workers: list[Worker] = Field(default_factory=list)
    default_agent: str | None = None
    default_model: str | None = None
    reported: list[str] = Field(default_factory=list)  # the open decisions that the host has heard of
    news_revision: int = 0  # of the change that brought its latest news
    request_keys: list[str] = Field(default_factory=list)

    @property
    def open(self) -> bool:
        return self.status in ("active", "paused")

    @property
    def news_key(self) -> str:
        return f"news-{self.news_revision}"

    @property
    def working(self) -> bool:
        return any(item.lease for item in self.items)

    @property
    def activity(self) -> Activity:
        if all(item.settled for item in self.items):
            return "finished"
        return "working" if self.working else "needs_decision" if self.decisions() else "idle"

    def item(self, key: str) -> Item:
        for item in self.items:
            if item.key == key:
                return item
        keys = ", ".join(item.key for item in self.items)
        raise EvexError("WORK_ITEM_NOT_FOUND", f"The board has no item {key!r}. Its items are: {keys}.")

    def waiting_for(self, item: Item) -> list[str]:
        return [key for key in item.plan.depends_on if self.item(key).status != "accepted"]

    def builds_on_writers(self, item: Item) -> bool:
        """Whether anything that it depends on, however distantly, is on the integration branch."""
        keys = list(item.plan.depends_on)
        for key in keys:
            keys += [further for further in self.item(key).plan.depends_on if further not in keys]
        return any(self.item(key).plan.writes for key in keys)

    def checks_for(self, item: Item) -> list[str]:
        """With the checks of the items that have landed, which later work must not break."""
        plans = [other.plan for other in self.items if other is item or other.merged_as]
        return list(dict.fromkeys([*self.checks, *(name for plan in plans for name in plan.checks)]))

    def decisions(self) -> list[Decision]:
        """What only the host can settle."""
        found = []
        for item in self.items:
            waiting = self.waiting_for(item) if item.status == "ready" else []
            if lost := [key for key in waiting if self.item(key).status == "canceled"]:
                found.append(Decision(item.key, f"It depends on {lost[0]!r}, which was canceled.", "cancel_item"))
            elif item.status == "ready" and item.gated and not waiting:
                why = item.plan.approval and item.plan.approval.reason
                found.append(Decision(item.key, f"It needs approval. {why or ''}".strip(), "decide_gate"))
            elif item.status in ("failed", "blocked") and item.failure:
                retry = "retry_item" if item.can_try_again else "retry_item with extra_attempts"
                reason = f"{item.failure.code}: {item.failure.message}"
                found.append(Decision(item.key, reason, f"{retry}, or cancel_item"))
        return found

    def add(self, plans: Sequence[ItemPlan]) -> None:
        self.require_open()
        require_sound([*(item.plan for item in self.items), *plans])
        self.items += [Item(plan=p, gate=Gate() if p.approval and p.approval.required else None) for p in plans]

    def move(self, move: str, reason: str | None, now: float) -> None:
        status = moved(BOARD_MOVES, self.status, move, what="the board", code="WORKBOARD")
        unsettled = [item for item in self.items if not item.settled]
        if status == "completed" and unsettled:
            keys = ", ".join(item.key for item in unsettled)
            raise EvexError("WORKBOARD_INCOMPLETE", f"Not accepted yet: {keys}. Run or cancel these first.")
        for item in unsettled:
            if status == "paused":
                item.release()
            elif status == "canceled":
                item.cancel(reason or "The board was canceled.")
        self.status, self.reason, self.status_since = status, reason, now

    def require_open(self) -> None:
        if not self.open:
            raise EvexError("WORKBOARD_INVALID_TRANSITION", f"The board is {self.status}. Create a new one.")

    def contradiction(self) -> str | None:
        """What in this record no sequence of moves could have produced."""
        try:
            require_sound([item.plan for item in self.items])
        except EvexError as error:
            return error.message
        for item in self.items:
            if why := item.contradiction():
                return f"item {item.key!r}: {why}"
            if item.plan.writes and not self.integration:
                return "it has writing items and no integration branch"
            if (item.lease and self.status != "active") or not (self.open or item.settled):
                return f"item {item.key!r} is still open on a board that is {self.status}"
        return None
