"""What a person is asked to approve, every move that an approval can make, and the rules of money."""

import hashlib
import re
import unicodedata
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal, Self

from pydantic import Field

from evex.core.errors import EvexError
from evex.core.model import Json, Model
from evex.core.sizes import to_json

DataClass = Literal["public", "internal", "confidential", "restricted"]
Category = Literal[
    "remote_egress",
    "paid_or_unknown_cost",
    "browser_or_connectors",
    "secrets",
    "authority_escalation",
    "apply_or_merge",
    "deploy_or_publish",
]
State = Literal["pending", "approved", "denied", "canceled", "expired", "consumed"]
Verdict = Literal["approve", "deny", "revoke"]
# Given a bundle's id and what to show, puts the question to a person. None means that nobody has decided.
Ask = Callable[[str, str], Awaitable[Verdict | None]]
Amount = Annotated[float, Field(ge=0, le=1e9)]
Currency = Annotated[str, Field(pattern="^[A-Z]{3}$")]

PAID: Category = "paid_or_unknown_cost"
DEFAULT_LIFETIME_SEC = 900

MOVES: Mapping[State, Mapping[str, State]] = {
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


class Cost(Model):
    amount: Amount | None = None  # None is unknown
    currency: Currency = "USD"

    def __str__(self) -> str:
        if self.amount is None:
            return "unknown, with no limit"
        exact = Decimal(str(self.amount))
        return f"{exact:.2f} {self.currency}" if exact == round(exact, 2) else f"{exact:f} {self.currency}"

    def cents(self) -> int:
        """What a cap reserves for this. It takes only amounts that it can count exactly."""
        cents = Decimal(str(self.amount or 0)) * 100
        if self.currency != "USD":
            code, fault = "CURRENCY_REQUIRED", f"is in USD, not {self.currency}"
        elif not cents:
            code, fault = "BOUNDED_COST_REQUIRED", "cannot count an unknown or zero cost"
        elif cents % 1:
            code, fault = "WHOLE_CENTS_REQUIRED", f"counts whole cents, which {self} is not"
        else:
            return int(cents)
        raise EvexError(
            f"CUMULATIVE_BUDGET_{code}",
            f"The spending cap {fault}. Pass the most that this may cost as estimated_cost, in USD, such as 0.30.",
        )


class Consent(Model):
    """What a caller says of a remote call. None of it can approve anything."""

    allow_remote_egress: bool = Field(False, description="Manus only: the text may leave this machine")
    data_classification: DataClass | None = None
    estimated_cost: Amount | None = Field(None, description="The most that it may cost; the user approves this")
    estimated_currency: Currency = "USD"
    approval_ids: list[Annotated[str, Field(max_length=200)]] = Field(
        default_factory=list, max_length=4, description="Leave out, and the user is asked"
    )
    expected_session_revision: int | None = Field(None, ge=0)

    @property
    def cost(self) -> Cost:
        return Cost(amount=self.estimated_cost, currency=self.estimated_currency)


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """One request to a remote agent, and the approvals that it needs."""

    scope: Scope
    envelope: Envelope
    categories: tuple[Category, ...]
    cost: Cost
    charged: bool = True  # false if it declines to spend, or cannot


class Step(Model):
    type: str
    at: float
    actor: str


class Approval(Model):
    id: str
    bundle: str  # the approvals of one call share it, and are decided together
    project: str
    category: Category
    state: State
    scope: Scope
    envelope: Envelope
    cost: Cost | None
    requested_by: str
    reason: str
    expires_at: float
    history: tuple[Step, ...]

    def after(self, move: str, *, at: float, actor: str) -> Self:
        if move not in MOVES[self.state]:
            code = "APPROVAL_EXPIRED" if self.state == "expired" else "APPROVAL_INVALID_TRANSITION"
            raise EvexError(code, f"Cannot {move} approval {self.id}: it is {self.state}. Ask for a new one if needed.")
        state = MOVES[self.state][move]
        return self.model_copy(
            update={"state": state, "history": (*self.history, Step(type=state, at=at, actor=actor))}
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
