"""What a person is asked to approve, every move that an approval can make, and the rules of money."""

import hashlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from evex.core.consent import Cost, DataClass
from evex.core.errors import EvexError
from evex.core.model import Json, Model
from evex.core.sizes import to_json

Category = Literal[
    "remote_egress",
    "paid_or_unknown_cost",
    "browser_or_connectors",
    "secrets",
    "authority_escalation",
    "apply_or_merge",
    "deploy_or_publish",
]
ApprovalState = Literal["pending", "approved", "denied", "canceled", "expired", "consumed"]
PAID: Category = "paid_or_unknown_cost"
DEFAULT_LIFETIME_SEC = 900

MOVES: Mapping[ApprovalState, Mapping[str, ApprovalState]] = {
    "pending": {"approve": "approved", "deny": "denied", "revoke": "canceled", "expire": "expired"},
    "approved": {"consume": "consumed", "revoke": "canceled", "expire": "expired"},
    "denied": {},
    "canceled": {},
    "expired": {},
    "consumed": {},
}

_SECRET = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----|\b(?:AKIA[0-9A-Z]{16}|AIza[\w-]{35}|gh[pousr]_\w{36}|github_pat_\w{22}"
    r"|sk-(?=[\w-]{0,80}\d)[\w-]{32}|xox[abprs]-[\w-]{20}|evx1_[\w-]{20})"
)
# Letters and marks that draw nothing, and so can carry text that a reader never sees.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


class Scope(Model):
    subject: str
    action: str
    data_classification: DataClass
    root: str
    agent: str
    payload_sha256: str


class Envelope(Model):
    """Everything that decides what a request does. The hash covers all of it, and the person is shown all of it."""

    destination: str | None
    text: str
    terms: Json

    @property
    def digest(self) -> str:
        return sha256(to_json(self.model_dump()))


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """One request to a remote agent, and the approvals that it needs."""

    scope: Scope
    envelope: Envelope
    categories: tuple[Category, ...]
    cost: Cost
    charged: bool = True  # false if it declines to spend, or cannot


class Transition(Model):
    type: str
    at: float
    actor: str


class Approval(Model):
    id: str
    bundle: str  # the approvals of one call share it, and are decided together
    project: str
    category: Category
    state: ApprovalState
    scope: Scope
    envelope: Envelope
    cost: Cost | None
    requested_by: str
    reason: str
    expires_at: float
    history: tuple[Transition, ...]

    def after(self, move: str, *, at: float, actor: str) -> Self:
        if move not in MOVES[self.state]:
            code = "APPROVAL_EXPIRED" if self.state == "expired" else "APPROVAL_INVALID_TRANSITION"
            raise EvexError(code, f"Cannot {move} approval {self.id}: it is {self.state}. Ask for a new one if needed.")
        state = MOVES[self.state][move]
        return self.model_copy(
            update={"state": state, "history": (*self.history, Transition(type=state, at=at, actor=actor))}
        )

    def covers(self, proposal: Proposal) -> bool:
        # The envelope too, because a caller chooses the hash of a request that it files by itself.
        return self.scope == proposal.scope and self.envelope == proposal.envelope


def require_sufficient(approvals: Sequence[Approval], proposal: Proposal) -> Cost:
    """Raise unless these are exactly the approvals that the proposal needs. Returns the approved maximum."""
    again = "Call again without approval_ids, and the user is asked."
    if sorted(approval.category for approval in approvals) != sorted(proposal.categories):
        needed = " and ".join(proposal.categories)
        raise EvexError("APPROVAL_CATEGORY_MISMATCH", f"This needs one approval each of {needed}. {again}")
    maximum = proposal.cost
    for approval in approvals:
        if approval.state != "approved":
            code = {"expired": "EXPIRED", "consumed": "USE_LIMIT"}.get(approval.state, "NOT_APPROVED")
            raise EvexError(f"APPROVAL_{code}", f"Approval {approval.id} is {approval.state}. {again}")
        if not approval.covers(proposal):
            raise EvexError(
                "APPROVAL_SCOPE_MISMATCH",
                f"Approval {approval.id} is for another request: its text, terms or scope differ. {again}",
            )
        if approval.category == PAID:
            maximum, asked = approval.cost or Cost(), proposal.cost
            if maximum.currency != asked.currency:
                raise EvexError("APPROVAL_CURRENCY_MISMATCH", f"The approval is in {maximum.currency}. {again}")
            bounded = asked.amount is not None and maximum.amount is not None and asked.amount <= maximum.amount
            if not (maximum == asked or (bounded and proposal.charged)):
                raise EvexError("APPROVAL_COST_MISMATCH", f"The approved cost is {maximum}, not {asked}. {again}")
    return maximum


def refuse_secrets(*texts: str) -> None:
    if any(map(_SECRET.search, texts)):
        raise EvexError(
            "APPROVAL_SECRET_MATERIAL_REJECTED",
            "The text holds what looks like a key or token. Take it out, or start a new session if it is in an "
            "earlier turn.",
        )


def visible(text: str, *, lines: bool = False) -> str:
    """Spell out each character that draws nothing, moves the cursor or turns the direction of writing."""

    def shown(character: str) -> str:
        hidden = unicodedata.category(character)[0] in "CZ" or _BLANK.match(character)
        return f"[U+{ord(character):04X}]" if hidden and character not in (" \n" if lines else " ") else character

    return "".join(map(shown, text))


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
