"""What a caller says of a request that would leave this machine, and how a person is asked about it."""

from collections.abc import Awaitable, Callable
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import Field

from evex.core.errors import EvexError
from evex.core.model import Model

DataClass = Literal["public", "internal", "confidential", "restricted"]
Verdict = Literal["approve", "deny", "revoke"]
# Given a bundle's id and what to show, puts the question to a person. None means that nobody has decided.
Ask = Callable[[str, str], Awaitable[Verdict | None]]
Amount = Annotated[float, Field(ge=0, le=1e9)]
Currency = Annotated[str, Field(pattern="^[A-Z]{3}$")]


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
