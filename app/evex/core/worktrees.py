"""Checkouts, and what EVEX reports about them."""

import json
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, TypeVar

from evex.core.errors import EvexError
from evex.core.model import Model

T = TypeVar("T")

MAX_EVIDENCE_CHARS = 12_000

# The rules of git-check-ref-format, for a branch.
_BAD_BRANCH = re.compile(
    r"[\x00-\x20\x7f~^:?*\[\\\ud800-\udfff]|\.\.|@\{|//|(^|/)\.|\.lock(/|$)|^[-/]|[/.]$|^(HEAD|@|)$"
)


class Worktree(Model):
    path: Path
    mirror: Path
    repository: str  # `owner/name`, or the path of the user's checkout
    branch: str
    base_sha: str  # empty until the checkout has been made
    detached: bool = False
    edits_left_out: bool = False  # the user's checkout had uncommitted edits
    folder: str = ""  # where its agents start, from the top
    warnings: tuple[str, ...] = ()  # what it lacks that a checkout of the user's may have

    @property
    def from_path(self) -> bool:
        return self.repository.startswith("/")

    @property
    def project(self) -> str:
        """As a Mission would name it."""
        return f"{self.repository}/{self.folder}".rstrip("/")

    @property
    def start(self) -> Path:
        """Where its agents work."""
        return self.path / self.folder


class CheckRun(NamedTuple):
    exit_code: int | None
    output: str
    timed_out: bool = False


# Takes argv, the directory and a time limit in seconds.
CheckRunner = Callable[[Sequence[str], Path, int], Awaitable[CheckRun]]


class CheckResult(Model):
    name: str
    passed: bool
    exit_code: int | None
    timed_out: bool = False
    output: str = ""  # its end
    could_not_run: str | None = None  # why this result says nothing about the work

    @property
    def verdict(self) -> str:
        if self.could_not_run:
            return f"could not run, because {self.could_not_run}"
        return "passed" if self.passed else "timed out" if self.timed_out else "failed"


class SetupFailure(Model):
    command: str
    advice: str
    output: str = ""  # its end


class Commit(Model):
    sha: str
    subject: str


class Evidence(Model):
    base_sha: str
    head_sha: str | None  # None if the worktree could not be read
    commits: tuple[Commit, ...] = ()  # newest first
    changed_files: tuple[str, ...] = ()  # since the base, committed or not
    runs_by_itself: tuple[str, ...] = ()  # those of the committed ones that a shell, an editor or CI would run
    dirty: bool = False
    left_out: tuple[str, ...] = ()  # what the agent wrote and `head_sha` lacks, each with the reason
    failed_setup: SetupFailure | None = None
    checks: tuple[CheckResult, ...] = ()
    warnings: tuple[str, ...] = ()
    violations: tuple[str, ...] = ()
    omitted: dict[str, int] = {}  # noqa: RUF012 (how many entries were cut from each list)

    def bounded(self, total_commits: int = 0) -> "Evidence":
        """Cut each part to its share of MAX_EVIDENCE_CHARS, and say how much is missing."""
        lists = {
            "commits": _first_that_fit(self.commits, 1800, lambda commit: commit.model_dump()),
            "changed_files": _first_that_fit(self.changed_files, 1900, str),
            "runs_by_itself": _first_that_fit(self.runs_by_itself, 350, str),
            "left_out": _first_that_fit(_shortened(self.left_out), 1000, str),
            "warnings": _first_that_fit(_shortened(self.warnings), 700, str),
            "violations": _first_that_fit(_shortened(self.violations), 1500, str),
        }
        totals = {part: len(getattr(self, part)) for part in lists}
        totals["commits"] = max(total_commits, len(self.commits))
        omitted = {part: total - len(lists[part]) for part, total in totals.items() if total > len(lists[part])}
        return self.model_copy(update={**lists, **self._outputs_that_fit(4200), "omitted": omitted})

    def _outputs_that_fit(self, room: int) -> dict[str, object]:
        """A failure's output is what the reader needs, so it gets ten times the room of a success's."""
        runs: list[CheckResult | SetupFailure] = [*self.checks, *filter(None, [self.failed_setup])]
        weights = [1 if isinstance(run, CheckResult) and run.passed else 10 for run in runs]
        room -= sum(_size(run.model_dump() | {"output": ""}) for run in runs)
        cut = [
            run.model_copy(update={"output": _end_that_fits(run.output, room * weight // max(sum(weights), 10))})
            for run, weight in zip(runs, weights, strict=True)
        ]
        return {"checks": tuple(cut[: len(self.checks)]), "failed_setup": cut[-1] if self.failed_setup else None}


def require_branch_name(branch: str) -> None:
    if len(branch) > 240 or _BAD_BRANCH.search(branch):
        raise EvexError("INVALID_BRANCH", f"{branch[:100]!r} is not a valid branch name. Use one like `fix/login`.")


def printable(text: str) -> str:
    """A file name need not be UTF-8, but JSON must be."""
    return os.fsencode(text).decode(errors="backslashreplace")


def some_of(names: Iterable[str]) -> str:
    """For a message: the first few, and how many more there are."""
    ordered = sorted(names)
    more = f" and {len(ordered) - 3} more" if len(ordered) > 3 else ""
    return ", ".join(printable(name)[:80] for name in ordered[:3]) + more


def outside(paths: Iterable[str], allowed: Sequence[str]) -> list[str]:
    """The paths that no pattern covers. A pattern is a file, a folder or a glob, from the top of the repository."""
    patterns = [[part for part in pattern.split("/") if part not in ("", ".")] for pattern in allowed]
    return [path for path in paths if not any(_covers(pattern, path.split("/")) for pattern in patterns)]


def _covers(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    reached = {0}  # how many parts the pattern so far can have matched
    for glob in pattern:
        if glob == "**":
            reached = set(range(min(reached), len(parts) + 1))
        else:  # the equality is for names such as `[id]`
            reached = {n + 1 for n in reached if n < len(parts) and (parts[n] == glob or fnmatchcase(parts[n], glob))}
        if not reached:
            return False
    return True


def _shortened(texts: Iterable[str]) -> list[str]:
    return [text[: 300 if text.isascii() else 100] for text in texts]


def _size(value: object) -> int:
    return len(json.dumps(value)) + 2


def _first_that_fit(entries: Sequence[T], room: int, as_json: Callable[[T], object]) -> tuple[T, ...]:
    for count, entry in enumerate(entries):
        if (room := room - _size(as_json(entry))) < 0:
            return tuple(entries[:count])
    return tuple(entries)


def _end_that_fits(text: str, room: int) -> str:
    end = text[-room:] if room > 0 else ""
    while end and _size(end) > room:
        end = end[len(end) // 8 + 1 :]
    return text if end == text else f"[cut]{end}"
