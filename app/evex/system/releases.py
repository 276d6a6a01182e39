"""Recognises an installation that `deploy/release.py` made: `PREFIX/releases/NAME/venv`."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Release:
    name: str
    prefix: Path

    @property
    def record(self) -> Path:
        """Says which release is active."""
        return self.prefix / "current-release.json"

    def launcher(self, command: str) -> Path:
        """The path that follows every switch."""
        return self.prefix / "bin" / (f"{command}.cmd" if os.name == "nt" else command)


def own_release() -> Release | None:
    folder = Path(sys.prefix).parent
    managed = folder.parent.name == "releases" and (folder / "release.json").is_file()
    return Release(folder.name, folder.parent.parent) if managed else None
