"""The `control/` folder of the shared workspace. Its methods block, so call them in a thread."""

import logging
import os
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import TypeVar

from itsdangerous import BadSignature

from evex.core.capabilities import signer
from evex.core.model import Model, read_stored
from evex.system.files import sync_folder, write_durably
from evex.system.locks import locked

log = logging.getLogger(__name__)
M = TypeVar("M", bound=Model)


class Control:
    """Agents can write here too, so each record is signed together with its name: none can be forged or moved."""

    def __init__(self, root: Path, secrets: Sequence[str]) -> None:
        self.root = root
        self._signer = signer(secrets, "control")

    def lock(self, name: str) -> AbstractAsyncContextManager[None]:
        return locked(self.root / "locks" / name)

    def write(self, name: str, record: Model, *, replace: bool = True) -> None:
        path = self.root / name
        content = self._signer.sign(f"{name}\n{record.model_dump_json(exclude_defaults=True)}\n")
        try:
            write_durably(path, content, replace=replace)
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(path, content, replace=replace)

    def read(self, name: str, kind: type[M]) -> M | None:
        try:
            signed_name, _, content = self._signer.unsign((self.root / name).read_bytes()).partition(b"\n")
        except FileNotFoundError:
            return None
        except (BadSignature, IsADirectoryError):
            signed_name = content = b""
        if signed_name != os.fsencode(name):
            log.warning("ignored a file that no current key signed", extra={"file": name})
            return None
        return read_stored(kind, content)

    def mark(self, name: str) -> None:
        """For a fact that counts by the file's mere existence. Being empty, it can be made on a full disk."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        sync_folder(path.parent)

    def changed_at(self, name: str) -> float:
        return (self.root / name).stat().st_mtime

    def move(self, name: str, to: str) -> None:
        (self.root / to).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).rename(self.root / to)

    def has(self, name: str) -> bool:
        return (self.root / name).exists()

    def names(self, folder: str) -> list[str]:
        try:
            return [name for name in os.listdir(self.root / folder) if not name.startswith(".")]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def shared_activity(self) -> int | None:
        """A number that changes whenever any replica does anything. None while we are the only one."""
        with suppress(FileNotFoundError):
            return (self.root / "locks").stat().st_mtime_ns if len(self.names("replicas")) > 1 else None
        return None

    def remove(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            (self.root / folder).rmdir()
