"""Patterns for paths, as in a `.gitignore`."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec


def escaped(path: Path) -> str:
    return re.sub(r"([\\*?\[\]])", r"\\\1", path.as_posix())


def is_pattern(path: Path | str) -> bool:
    return bool(re.search(r"[*?\[\]]", str(path)))


def matcher(patterns: Iterable[str], base: Path = Path("/")) -> Callable[[Path], bool]:
    """In any case of letters, as Claude Code and Gemini CLI take theirs."""
    spec = GitIgnoreSpec([])
    for pattern in patterns:
        with suppress(ValueError, re.error):  # git passes over such a line too
            spec += GitIgnoreSpec.from_lines([pattern.lower()])
    return lambda path: path.is_relative_to(base) and spec.match_file(path.relative_to(base).as_posix().lower())
