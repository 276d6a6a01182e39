"""What a person and a model are shown of approvals."""

from collections.abc import Sequence
from datetime import UTC, datetime

from evex.core.model import Json
from evex.core.sizes import to_json
from evex.manus.rules.approvals import Approval, visible


def for_person(bundle: Sequence[Approval]) -> Json:
    """One decision. It leaves out the reason and the requester, which a model wrote in order to persuade."""
    first = bundle[0]
    scope, envelope = first.scope, first.envelope
    terms = {name: value if isinstance(value, str) else to_json(value) for name, value in envelope.terms.items()}
    shown: Json = {
        "id": first.bundle,
        "state": first.state,
        "categories": [approval.category for approval in bundle],
        "action": visible(f"{scope.action} ({scope.subject})"),
        "agent": visible(scope.agent),
        "data_classification": scope.data_classification,
        "root": visible(scope.root),
        "destination": envelope.destination,
        "text": visible(envelope.text, lines=True),
        "max_cost": next((str(approval.cost) for approval in bundle if approval.cost), None),
        "terms": {name: visible(value) for name, value in terms.items()},
        "payload_sha256": scope.payload_sha256,
        "expires_at": _moment(first.expires_at),
    }
    return {**shown, "summary": _summary(shown)}


def for_model(approval: Approval) -> Json:
    cost = approval.cost
    return {
        "id": approval.id,
        "category": approval.category,
        "state": approval.state,
        "scope": approval.scope.model_dump(),
        **({"estimated_cost": cost.amount, "currency": cost.currency} if cost else {}),
        "requested_by": approval.requested_by,
        "reason": approval.reason,
        "expires_at": _moment(approval.expires_at),
        "events": [{**step.model_dump(), "at": _moment(step.at)} for step in approval.history],
    }


def _summary(shown: Json) -> str:
    """The facts come after the text, whose every line is marked: it can neither pose as them nor scroll them away."""
    lines = shown["text"].split("\n")
    facts = {
        "Lines of text": len(lines),
        "Destination": shown["destination"] or "none; EVEX sends nothing under this approval",
        "Maximum cost": shown["max_cost"] and f"{shown['max_cost']} (the caller's figure; no provider enforces it)",
        "Action": shown["action"],
        "Data": f"{shown['data_classification']}, says the caller, from {shown['root']}",
        "Terms": ", ".join(f"{name}={value}" for name, value in shown["terms"].items()),
        "Grants": f"{' and '.join(shown['categories'])}, once, until {shown['expires_at']}",
        "Approval": shown["id"],
    }
    return "\n".join(
        [
            f"Approve this text for {shown['agent']}?",
            *(f"| {line}" for line in lines),
            *(f"{name}: {value}" for name, value in facts.items() if value),
        ]
    )


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
