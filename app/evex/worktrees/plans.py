"""Turns a request for a checkout into an exact branch and commit in a mirror, or refuses it."""

import re
from dataclasses import dataclass
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.worktrees import Worktree, require_branch_name
from evex.system.git import Git
from evex.worktrees.layout import lock
from evex.worktrees.mirrors import fetch_command, mirror_path, open_mirror
from evex.worktrees.sources import Source

# Without a ref to tell it what the mirror has, each fetch would copy the whole history again.
_FETCHED = "refs/evex/fetched"


@dataclass(frozen=True, kw_only=True)
class Request:
    path: Path
    repository: str
    branch: str | None
    head_sha: str | None
    read_only: bool
    new_branch: str

    def __post_init__(self) -> None:
        require_branch_name(self.wanted_branch)
        if self.head_sha is not None and not re.fullmatch(r"[0-9a-fA-F]{7,64}", self.head_sha):
            raise EvexError("INVALID_HEAD", "head_sha is not a commit id. Pass what `git rev-parse HEAD` prints.")

    @property
    def root(self) -> Path:
        return self.path.parents[1]

    @property
    def wanted_branch(self) -> str:
        return (self.branch or self.new_branch).removeprefix("refs/heads/")

    def is_met_by(self, worktree: Worktree, repository: str) -> bool:
        wanted = (repository, self.wanted_branch, self.read_only)
        same = (worktree.repository, worktree.branch, worktree.detached) == wanted
        return same and worktree.base_sha.startswith((self.head_sha or "").lower())


async def plan_from_mirror(request: Request) -> Worktree:
    if not (request.branch and request.head_sha):
        raise EvexError("INVALID_CHECKOUT", "A checkout of `owner/name` needs both branch and head_sha. Add them.")
    mirror = await open_mirror(mirror_path(request.root, request.repository), request.repository)
    branch = request.wanted_branch
    head, *tips = await mirror.commits(request.head_sha, f"refs/heads/{branch}", f"refs/remotes/origin/{branch}")
    if head is None or not head.startswith(request.head_sha.lower()):
        raise EvexError(
            "COMMIT_MISSING",
            f"The mirror of {request.repository} has no commit {request.head_sha}. Check the id, push the commit if "
            f"it is new, then fetch and call again: {fetch_command(mirror.common_dir)}",
        )
    await _require_match(request, mirror, head, tips if request.read_only else tips[:1])
    return _worktree(request, request.repository, mirror, head)


async def plan_from_source(request: Request, source: Source) -> Worktree:
    branch = request.wanted_branch
    if not request.read_only and (checkout := await source.checked_out_at(branch)):
        raise EvexError(
            "BRANCH_IN_USE",
            f"{branch} is checked out at {checkout}, and EVEX never moves the user's checkout. "
            "Leave branch out, or name a new one.",
        )
    mirror = await source.open_mirror(request.root)
    names = (request.head_sha or "HEAD", f"refs/heads/{branch}")
    their_head, theirs, upstream = await source.git.commits(*names, f"refs/remotes/origin/{branch}")
    our_head, ours, fetched = await mirror.commits(*names, _FETCHED)
    # The mirror is ahead when a Child's work has not been copied back yet.
    ahead = ours and (not theirs or await mirror.is_ancestor(theirs, ours))
    tip = ours if ahead else theirs
    head = (their_head or our_head) if request.head_sha else (tip or upstream or their_head)
    if head is None:
        what = f"no commit {request.head_sha}. Check the id" if request.head_sha else "no commits. Make a first one"
        raise EvexError("COMMIT_MISSING", f"{source.top} has {what} and call again.")
    if request.read_only and request.branch and not (request.head_sha or tip or upstream):
        raise EvexError("BRANCH_MISSING", f"{source.top} has no branch {branch} to inspect. Check its name.")
    if wanted := {head, tip or head} & {their_head, theirs, upstream} - {ours, fetched}:
        async with lock(mirror.common_dir, "-fetch"):
            await mirror.copy_from(source.git, *filter(None, wanted))
            await mirror("update-ref", "--no-deref", _FETCHED, head)
    await _require_match(request, mirror, head, [tip])
    edits = head == their_head and await source.has_edits(mirror)
    return _worktree(request, str(source.top), mirror, head, edits_left_out=edits)


def branch_elsewhere(branch: str, tip: str, head: str) -> EvexError:
    return EvexError(
        "HEAD_MISMATCH",
        f"The branch {branch} is at {tip}, not at {head}, and EVEX never resets a branch. "
        "Pass that commit as head_sha, or name a new branch.",
    )


async def _require_match(request: Request, mirror: Git, head: str, tips: list[str | None]) -> None:
    """A writer starts at the tip of its branch. A reader may look at any commit on it."""
    known = [tip for tip in tips if tip]
    if not known or head in known:
        return
    if not (request.read_only and any([await mirror.is_ancestor(head, tip) for tip in known])):
        raise branch_elsewhere(request.wanted_branch, known[0], head)


def _worktree(request: Request, repository: str, mirror: Git, head: str, *, edits_left_out: bool = False) -> Worktree:
    return Worktree(
        path=request.path,
        mirror=mirror.common_dir,
        repository=repository,
        branch=request.wanted_branch,
        base_sha=head,
        detached=request.read_only,
        edits_left_out=edits_left_out,
    )
