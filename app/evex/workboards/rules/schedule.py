"""Which steps start, on which agent, and when the host is told."""

from evex.core.errors import EvexError
from evex.workboards.rules.board import Board
from evex.workboards.rules.item import Item, Lease


def advance(board: Board) -> None:
    """Claim every step that can start. Merges follow acceptance even on a board that the host drives by hand."""
    if board.status != "active":
        return
    merging = [item for item in board.items if item.status == "merging"]
    if merging and not any(item.lease for item in merging):
        merging[0].claim(Lease(step="merge"))
    if not board.scheduled:
        return
    for item in board.items:
        if item.status == "failed" and item.can_try_again:
            item.retry()
    # Reviews first: each finishes an item and frees those that depend on it.
    for item in sorted(board.items, key=lambda item: item.status != "submitted"):
        if not (_obstacle(board, item) or _would_conflict_again(board, item)) and (agents := _candidates(board, item)):
            _claim(board, item, agents[0], None)


def start_step(board: Board, item: Item, agent: str | None, model: str | None) -> None:
    """Claim one item's run or review, or say what is in the way."""
    require_active(board)
    if item.status == "failed":
        item.retry()
    if obstacle := _obstacle(board, item):
        raise obstacle
    if item.status == "submitted" and item.submission and agent == item.submission.agent:
        raise EvexError("REVIEWER_IS_SUBMITTER", f"{agent} submitted {item.key!r}. Name another agent to review it.")
    agents = _candidates(board, item, named=agent)
    if not agents:
        raise _nobody(board, item, item.next_step or "run")
    _claim(board, item, agents[0], model)


def take_news(board: Board, *, was_working: bool) -> str | None:
    """What to tell the host: each new decision at once, and always that the board has stopped."""
    waiting = [board.item(decision.item_key) for decision in board.decisions()]
    asked = [f"{item.key} {item.status} {item.attempts} {item.review_attempts}" for item in waiting]
    fresh = board.working and not set(asked) <= set(board.reported)
    board.reported = asked
    if not (fresh or (was_working and not board.working)):
        return None
    board.news_revision = board.revision
    if board.status != "active":
        return "WORKBOARD_STOPPED"
    if board.activity == "finished":
        return "WORKBOARD_FINISHED"
    return "WORKBOARD_NEEDS_DECISION" if asked else "WORKBOARD_STOPPED"


def require_active(board: Board) -> None:
    board.require_open()
    if board.status == "paused":
        raise EvexError("WORKBOARD_INVALID_TRANSITION", "The board is paused. Resume it with update_workboard.")


def require_staffed(board: Board) -> None:
    """Refuse to schedule a board on which some item could never be run, or never reviewed."""
    for item in board.items:
        if not item.settled:
            if not _runners(board, item, None):
                raise _nobody(board, item, "run")
            if len(board.workers) < 2:
                raise _nobody(board, item, "review")


def _obstacle(board: Board, item: Item) -> EvexError | None:
    if item.lease:
        return EvexError("WORK_ITEM_BUSY", f"The {item.lease.step} of {item.key!r} is under way. Call wait.")
    if item.status not in ("ready", "submitted"):
        return EvexError("WORK_ITEM_NOT_READY", f"{item.key!r} is {item.status}, so there is nothing to run or review.")
    if item.gated:
        return EvexError("WORK_ITEM_APPROVAL_REQUIRED", f"{item.key!r} needs approval. Use update_workboard.")
    if waiting := board.waiting_for(item):
        return EvexError("WORK_ITEM_BLOCKED", f"{item.key!r} waits for {', '.join(waiting)}. Run those first.")
    if sum(bool(other.lease and other.lease.agent) for other in board.items) >= board.max_parallel:
        return EvexError("WORKBOARD_AT_CAPACITY", f"{board.max_parallel} steps are under way already. Call wait.")
    return None


def _would_conflict_again(board: Board, item: Item) -> bool:
    """Conflicts are resolved one at a time. Of several resolved at once, only the first would land."""
    rivals = (other for other in board.items if other.status == "merging" or _resolves(other))
    return item.status == "ready" and _resolves(item) and any(o.lease or o.status == "submitted" for o in rivals)


def _resolves(item: Item) -> bool:
    return any(setback.code == "MERGE_CONFLICT" for setback in item.feedback)


def _runners(board: Board, item: Item, named: str | None) -> list[str]:
    wanted = named or item.plan.agent or board.default_agent
    return [worker.id for worker in board.workers if worker.fits(item.plan) and wanted in (None, worker.id)]


def _candidates(board: Board, item: Item, named: str | None = None) -> list[str]:
    """Best first: not the agent that has just failed at this step, then the least busy."""
    if item.status == "submitted" and item.submission:
        agents = [w.id for w in board.workers if w.id != item.submission.agent and named in (None, w.id)]
    else:
        agents = _runners(board, item, named)
    busy = [other.lease.agent for other in board.items if other.lease]
    return sorted(agents, key=lambda agent: (bool(item.failure and item.failure.agent == agent), busy.count(agent)))


def _claim(board: Board, item: Item, agent: str, model: str | None) -> None:
    assert item.next_step
    if item.next_step == "run" and not model:
        if agent == item.plan.agent:
            model = item.plan.model
        elif agent == board.default_agent:
            model = board.default_model
    if item.next_step == "run" and board.integration:
        item.base = board.integration.head
    item.claim(Lease(step=item.next_step, agent=agent, model=model))


def _nobody(board: Board, item: Item, step: str) -> EvexError:
    agent = item.plan.agent or board.default_agent or "an agent"
    runner = f"{agent} that is usable and may write" if item.plan.writes else f"{agent} that is usable"
    needs = runner if step == "run" else "a second agent"
    return EvexError(
        "WORK_ITEM_AGENT_INCOMPATIBLE",
        f"No agent can {step} {item.key!r}: it needs {needs}. "
        f"Usable now: {', '.join(worker.id for worker in board.workers) or 'none'}. "
        "list_agents says what each lacks.",
    )
