"""Where a turn works, and where the files lie that configure an agent there. All of this blocks."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from evex.core.sandbox import Environment
from evex.system.git import top_of


@dataclass(frozen=True)
class Place:
    cwd: Path
    top: Path  # of its repository
    checkout: Path  # the user's own of that project, which has the ignored files that a worktree lacks

    @classmethod
    def of(cls, cwd: Path, environment: Environment | None = None) -> "Place":
        if environment:
            return cls(cwd, environment.top, environment.checkout or environment.top)
        top = top_of(cwd)
        top = cwd if Path.home().is_relative_to(top) else top  # a repository of dotfiles is no project
        return cls(cwd, top, top)

    @property
    def folders(self) -> list[Path]:
        """From the top down to `cwd`."""
        return [folder for folder in (*reversed(self.cwd.parents), self.cwd) if folder.is_relative_to(self.top)]

    def in_checkout(self, path: Path) -> Path:
        return self.checkout / path.relative_to(self.top)

    def versions(self, path: Path) -> list[Path]:
        """Those that exist of a path in the project: the turn's own, then the user's."""
        return [each for each in dict.fromkeys((path, self.in_checkout(path))) if os.path.exists(each)]

    def find(self, *names: str) -> Iterator[tuple[Path, Path]]:
        """Every version of these names in `folders`, each with the folder that it is about."""
        for folder in self.folders:
            yield from ((file, folder) for name in names for file in self.versions(folder / name))
