"""Edits to files, and the journal that lets them be undone."""

import codecs
import hashlib
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from evex.cli.setup import documents
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.system.files import write_durably

_BOM = codecs.BOM_UTF8.decode()


@dataclass(frozen=True)
class Edit:
    """None stands for a key that is absent."""

    keys: tuple[str, ...]
    old: Any
    new: Any
    ours: bool = False  # undone even if it was changed since


@dataclass(frozen=True)
class FileChange:
    file: Path
    edits: list[Edit]


@dataclass(frozen=True)
class _Entry:
    change: FileChange
    before: str | None
    after_sha256: str


_ENTRIES = TypeAdapter(list[_Entry])


def read_values(file: Path) -> Json:
    with _naming(file):
        return _load(file, _read(file))


def change_of(file: Path, wanted: dict[tuple[str, ...], Any], ours: Sequence[str] = ()) -> FileChange:
    values = read_values(file)
    edits = [Edit(keys, documents.look_up(values, keys), new, keys == ours) for keys, new in wanted.items()]
    return FileChange(file, [edit for edit in edits if edit.old != edit.new])


def write_change(change: FileChange) -> None:
    """Outside the journal, so that undoing the setup does not take it back."""
    _, after = _draft(change)
    with _naming(change.file):
        _write(change.file, after)


class Journal:
    def __init__(self, file: Path) -> None:
        self._file = file
        with _naming(file):
            self._entries = _ENTRIES.validate_json(_read(file) or "[]")

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(entry.change.file for entry in self._entries))

    def apply(self, changes: Sequence[FileChange]) -> None:
        """All or none. The files are read afresh, because their owners may have saved them since the plan."""
        earlier = len(self._entries)
        drafts = [_draft(change) for change in changes]
        for entry, after in drafts:
            self._entries.append(entry)
            try:
                with _naming(entry.change.file):
                    self._save()
                    _write(entry.change.file, after)
            except EvexError:
                self._entries.pop()
                self.undo(keep=earlier)
                with suppress(OSError):  # it may be the journal that cannot be written
                    self._save()
                raise

    def undo(self, *, keep: int = 0) -> None:
        """A file that nobody has touched gets its old bytes back. In any other, later changes are kept."""
        while len(self._entries) > keep:
            entry = self._entries[-1]
            with _naming(file := entry.change.file):
                if (text := _read(file)) is not None and _digest(text) == entry.after_sha256:
                    _write(file, entry.before)
                elif text is not None:
                    values = _load(file, text)
                    found = [(edit, documents.look_up(values, edit.keys)) for edit in entry.change.edits]
                    back = [(e.keys, e.old) for e, now in found if now is not None and (e.ours or now == e.new)]
                    _write(file, _edited(file, text, back))
            self._entries.pop()
            self._save()

    def _save(self) -> None:
        _write(self._file, _ENTRIES.dump_json(self._entries).decode() if self._entries else None)


def _draft(change: FileChange) -> tuple[_Entry, str]:
    """The journal's entry, and the file's new text."""
    with _naming(change.file):
        before = _read(change.file)
        after = _edited(change.file, before, [(edit.keys, edit.new) for edit in change.edits])
    return _Entry(change, before, _digest(after)), after


def _edited(file: Path, text: str | None, values: Sequence[tuple[documents.Keys, Any]]) -> str:
    mark = _BOM if text and text.startswith(_BOM) else ""
    expected, text = _load(file, text), (text or "").removeprefix(mark)
    for keys, value in values:
        text = documents.put(text, keys, value, toml=file.suffix == ".toml")
        expected = _with(expected, keys, value)
    if _pruned(_load(file, text)) != _pruned(expected):
        raise ValueError("its layout is one that an edit would damage")
    return mark + text


def _with(values: Any, keys: documents.Keys, value: Any) -> Any:
    if not keys:
        return value
    if not isinstance(values := values or {}, dict):
        raise ValueError(f"what should hold {keys[0]!r} is no object")
    return {**values, keys[0]: _with(values.get(keys[0]), keys[1:], value)}


def _pruned(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: kept for key, item in value.items() if (kept := _pruned(item)) not in (None, {})}


def _load(file: Path, text: str | None) -> Json:
    return documents.load((text or "").removeprefix(_BOM), toml=file.suffix == ".toml")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _read(file: Path) -> str | None:
    return file.read_bytes().decode() if file.exists() else None


def _write(file: Path, text: str | None) -> None:
    file = file.resolve()  # a link, as into a dotfiles repository, stays a link
    if text is None:
        file.unlink(missing_ok=True)
        return
    mode = stat.S_IMODE(file.stat().st_mode) if file.exists() else 0o600
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_durably(file, text.encode())
    file.chmod(mode)


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise EvexError(
            "FILE_UNUSABLE", f"{file} was left as it is: {error}. Correct it, or name other hosts with --host."
        ) from None
