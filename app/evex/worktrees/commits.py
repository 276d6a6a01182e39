"""Commits a worktree's changes, and shows them."""

import asyncio
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from evex.agents.denied import denied_by_any_agent
from evex.agents.place import Place
from evex.core.errors import EvexError
from evex.core.worktrees import Worktree, some_of
from evex.system.files import real
from evex.system.git import Git, complaint, fields, last, lines, read_config, read_control_file, users_config
from evex.worktrees.filters import filtered_files, without_raw_files
from evex.worktrees.layout import admin_dir, damage, mirror_git, own_index, worktree_git
from evex.worktrees.left_out import held_back
from evex.worktrees.sources import Source, open_source, source_of
from evex.worktrees.state import CheckoutState, read_state
from evex.worktrees.syncing import IDENTITY, complete_difference

DEFAULT_BRANCHES = (
    *(f"refs/remotes/origin/{name}" for name in ("HEAD", "main", "master")),
    *(f"refs/heads/{name}" for name in ("main", "master")),
    "HEAD",
)

_IDENTITY_VARIABLES = {"EMAIL": "user.email", "GIT_AUTHOR_EMAIL": "user.email", "GIT_AUTHOR_NAME": "user.name"}
_UNDER_WAY = {"rebase-merge": "rebase", "rebase-apply": "rebase", "sequencer": "cherry-pick"}


async def commit(worktree: Worktree, message: str | None) -> None:
    """Commit what is uncommitted, if there is a message, and take what is raw out of the agent's own commits."""
    if await asyncio.to_thread(damage, worktree):
        return
    git, admin = worktree_git(worktree), admin_dir(worktree)
    if not (message or await _has_raw_files(worktree)):
        return
    state = await read_state(git)
    if not (state.head and state.is_on_branch_of(worktree)) or await unfinished(worktree, state):
        return
    head = state.head
    if head != worktree.base_sha:
        head = await without_raw_files(mirror_git(worktree), head, worktree.base_sha)
    merging = await asyncio.to_thread(merge_heads, worktree)
    if head == state.head and not (message and (state.changes or merging)):
        return
    # A private index, so that neither a lock left by a killed agent nor an ignored file that it staged is in the way.
    index = await asyncio.to_thread(_copy_index, admin)
    git = git.with_env(GIT_INDEX_FILE=str(index))
    if head != state.head:
        await git.move_branch(worktree.branch, to=head, expected=state.head)
    if head != state.head or state.has_staged:
        await git("read-tree", "--reset", head)
        state = await read_state(git)
    if message:
        tree, _ = await tree_with(git, list(state.changes), worktree.base_sha)
        if merging or tree != await git("rev-parse", f"{head}^{{tree}}"):
            sha = await commit_as_user(git, tree, [head, *merging], message)
            await git.move_branch(worktree.branch, to=sha, expected=head)
    await asyncio.to_thread(_adopt_index, index, merge_is_over=bool(message))


async def _has_raw_files(worktree: Worktree) -> bool:
    mirror = mirror_git(worktree)
    tip = await mirror.tip(worktree.branch) or worktree.base_sha
    return any(file.is_raw for file in await filtered_files(mirror, tip, [worktree.base_sha]))


async def snapshot(source: Source, mirror: Git, head: str, edits: Sequence[str]) -> tuple[str, dict[str, str]]:
    """A commit in the mirror with the user's edits, and those that it leaves out. Their repository is only read."""
    files = replace(mirror, work_tree=source.top, options=source.with_rules_of(mirror).options)
    async with own_index(files.with_options({"core.sparsecheckout": "false"}), head) as git:
        tree, held = await tree_with(git, edits, head, by_agent=False)
    return await commit_as_user(mirror, tree, [head], "Keep the edits that were not yet committed"), held


async def tree_with(
    git: Git, changes: Sequence[str], base: str, *, by_agent: bool = True
) -> tuple[str, dict[str, str]]:
    """Add these changes to the index. Returns its tree, and the changes that were held back."""
    top = git.work_tree
    assert top
    held = await held_back(git, changes, base, by_agent=by_agent)
    paths = [path for path in changes if path not in held]
    # Git refuses even to look at a path whose folder has become a link.
    behind_links = await asyncio.to_thread(lambda: {p for p in paths if real((top / p).parent) != (top / p).parent})
    if behind_links:
        await git("update-index", "--force-remove", "-z", "--stdin", stdin=lines(behind_links, "\0"))
    rest = lines((path for path in paths if path not in behind_links), "\0")
    await git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=rest)
    return await git("write-tree", "--missing-ok"), held


async def commit_as_user(git: Git, tree: str, parents: Sequence[str], message: str) -> str:
    """The mirror of a user's repository has their identity in its config. Any other may, or else it is global."""
    config = await read_config(git.common_dir)
    if not {"user.name", "user.email"} <= config.keys():
        # Variables come last, unlike in git: one daemon serves every project, with those of whichever started it.
        variables = {key: [os.environ[name]] for name, key in _IDENTITY_VARIABLES.items() if name in os.environ}
        config = {**variables, **await users_config(), **config}
    identity = {key: value for key in IDENTITY if (value := last(config, key))}
    return await git.with_options(identity).commit_tree(tree, parents, message)


def merge_heads(worktree: Worktree) -> list[str]:
    return re.findall(r"\b[0-9a-f]{40,64}\b", read_control_file(admin_dir(worktree) / "MERGE_HEAD") or "")


async def unfinished(worktree: Worktree, state: CheckoutState) -> str | None:
    """The merge or rebase that the agent has left half done, if any."""

    def look() -> str | None:
        admin = admin_dir(worktree)
        if doing := next((name for folder, name in _UNDER_WAY.items() if os.path.exists(admin / folder)), None):
            return f"unfinished {doing}"
        conflicts = state.unmerged or files_with_markers(worktree, state)
        return f"unfinished merge: conflicts remain in {some_of(conflicts)}" if conflicts else None

    return await asyncio.to_thread(look)


def files_with_markers(worktree: Worktree, state: CheckoutState) -> list[str]:
    """Outside a merge, markers are content like any other. Blocks."""
    names = ("MERGE_HEAD", "MERGE_MSG", "SQUASH_MSG")  # the last two stay after a cherry-pick or a squash
    if not any(os.path.exists(admin_dir(worktree) / name) for name in names):
        return []
    return [path for path in state.changes if _has_markers(read_control_file(worktree.path / path, 2**26) or "")]


def _has_markers(text: str) -> bool:
    return all(re.search(f"(?m)^{marker}", text) for marker in ("<{7} ", r"={7}\r?$", ">{7} "))


async def diff(worktree: Worktree, max_chars: int, roots: Sequence[Path], *, for_agent: bool) -> str:
    mirror = mirror_git(worktree)
    old, new = worktree.base_sha, f"refs/heads/{worktree.branch}"
    span = (await fork_point(*await with_user_history(worktree, roots), old), old) if worktree.detached else (old, new)
    with suppress(EvexError):  # the diff then says what git cannot read
        if source := await source_of(worktree, roots):
            await complete_difference(source, mirror, span[0] or f"{old}^", span[1])
    return await diff_between(mirror, *span, max_chars, worktree if for_agent else None)


async def diff_between(mirror: Git, old: str | None, new: str, max_chars: int, readers: Worktree | None) -> str:
    """Made without a worktree, whose `.gitattributes` could pass a file off as binary. No `old`: the last commit.

    If an agent will read it, `readers` is that agent's worktree, whose rules may deny it some files.
    """
    span = (old, new) if old else ("--root", "--no-commit-id", "--diff-merges=first-parent", new)
    options = ("-r", "--stat=160", "--patch", "--find-renames", "--no-ext-diff", "--no-textconv")
    denied = await _denied(mirror, span, readers) if readers else []
    others = (f":(exclude,literal){path}" for path in denied)
    done = await mirror.run("diff-tree", *options, *span, "--", *others, max_bytes=4 * max_chars + 4)
    text = f"[Changed too, and denied to agents: {some_of(denied)}]\n" if denied else ""
    text += done.stdout.decode(errors="replace")
    if done.returncode and not done.truncated:
        return f"[git could not make the diff: {complaint(done)}]"
    note = "\n[The diff is cut here. Read the files themselves for the rest.]"
    return text if len(text) <= max_chars else text[: max(max_chars - len(note), 0)] + note


async def _denied(mirror: Git, span: Sequence[str], worktree: Worktree) -> list[str]:
    listed = await mirror.run("diff-tree", "-r", "-z", "--name-only", "--no-renames", *span)
    place = Place(worktree.start, worktree.path, Path(worktree.repository) if worktree.from_path else worktree.path)

    def look() -> list[str]:
        denies = denied_by_any_agent(place)
        return [path for path in fields(os.fsdecode(listed.stdout)) if denies(place.top / path)]

    return await asyncio.to_thread(look)


async def with_user_history(worktree: Worktree, roots: Sequence[Path]) -> tuple[Git, Git]:
    """The mirror, able to see the user's commits too, and the repository in which the user's branches are."""
    mirror = mirror_git(worktree)
    if not worktree.from_path:
        return mirror, mirror
    home = (await open_source(worktree.repository, roots)).git
    return mirror.seeing(home), home


async def fork_point(git: Git, home: Git, commit: str) -> str | None:
    """The latest commit that the branch shares with a default branch, or with the user's current one."""
    tips = {tip for tip in await home.commits(*DEFAULT_BRANCHES) if tip}
    others = [tip for tip in tips if not await git.is_ancestor(commit, tip)]
    if not others:
        return None
    return (await git.run("merge-base", commit, *others)).stdout.decode().strip() or None


def _copy_index(admin: Path) -> Path:
    index = admin / "evex-index"
    for stale in (index, index.with_suffix(".lock")):
        stale.unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.copy2(admin / "index", index)  # with its time, by which git knows which entries to distrust
    return index


def _adopt_index(index: Path, *, merge_is_over: bool) -> None:
    index.replace(index.with_name("index"))
    for name in ("MERGE_HEAD", "MERGE_MSG", "MERGE_MODE", "SQUASH_MSG", "CHERRY_PICK_HEAD") if merge_is_over else ():
        index.with_name(name).unlink(missing_ok=True)
