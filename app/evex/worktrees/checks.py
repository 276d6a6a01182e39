"""Runs named checks on a throwaway copy of a worktree.

Whatever a check writes is gone with the copy. It is never committed or blamed on the agent, and EVEX never has to
guess which of the two wrote a file.
"""

import asyncio
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from evex.agents.confinement import secret_paths
from evex.core.errors import EvexError, Unavailable
from evex.core.worktrees import CheckResult, CheckRun, CheckRunner, Worktree
from evex.settings import Settings
from evex.settings.workspace import Check
from evex.system import process, sandbox
from evex.worktrees.layout import admin_dir, lock, remove_tree, scratch_dir
from evex.worktrees.state import intact_git

MAX_CHECKS = 16
_COPY_SEC = 900


def require_known(settings: Settings, names: Sequence[str]) -> None:
    if len(names) > MAX_CHECKS:
        raise EvexError("TOO_MANY_CHECKS", f"At most {MAX_CHECKS} checks can be named. Name fewer.")
    for name in names:
        if name not in settings.checks:
            raise EvexError(
                "UNKNOWN_CHECK",
                f"No check is named {name[:100]!r}. The config has: {', '.join(settings.checks) or 'none'}. "
                "Name one of those, or have the user add it under `checks`.",
            )


async def run_checks(
    settings: Settings, worktree: Worktree, head: str, names: Sequence[str], runner: CheckRunner | None
) -> tuple[CheckResult, ...]:
    """One after another in the same copy, so that a build can come before its tests."""
    copy, names = scratch_dir(worktree), list(dict.fromkeys(names))
    async with lock(worktree.path, "-checks"):
        try:
            await _copy(worktree, head, copy)
            return tuple([_result(name, await _run(settings, worktree, name, copy, runner)) for name in names])
        except Unavailable:
            raise
        except (EvexError, OSError) as error:
            return not_run(names, str(error))
        finally:
            await asyncio.to_thread(remove_tree, copy)


def not_run(names: Sequence[str], why: str) -> tuple[CheckResult, ...]:
    return tuple(_result(name, CheckRun(None, f"Not run: {why}")) for name in names)


def _result(name: str, run: CheckRun) -> CheckResult:
    return CheckResult(name=name, passed=run.exit_code == 0 and not run.timed_out, **run._asdict())


async def _run(settings: Settings, worktree: Worktree, name: str, copy: Path, runner: CheckRunner | None) -> CheckRun:
    require_known(settings, [name])  # the config may have been reloaded
    check = settings.checks[name]
    if runner is None:
        return await _run_sandboxed(settings, worktree, check, copy)
    variables = ["env", *(f"{key}={value}" for key, value in check.env.items())] if check.env else []
    return await runner([*variables, *check.command], copy, check.timeout_sec)


async def _run_sandboxed(settings: Settings, worktree: Worktree, check: Check, copy: Path) -> CheckRun:
    confinement = sandbox.Confinement(
        directory=copy,
        stands_for=worktree.path,
        readable=[worktree.mirror, *check.readable],
        hidden=[*await asyncio.to_thread(secret_paths, settings), worktree.mirror / "config"],
        network=check.network,
    )
    done = await sandbox.run(check.command, confinement, env=check.env, timeout_sec=check.timeout_sec)
    return CheckRun(None if done.timed_out else done.returncode, done.stdout.decode(errors="replace"), done.timed_out)


async def _copy(worktree: Worktree, head: str, copy: Path) -> None:
    """With the ignored files, since installed dependencies are among them."""
    await intact_git(worktree)
    await asyncio.to_thread(remove_tree, copy)
    env = {"PATH": os.environ.get("PATH", os.defpath)}
    done = await process.run(["cp", "-a", worktree.path, copy], env=env, timeout_sec=_COPY_SEC)
    if done.returncode:
        raise EvexError("COPY_FAILED", f"Cannot copy the worktree: {done.stderr.decode(errors='replace')[:300]}")
    await asyncio.to_thread(_detach, worktree, head, copy / ".git")


def _detach(worktree: Worktree, head: str, git_dir: Path) -> None:
    """Give the copy a HEAD and an index of its own, so that git works there and leaves the worktree's alone."""
    git_dir.unlink()
    git_dir.mkdir()
    (git_dir / "HEAD").write_text(f"{head}\n")
    (git_dir / "commondir").write_bytes(bytes(worktree.mirror) + b"\n")
    shutil.copy2(admin_dir(worktree) / "index", git_dir / "index", follow_symlinks=False)
