"""A loopback Manus server, and what the tests of approvals share."""

from evex.core.approvals import Cost, Envelope, Proposal, Scope


def proposal(text, cost=0.3):
    envelope = Envelope(destination="http://127.0.0.1:9", text=text, terms={"model": "manus-1.6"})
    scope = Scope(
        subject="agent-bridge:delegate_task",
        action="delegate:manus",
        data_classification="public",
        root="/project",
        agent="manus",
        payload_sha256=envelope.digest,
    )
    categories = ("remote_egress", "paid_or_unknown_cost")
    return Proposal(scope=scope, envelope=envelope, categories=categories, cost=Cost(amount=cost))


async def propose(approvals, text, cost=0.3):
    """File a pending request, and return its id."""
    return (await approvals.find_or_request(proposal(text, cost), project="project"))[0].bundle
