"""Files that must survive a crash whole."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path


def write_durably(path: Path, content: bytes, *, replace: bool = True) -> None:
    """After a crash `path` holds all of the new content or none of it. Only its owner can read it."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as draft:
        try:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
            (os.replace if replace else os.link)(draft.name, path)
        finally:
            Path(draft.name).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def own_secret(path: Path) -> str:
    """Read the secret at `path`, making it first if there is none. Processes that race get the same one."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            write_durably(path, secrets.token_hex(32).encode(), replace=False)
    return path.read_text().strip()
