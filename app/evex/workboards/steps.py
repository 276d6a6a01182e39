"""The work behind a lease: a run, a review or a merge. Each can be taken up again after a crash at any point."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from evex.core.commit_messages import commit_message
from evex.core.errors import EvexError
from evex.core.sandbox import Environment, Sandbox
from evex.core.worktrees import Evidence, Worktree
from evex.settings import CurrentSettings
from evex.system.cwd import checked_cwd
from evex.turns.records import TurnRequest
from evex.turns.service import Turns
from evex.workboards import names, prompts
from evex.workboards.rules.board import Board
from evex.workboards.rules.item import Item
from evex.workboards.rules.replies import read_review, read_submission
from evex.worktrees.environments import Briefing
from evex.worktrees.merges import Integration
from evex.worktrees.service import Worktrees

# Applied to the stored board and item, if the step's lease still holds.
StepResult = Callable[[Board, Item], Awaitable[None] | None]

_MAX_REPLY_CHARS = 200_000
_MAX_DIFF_CHARS = 120_000


class Interrupted(Exception):
    """The turn was cut short from outside, through no fault of the agent's."""

    def __init__(self, *, had_begun: bool) -> None:
        self.had_begun = had_begun


class _Place(NamedTuple):
    """Where a turn runs. The user's own directory has neither of the other two."""

    cwd: Path
    environment: Environment | None = None
    briefing: Briefing | None = None


class Steps:
    def __init__(self, settings: CurrentSettings, turns: Turns, worktrees: Worktrees) -> None:
        self._settings = settings
        self._turns = turns
        self._worktrees = worktrees

    async def take(self, board: Board, item: Item) -> StepResult:
        assert item.lease
        await asyncio.to_thread(checked_cwd, self._settings(), board.cwd)  # the roots may have narrowed since
        run = self._write if item.plan.writes else self._read
        return await {"run": run, "review": self._review, "merge": self._merge}[item.lease.step](board, item)

    async def _read(self, board: Board, item: Item) -> StepResult:
        assert item.lease
        place = await self._reading_place(board, item)
        reply = await self._turn(board, item, prompts.run_prompt(board, item, place.briefing), place)
        submission = read_submission(item.lease.agent, reply)
        if not submission.summary:
            return lambda _, item: item.send_back("EMPTY_RESULT", "The reply was empty. End with your report.")
        return lambda _, item: item.submit(submission)

    async def _write(self, board: Board, item: Item) -> StepResult:
        assert item.lease
        assert item.base
        integration, checks, agent = self._integration(board), board.checks_for(item), item.lease.agent
        folder, branch = names.item_folder(board, item), names.item_branch(board, item)
        earlier = commit_message("", task=f"Unfinished work on {item.plan.title}", agent=agent)
        worktree, conflicts = await integration.writing_checkout(folder, branch, item.base, earlier)
        place = await self._furnished(board, item, worktree, writes=True)
        prompt = prompts.run_prompt(board, item, place.briefing, conflicts)
        submission = read_submission(agent, await self._turn(board, item, prompt, place, "workspace-write"))
        await self._worktrees.commit(worktree, commit_message(submission.summary, task=item.plan.title, agent=agent))
        unresolved = await integration.unresolved(worktree, item.base)
        changes = await self._worktrees.evidence(
            worktree, read_only=False, allowed_paths=item.plan.allowed_paths, checks=() if unresolved else checks
        )
        submission = submission.model_copy(update={"changes": changes})
        if fault := _fault(changes, unresolved):
            return lambda _, item: item.refuse(submission, *fault)
        return lambda _, item: item.submit(submission)

    async def _review(self, board: Board, item: Item) -> StepResult:
        assert item.lease
        assert item.submission
        if item.base and (commit := item.submission.commit):
            integration = self._integration(board)
            written = {"path": integration.line.path.with_name(names.item_folder(board, item)), "base_sha": item.base}
            worktree = integration.line.model_copy(update=written)
            diff = await integration.diff(item.base, commit, _MAX_DIFF_CHARS, worktree)
            place = await self._furnished(board, item, worktree, writes=False)
        else:
            diff, place = "", await self._reading_place(board, item)
        reply = await self._turn(board, item, prompts.review_prompt(board, item, diff, place.briefing), place)
        review = read_review(item.lease.agent, reply)
        return lambda _, item: item.judge(review)

    async def _merge(self, board: Board, item: Item) -> StepResult:
        assert item.review
        assert item.review.commit
        integration, checks = self._integration(board), board.checks_for(item)
        message = f"Merge {item.key}: {' '.join(item.plan.title.split())}\n\nReviewed-by: {item.review.agent}"
        merge = await integration.try_merge(item.review.commit, message, checks)
        if merge.conflicts:
            reasons = _listed("It was accepted, but conflicts with work that landed first, in", merge.conflicts)
            return lambda _, item: item.send_back("MERGE_CONFLICT", reasons)
        if (merged := merge.commit) is None:
            assert merge.checked
            _require_checks_ran(merge.checked)
            reasons = f"It was accepted, but fails once merged with the latest work.\n{_failures(merge.checked)}"
            return lambda _, item: item.send_back("MERGED_CHECKS_FAILED", reasons)

        async def land(board: Board, item: Item) -> None:
            # Part of the outcome, so that the branch does not move for an item that was canceled meanwhile.
            assert board.integration
            board.integration.not_copied_because = await integration.advance(merged)
            board.integration.head = merged
            item.land(merged)

        return land

    async def _reading_place(self, board: Board, item: Item) -> _Place:
        """The user's own directory, unless the item has to see what other items wrote."""
        if not (item.base and board.builds_on_writers(item)):
            return _Place(board.cwd)
        worktree = await self._integration(board).reading_checkout(names.reading_folder(board, item.base), item.base)
        return await self._furnished(board, item, worktree, writes=False)

    async def _furnished(self, board: Board, item: Item, worktree: Worktree, *, writes: bool) -> _Place:
        assert item.lease
        agent, checks = item.lease.agent, board.checks_for(item) if writes else ()
        briefing = await self._worktrees.furnish(worktree, agent, writes=writes, checks=checks)
        environment = await self._worktrees.environment(worktree, agent, read_only=not writes)
        return _Place(await _same_folder(board, worktree.path), environment, briefing)

    async def _turn(self, board: Board, item: Item, prompt: str, place: _Place, sandbox: Sandbox = "read-only") -> str:
        assert item.lease
        request = TurnRequest(
            prompt=prompt,
            project=board.project,
            agent=item.lease.agent,
            model=item.lease.model,
            cwd=place.cwd,
            environment=place.environment,
            sandbox=sandbox,
            owner=board.id,
            # After a crash this finds the turn, so one that had ended is not run again.
            key=names.turn_key(item, item.lease.step, item.lease.id),
            timeout_sec=item.plan.budget.max_wall_sec,
            inputs=item.plan.inputs,
            extras=False,
        )
        outcome = await self._turns.run(request, max_reply_chars=_MAX_REPLY_CHARS, stops_with_caller=True)
        if outcome.was_cut_short:
            raise Interrupted(had_begun=outcome.turn.started_at is not None)
        if outcome.turn.status == "timed_out":
            raise EvexError(
                "TURN_TIMED_OUT", f"{request.agent} was stopped after max_wall_sec, {request.timeout_sec} s."
            )
        if outcome.failure:
            raise outcome.failure
        return outcome.reply

    def _integration(self, board: Board) -> Integration:
        assert board.integration
        return Integration(self._settings, self._worktrees, board.integration.line)


async def _same_folder(board: Board, worktree: Path) -> Path:
    """The folder of the worktree that stands where the board's directory does in the user's checkout."""
    assert board.integration
    folder = worktree / board.cwd.relative_to(board.integration.line.repository)
    # A link that an agent committed in its place must not lead the next agent, and its sandbox, elsewhere.
    return folder if await asyncio.to_thread(lambda: folder.is_dir() and folder.resolve() == folder) else worktree


def _fault(changes: Evidence, unresolved: Sequence[str]) -> tuple[str, str] | None:
    """Why no reviewer may accept this."""
    if unresolved:
        return "MERGE_CONFLICT", _listed("Conflict markers remain in", unresolved)
    if changes.violations:
        return "RULES_BROKEN", _listed("Undo these", changes.violations)
    if changes.dirty:
        return "UNCOMMITTED", _listed("These could not be committed. Undo them, or do it another way", changes.left_out)
    left_out = [_listed("The commit does not have these", changes.left_out)] if changes.left_out else []
    if not changes.changed_files:
        return "EMPTY_DIFF", "\n".join(["No file was changed.", *left_out])
    if failed := [check for check in changes.checks if not check.passed]:
        code = "CHECKS_NOT_RUN" if all(check.could_not_run for check in failed) else "CHECKS_FAILED"
        return code, "\n".join([_failures(changes), *left_out])
    return None


def _require_checks_ran(merged: Evidence) -> None:
    """They ran on the item's own commit, so it is not for its author to mend."""
    if all(check.passed or (check.could_not_run and check.exit_code is None) for check in merged.checks):
        raise EvexError("CHECKS_NOT_RUN", _failures(merged))


def _listed(heading: str, lines: Sequence[str]) -> str:
    return "\n".join([f"{heading}:", *lines])


def _failures(evidence: Evidence) -> str:
    found = [
        f"The check {check.name} {check.verdict}:\n{check.output}" for check in evidence.checks if not check.passed
    ]
    if setup := evidence.failed_setup:
        found.append(f"The set-up `{setup.command}` failed. {setup.advice}\n{setup.output}")
    return "\n".join(found)
