"""One approved POST to Manus, and every move that it can make. Its state changes nowhere else.

Manus has no idempotency key, so a POST goes out only on the move `post`. The one way back to `cleared` is `bounce`,
which needs proof that Manus did not take the request.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

from evex.core.consent import DataClass
from evex.core.model import Json, Model
from evex.manus.rules.approvals import PAID, Category

MAX_PROMPT_BYTES = 4500
KEY_FORM = re.compile(r"[!-~]{1,4096}")
CAPABILITY_POLICY = "manus-v2-empty-connectors-default-skills-v1"

Verb = Literal["task.create", "task.sendMessage", "task.confirmAction"]
RequestState = Literal[
    "cleared",
    "sending",
    "unsent",
    "in_doubt",
    "seeking",
    "running",
    "rereading",
    "stopped",
    "question",
    "waiting",
    "error",
    "failed",
    "not_found",
    "unknown",
    "timed_out",
    "aborted",
]

_SEEN: Mapping[str, RequestState] = {"finish": "stopped", "ask": "question", "wait": "waiting", "vanish": "not_found"}

# `leave` is the end of a turn that has learned no more. A state that has it is one in which a turn is at work.
MOVES: Mapping[RequestState, Mapping[str, RequestState]] = {
    "cleared": {"post": "sending", "leave": "unsent"},
    "sending": {"accept": "running", "bounce": "cleared", "refuse": "unsent", "miss": "in_doubt", "leave": "in_doubt"},
    "running": {
        **_SEEN,
        "err": "error",
        "miss": "unknown",
        "time_out": "timed_out",
        "cancel": "aborted",
        "leave": "unknown",
    },
    # These two reconcile, so they stop nothing. What they find a second time is final.
    "seeking": {"accept": "rereading", "miss": "unsent", "leave": "in_doubt"},
    "rereading": {**_SEEN, "err": "failed", "miss": "failed", "leave": "unknown"},
    "in_doubt": {"reopen": "seeking"},
    "unknown": {"reopen": "rereading"},
    "timed_out": {"reopen": "rereading"},
    "aborted": {"reopen": "rereading"},
    "error": {"reopen": "rereading"},
    "waiting": {"reopen": "rereading"},
    "question": {"reopen": "rereading"},
    "stopped": {"reopen": "rereading"},
    "unsent": {},
    "failed": {},
    "not_found": {},
}
TAKES_MESSAGE: tuple[RequestState, ...] = ("stopped", "question")


@dataclass(frozen=True)
class ManusDecision:
    event_types: tuple[str, ...]
    input: Json
    category: Category
    charged: bool = False


DecisionName = Literal["browser_skip", "email_save_draft", "video_standard", "high_credit_reject"]
DECISIONS: Mapping[DecisionName, ManusDecision] = {
    "browser_skip": ManusDecision(("needConnectMyBrowser",), {"action": "skip"}, "browser_or_connectors"),
    "email_save_draft": ManusDecision(
        ("gmailSendAction", "outlookSendMailsAction"), {"accept": True, "save_draft": True}, "browser_or_connectors"
    ),
    "video_standard": ManusDecision(("videoGenerate",), {"choice": "standard"}, PAID, charged=True),
    "high_credit_reject": ManusDecision(("apiHighCreditNotice",), {"action": "reject"}, PAID),
}


class Action(Model):
    """What a task waits for. Manus's description and schema are dropped: they could hold anything."""

    event_id: str
    event_type: str

    @property
    def decisions(self) -> list[str]:
        return [name for name, decision in DECISIONS.items() if self.event_type in decision.event_types]


class Boundary(Model):
    """The newest events that a task had before the POST."""

    timestamp: int = -1
    ids: tuple[str, ...] = ()


class ManusRequest(Model):
    session_id: str = ""
    turn: int = 0
    watcher: int = 0  # the turn that reads the outcome: the same one, or a later one that reconciles
    state: RequestState = "cleared"
    verb: Verb
    body: Json
    provider: Json  # the endpoint and account terms that were approved
    data_classification: DataClass
    cleared_at: float
    timeout_sec: float
    task_id: str | None = None
    boundary: Boundary = Boundary()
    action: Action | None = None

    def can(self, move: str) -> bool:
        return move in MOVES[self.state]

    def after(self, move: str, **changes: object) -> Self:
        return self.model_copy(update={"state": MOVES[self.state][move], **changes})

    @property
    def standing(self) -> Json:
        """What a caller is told of a task at rest."""
        shown: Json = {"task_status": self.state}
        if self.state == "waiting" and self.action:
            shown["action"] = {**self.action.model_dump(), "decisions": self.action.decisions}
        return {**shown, "next": self.advice} if self.advice else shown

    @property
    def advice(self) -> str | None:
        if self.state == "waiting" and self.action and self.action.decisions:
            return "Manus waits for a decision. Call confirm_manus_action."
        if self.state == "waiting":
            return "EVEX cannot decide this. Have the user do so in Manus, then call reconcile_manus_task."
        if self.state == "question":
            return "Manus asks a question. Answer it with continue_session."
        if self.state == "stopped":
            return None
        if self.can("reopen"):
            return "Call reconcile_manus_task to find out how the task stands. That sends nothing."
        if self.state == "unsent":
            return "Manus did not take this request. Sending it again needs a new approval."
        return "This task is over. A follow-up starts a new one."
