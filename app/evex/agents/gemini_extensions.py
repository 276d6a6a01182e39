"""The instructions and skills of Gemini CLI's extensions, which stay off since they also run hooks and servers."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from evex.agents.instructions import text_of
from evex.agents.variables import gemini_folder
from evex.core.model import Json
from evex.system.files import real


def extension_files(cwd: Path) -> tuple[list[Path], list[Path]]:
    """The pages and the skills of those that are on in this folder. Blocks."""
    pages: list[Path] = []
    skills: list[Path] = []
    for folder, names in _enabled(cwd):
        # An extension is a stranger's, so it brings in only its own files.
        pages += (file for name in names if (file := real(folder / name)).is_relative_to(folder))
        skills += (file for file in sorted(folder.glob("skills/*/SKILL.md")) if real(file).is_relative_to(folder))
    return pages, skills


def _enabled(cwd: Path) -> Iterator[tuple[Path, list[str]]]:
    installed = gemini_folder() / "extensions"
    for folder in sorted(installed.glob("*/")):
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # it passes over a broken one too
            install = _object_in(folder / ".gemini-extension-install.json")
            source = real(Path(install["source"]) if install.get("type") == "link" else folder)
            manifest = _object_in(source / "gemini-extension.json")
            rules = _object_in(installed / "extension-enablement.json").get(manifest["name"], {}).get("overrides", [])
            fitting = [rule for rule in rules if _covers(rule.removeprefix("!"), cwd)]
            if not (fitting and fitting[-1].startswith("!")):
                names = manifest.get("contextFileName") or "GEMINI.md"
                yield source, [names] if isinstance(names, str) else list(map(str, names))


def _covers(rule: str, cwd: Path) -> bool:
    return bool(re.fullmatch(".*".join(map(re.escape, rule.split("*"))), f"{cwd.as_posix()}/"))


def _object_in(file: Path) -> Json:
    return dict(json.loads(text_of(file) or "{}"))
