"""What a turn leaves on the disk. It is noted first, so that the next daemon can clear up after one that was killed."""

import asyncio
import json
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from pydantic import BaseModel, ConfigDict

from evex.agents.guard import Guard, review
from evex.core.model import Json
from evex.core.sandbox import Environment
from evex.core.self_running import AGENT_CONFIGS
from evex.settings.local import MAX_TURN_SEC
from evex.system.files import is_blank, is_placeholder, real, remove_tree

# Where one of these is missing, Claude Code's sandbox mounts a device on the name.
GUARDED_BY_CLAUDE = (
    *(".bash_profile", ".bashrc", ".profile", ".zprofile", ".zshrc", ".ripgreprc"),
    *(".gitconfig", ".gitmodules", ".idea", ".vscode", *AGENT_CONFIGS),
)
_EMPTY_FOLDERS = {*GUARDED_BY_CLAUDE, ".agents", ".aws", ".git"}
_IN_GIT = (
    *("hooks", "config.lock", "config.worktree", "objects/info/alternates", "NOTES_MERGE_WORKTREE", "glab-cli"),
    *(
        f"{at}/.claude-sandbox-noreplace"
        for at in ("info", "objects/info", "objects/info/commit-graphs", "lfs", "lfs/tmp")
    ),
)
_NOTING = threading.Lock()
_NOTE = "traces.json"


class _Note(BaseModel):
    model_config = ConfigDict(defer_build=True)

    began_at: float
    temporary: list[Path]
    guard: Guard | None
    reviewed: bool  # else what the turn wrote goes through a commit of EVEX's, which is judged there
    folders: list[Path]  # in which a sandbox puts placeholders
    entries: list[Path]  # that might be taken for placeholders


@dataclass(frozen=True)
class Traces:
    state_dir: Path
    session_id: str
    turn: int

    @property
    def private(self) -> Path:
        """For what the CLI needs and its agent must not read."""
        return self.state_dir / "turns" / f"{self.session_id}-{self.turn}"

    def beside(self, folder: Path) -> Path:
        """For what must lie on that folder's file system."""
        return folder / f"turn-{self.private.name}"

    def begin(self, cwd: Path, guard: Guard | None, environment: Environment | None) -> Path:
        """Returns a temporary folder for the agent. Blocks."""
        self.private.mkdir(mode=0o700, parents=True, exist_ok=True)
        scratch, folders = Path(mkdtemp(prefix="evex-")).resolve(), [cwd, *(guard.pinned if guard else ())]
        with _NOTING:
            # Of turns that share a folder the last clears it, and goes by how the first found it.
            theirs = {folder: note.entries for note in self._others() for folder in note.folders}
            note = _Note(
                began_at=time.time(),
                temporary=[scratch, *([self.beside(environment.scratch)] if environment else [])],
                guard=guard,
                reviewed=not environment,
                folders=folders,
                entries=[
                    *{entry for each in folders for entry in (theirs[each] if each in theirs else _entries(each))}
                ],
            )
            (self.private / _NOTE).write_text(json.dumps(note.model_dump(), default=str))
        return scratch

    async def end(self) -> Json:
        """Nothing of the turn may be running. Returns what its result should say."""
        details: Json = {}
        note = await asyncio.to_thread(self._clear)
        if note and note.guard and note.reviewed:
            held = self.state_dir / "held" / self.private.name
            try:
                details = await review(note.guard, held, since=note.began_at, until=note.began_at + MAX_TURN_SEC)
            except OSError as error:  # the turn's own result must not be lost over it
                details = {"warning": f"What it wrote could not be searched for hooks and agents' config: {error}"}
        await asyncio.to_thread(remove_tree, self.private)
        return details

    def _clear(self) -> _Note | None:
        with _NOTING:
            if not (note := _read(self.private / _NOTE)):
                return None
            (self.private / _NOTE).unlink()
            shared = {folder for other in self._others() for folder in other.folders}
            now = {entry for folder in note.folders if folder not in shared for entry in _entries(folder)}
            for path in sorted(now.difference(note.entries), reverse=True):
                with suppress(OSError):
                    _remove_if_placeholder(path)
        for folder in note.temporary:
            with suppress(OSError):
                remove_tree(folder)
        return note

    def _others(self) -> list[_Note]:
        return list(filter(None, map(_read, self.private.parent.glob(f"*/{_NOTE}"))))


def make_empty_folders(cwd: Path, names: Sequence[str]) -> list[Path]:
    """Of those names that are free. They go when the turn ends. Blocks."""
    for name in names:
        with suppress(OSError):
            (cwd / name).mkdir()
    return [cwd / name for name in names if os.path.isdir(cwd / name) and not os.path.islink(cwd / name)]


def _read(file: Path) -> _Note | None:
    with suppress(OSError, ValueError):
        return _Note.model_validate(json.loads(file.read_text()))
    return None


def _entries(folder: Path) -> list[Path]:
    found = [*folder.glob(".*"), *folder.glob(".claude/*"), *(folder / ".git" / name for name in _IN_GIT)]
    return [path for path in found if os.path.lexists(path) and real(path.parent) == path.parent]


def _remove_if_placeholder(path: Path) -> None:
    is_in_git = any(path.as_posix().endswith(f"/.git/{name}") for name in _IN_GIT)
    if path.is_dir():
        if is_in_git or path.name in _EMPTY_FOLDERS or path.parent.name == ".claude":
            path.rmdir()  # fails unless it is empty
    elif is_placeholder(path) or (is_blank(path) if path.suffix == ".lock" else is_in_git and not path.stat().st_size):
        path.unlink()
