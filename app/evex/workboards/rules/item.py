"""One item's progress, and what each outcome does to it."""

from typing import Literal
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field

from evex.core.errors import EvexError
from evex.core.worktrees import Evidence
from evex.workboards.rules.plan import ItemPlan
from evex.workboards.rules.states import ITEM_MOVES, ItemStatus, moved

Step = Literal["run", "review", "merge"]

# A turn that a crash cut short costs no attempt, but an item that keeps crashing the daemon must stop somewhere.
MAX_INTERRUPTIONS = 3
_STEP_OF: dict[ItemStatus, Step] = {"ready": "run", "running": "run", "submitted": "review", "merging": "merge"}


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Lease(Record):
    """The right to take one step. An outcome counts only while its lease is still the item's."""

    id: str = Field(default_factory=lambda: uuid4().hex)
    step: Step
    agent: str = ""  # none for a merge
    model: str | None = None


class Submission(Record):
    agent: str
    summary: str
    evidence: str = ""  # what the agent claims
    risks: str = ""
    changes: Evidence | None = None  # what EVEX read from git

    @property
    def commit(self) -> str | None:
        return self.changes.head_sha if self.changes else None


class Review(Record):
    agent: str
    verdict: Literal["accepted", "rejected"]
    rationale: str
    commit: str | None = None


class Failure(Record):
    code: str
    message: str
    agent: str = ""


class Gate(Record):
    status: Literal["pending", "approved", "rejected"] = "pending"
    decided_by: str | None = None
    reason: str | None = None


class Item(Record):
    plan: ItemPlan
    status: ItemStatus = "ready"
    gate: Gate | None = None
    lease: Lease | None = None
    attempts: int = Field(0, ge=0)
    review_attempts: int = Field(0, ge=0)
    extra_attempts: int = 0
    interruptions: int = 0
    base: str | None = None  # the head of the integration branch when its last run began
    submission: Submission | None = None
    review: Review | None = None
    feedback: list[Failure] = Field(default_factory=list)  # why earlier attempts were sent back
    failure: Failure | None = None  # why the last step did not succeed
    merged_as: str | None = None
    canceled_because: str | None = None

    @property
    def key(self) -> str:
        return self.plan.key

    @property
    def settled(self) -> bool:
        return not ITEM_MOVES[self.status]

    @property
    def next_step(self) -> Step | None:
        return _STEP_OF.get(self.status)

    @property
    def max_attempts(self) -> int:
        return self.plan.budget.max_attempts + self.extra_attempts

    @property
    def can_try_again(self) -> bool:
        return max(self.attempts, self.review_attempts) < self.max_attempts

    @property
    def gated(self) -> bool:
        return bool(self.gate and self.gate.status != "approved")

    def claim(self, lease: Lease) -> None:
        if lease.step == "run":
            self._move("start")
            self.submission = self.review = None
        self._count(lease, 1)
        self.lease, self.failure = lease, None

    def release(self) -> None:
        """Give up the step under way, if any, at no cost in attempts."""
        if lease := self.lease:
            self._count(lease, -1)
            self.lease = None
            if lease.step == "run":
                self._move("interrupt")

    def interrupt(self) -> None:
        self.interruptions += 1
        if self.interruptions <= MAX_INTERRUPTIONS:
            self.release()
        else:
            self.fail("INTERRUPTED", f"Its turns were cut short {self.interruptions} times.")

    def fail(self, code: str, message: str) -> None:
        """The step broke down, which says nothing about the work."""
        assert self.lease
        step, self.failure = self.lease.step, Failure(code=code, message=message[:2000], agent=self.lease.agent)
        self.lease = None
        if step == "run":
            self._move("fail")
        elif step == "merge" or self.review_attempts >= self.max_attempts:
            self._move("block")

    def submit(self, submission: Submission) -> None:
        self._move("submit")
        self.submission, self.lease = submission, None

    def refuse(self, submission: Submission, code: str, reasons: str) -> None:
        """No reviewer may accept this, so none is asked."""
        self.submission = submission
        self.send_back(code, reasons)

    def judge(self, review: Review) -> None:
        assert self.submission
        self.review = review.model_copy(update={"commit": self.submission.commit})
        if review.verdict == "rejected":
            self.send_back("REVIEW_REJECTED", review.rationale)
        else:
            self._move("queue_merge" if self.plan.writes else "accept")
            self.lease = None

    def land(self, merged_as: str) -> None:
        self._move("land")
        self.merged_as, self.lease = merged_as, None

    def send_back(self, code: str, reasons: str) -> None:
        """The work is not good enough. The next attempt is told why."""
        self._move("send_back" if self.can_try_again else "block")
        self.failure = Failure(code=code, message=reasons[:8000])
        self.feedback, self.lease = [*self.feedback[-2:], self.failure], None

    def retry(self, extra_attempts: int = 0) -> None:
        """Go on from the step that stopped. Nothing spent is given back."""
        # Work that was sent back left its failure as feedback. Any other failure is a step's own.
        was_sent_back = bool(self.feedback) and self.failure == self.feedback[-1]
        if self.status != "blocked" or was_sent_back:
            self._move("retry")
        else:
            self._move("retry_merge" if self.review else "retry_review")
        self.extra_attempts += extra_attempts
        reviewable = self.status == "submitted" and self.review_attempts < self.max_attempts
        if not (self.can_try_again or reviewable or self.status == "merging"):
            raise EvexError(
                "WORK_ITEM_BUDGET_EXHAUSTED",
                f"{self.key!r} has used its {self.max_attempts} attempts. Retry with extra_attempts, or cancel it.",
            )

    def cancel(self, reason: str) -> None:
        self._move("cancel")
        self.canceled_because, self.lease = reason, None

    def decide(self, decision: Literal["approved", "rejected"], *, by: str, reason: str | None) -> None:
        if not (self.gate and self.gate.status == "pending") or self.settled:
            raise EvexError("WORK_ITEM_APPROVAL_NOT_PENDING", f"{self.key!r} has no gate that waits for a decision.")
        self.gate = Gate(status=decision, decided_by=by, reason=reason)
        if decision == "rejected":
            self.cancel(reason or "Its gate was rejected.")

    def contradiction(self) -> str | None:
        """What in this record no sequence of moves could have produced."""
        sound = {
            "lease": self._lease_fits(),
            "submission": self._submission_fits(),
            "review": self._review_fits(),
            "merge": bool(self.merged_as) == (self.status == "accepted" and self.plan.writes),
            "gate": self._gate_fits(),
            "budget": max(self.attempts, self.review_attempts) <= self.max_attempts,
        }
        return next((f"its {part} does not fit its status" for part, holds in sound.items() if not holds), None)

    def _lease_fits(self) -> bool:
        if self.lease is None:
            return self.status != "running"
        return self.status != "ready" and self.lease.step == self.next_step

    def _submission_fits(self) -> bool:
        if self.status not in ("submitted", "merging", "accepted"):
            return True
        return self.submission is not None and bool(self.submission.commit) == self.plan.writes

    def _review_fits(self) -> bool:
        review, submission, is_approved = self.review, self.submission, self.status in ("merging", "accepted")
        if review is None:
            return not is_approved
        if submission is None or review.agent == submission.agent or review.commit != submission.commit:
            return False
        return review.verdict == "accepted" or not is_approved

    def _gate_fits(self) -> bool:
        if self.gate is None:
            return not (self.plan.approval and self.plan.approval.required)
        return not (self.gated and self.attempts)

    def _count(self, lease: Lease, attempts: int) -> None:
        if lease.step == "run":
            self.attempts += attempts
        elif lease.step == "review":
            self.review_attempts += attempts

    def _move(self, move: str) -> None:
        self.status = moved(ITEM_MOVES, self.status, move, what=f"the item {self.key!r}", code="WORK_ITEM")
