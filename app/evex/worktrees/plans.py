"""Turns a request for a checkout into an exact branch and commit in a mirror, or refuses it."""

import asyncio
import re
from dataclasses import dataclass
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.worktrees import Worktree, require_branch_name, some_of
from evex.system.git import Git
from evex.worktrees.commits import snapshot
from evex.worktrees.layout import checked_out, mirror_git
from evex.worktrees.mirrors import fetch_command, mirror_path, open_mirror
from evex.worktrees.sources import Source
from evex.worktrees.syncing import synced_mirror


@dataclass(frozen=True, kw_only=True)
class CheckoutRequest:
    path: Path
    repository: str
    branch: str | None
    head_sha: str | None
    read_only: bool
    new_branch: str
    include_edits: bool = False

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

    def is_met_by(self, worktree: Worktree, source: Source | None) -> bool:
        place = (str(source.top), source.folder) if source else (self.repository, "")
        wanted = (*place, self.wanted_branch, self.read_only)
        same = (worktree.repository, worktree.folder, worktree.branch, worktree.detached) == wanted
        return same and (self.include_edits or worktree.base_sha.startswith((self.head_sha or "").lower()))


async def plan_from_mirror(request: CheckoutRequest) -> Worktree:
    if not (request.branch and request.head_sha):
        raise EvexError("INVALID_CHECKOUT", "A checkout of `owner/name` needs both branch and head_sha. Add them.")
    if request.include_edits:
        raise EvexError("INVALID_CHECKOUT", "A mirror has no uncommitted edits. Leave include_edits out.")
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


async def plan_from_source(request: CheckoutRequest, source: Source) -> Worktree:
    branch = request.wanted_branch
    in_use = {} if request.read_only else await checked_out(source.git, bare=not source.git.work_tree)
    if checkout := in_use.get(branch):
        raise EvexError(
            "BRANCH_IN_USE",
            f"{branch} is checked out at {checkout}, and EVEX never moves the user's checkout. "
            "Leave branch out, or name a new one.",
        )
    mirror = await synced_mirror(source, request.root, [request.head_sha] if request.head_sha else [])
    (users_head, users_tip, upstream), (named, mirrors_tip) = await asyncio.gather(
        source.git.commits("HEAD", f"refs/heads/{branch}", f"refs/remotes/origin/{branch}"),
        mirror.commits(request.head_sha or "HEAD", f"refs/heads/{branch}"),
    )
    tip, earlier = await _later_tip(mirror, users_tip, mirrors_tip), None
    # An earlier try may have got as far as making the branch at its snapshot of the edits.
    if request.include_edits and [tip] == await mirror.commits(_edits_ref(request)):
        tip, earlier = None, tip
    head = named if request.head_sha else (tip or upstream or users_head)
    if head is None:
        what = f"no commit {request.head_sha}. Check the id" if request.head_sha else "no commits. Make a first one"
        raise EvexError("COMMIT_MISSING", f"{source.top} has {what} and call again.")
    if request.read_only and request.branch and not (request.head_sha or tip or upstream):
        raise EvexError("BRANCH_MISSING", f"{source.top} has no branch {branch} to inspect. Check its name.")
    await _require_match(request, mirror, head, [tip])
    edits = await source.edits(mirror) if head == users_head else []
    worktree = _worktree(request, str(source.top), mirror, head).model_copy(update={"folder": source.folder})
    if request.include_edits:
        if head != users_head or (tip and edits and not request.read_only):
            raise EvexError(
                "INVALID_CHECKOUT",
                "include_edits needs the user's HEAD, and for a writer a new branch. Leave branch and head_sha out.",
            )
        worktree = await _with_edits(request, worktree, source, edits, earlier) if edits else worktree
    else:
        worktree = worktree.model_copy(update={"edits_left_out": bool(edits)})
    await _require_folder(worktree, mirror)
    return worktree


async def _later_tip(mirror: Git, users: str | None, mirrors: str | None) -> str | None:
    """The mirror is ahead when a Child's work has not been copied back yet."""
    if not (users and mirrors):
        return users or mirrors
    return mirrors if await mirror.is_ancestor(users, mirrors) else users


def _edits_ref(request: CheckoutRequest) -> str:
    return f"refs/evex/edits/{request.path.name}"


async def _with_edits(
    request: CheckoutRequest, worktree: Worktree, source: Source, edits: list[str], earlier: str | None
) -> Worktree:
    """The edits become the base, so that all that follows it is the Child's own."""
    mirror = mirror_git(worktree)
    base, held = await snapshot(source, mirror, worktree.base_sha, edits)
    base = earlier or base
    await mirror.update_refs(_edits_ref(request), base)
    why = some_of(f"{path} ({reason})" for path, reason in held.items())
    warnings = (f"These of the user's edits are left out: {why}.",) if held else ()
    return worktree.model_copy(update={"base_sha": base, "warnings": warnings})


async def _require_folder(worktree: Worktree, mirror: Git) -> None:
    kind = worktree.folder and (await mirror.run("cat-file", "-t", f"{worktree.base_sha}:{worktree.folder}")).stdout
    if kind not in ("", b"tree\n"):
        raise EvexError(
            "FOLDER_MISSING",
            f"{worktree.base_sha} has no folder {worktree.folder}. "
            f"Name {worktree.repository} or, if the folder is new, commit it or pass include_edits.",
        )


def branch_elsewhere(branch: str, tip: str, head: str) -> EvexError:
    return EvexError(
        "HEAD_MISMATCH",
        f"The branch {branch} is at {tip}, not at {head}, and EVEX never resets a branch. "
        "Pass that commit as head_sha, or name a new branch.",
    )


async def _require_match(request: CheckoutRequest, mirror: Git, head: str, tips: list[str | None]) -> None:
    """A writer starts at the tip of its branch. A reader may look at any commit on it."""
    known = [tip for tip in tips if tip]
    if not known or head in known:
        return
    if not (request.read_only and any([await mirror.is_ancestor(head, tip) for tip in known])):
        raise branch_elsewhere(request.wanted_branch, known[0], head)


def _worktree(request: CheckoutRequest, repository: str, mirror: Git, head: str) -> Worktree:
    return Worktree(
        path=request.path,
        mirror=mirror.common_dir,
        repository=repository,
        branch=request.wanted_branch,
        base_sha=head,
        detached=request.read_only,
    )
