"""What Claude Code would load by itself in a folder. It loads none of it once its settings are shut out. Blocks."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from evex.agents.claude_config import Preferences
from evex.agents.instructions import MayRead, name_of, sections, skill_list, text_of
from evex.agents.place import Place
from evex.agents.variables import claude_folder
from evex.system.files import real

_NAMES = ("CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")
_PREFACE = (
    "These are the instructions of the user and of the project. They override your defaults. A rule that lists `paths` "
    "is for those files alone. Before you work in a folder below the working directory, read any CLAUDE.md there."
)


def instructions(place: Place, chosen: Preferences, skills: Iterable[Path], may_read: MayRead) -> str:
    """`may_read` bounds what the project's files may link to or take in. The user's own are not bound."""
    user, seen = claude_folder(), set[Path]()
    memory = user / "projects" / re.sub(r"[^A-Za-z0-9]", "-", str(place.checkout)) / "memory/MEMORY.md"
    above = [folder for folder in reversed(place.checkout.parents) if folder != Path.home()]
    own = [user / "CLAUDE.md", *_rules(user), *(file for folder in above for file in _files_of(folder))]
    own += [Path.home() / "CLAUDE.md"] if Path.home() in place.checkout.parents else []
    project = [file for folder in place.folders for file in _either(place, folder)]
    if not any(map(Path.is_file, project)):
        project = [file for file, _ in place.find("AGENTS.md")][:1]
    parts = [
        *sections((file for file in own if not chosen.excludes(file)), lambda path: True, seen),
        *sections((file for file in project if not chosen.excludes(file)), may_read, seen),
        *sections([memory] if chosen.auto_memory_enabled else [], lambda path: True, seen),
        *sections(_style(user, chosen), lambda path: True, seen, depth=0),
        *(text for folder in place.folders for text in sections(_style(folder / ".claude", chosen), may_read, seen, 0)),
        *skill_list([*skills, *(file for file in _project_skills(place) if may_read(real(file)))]),
        *([f"Always answer in this language: {chosen.language}"] if chosen.language else []),
    ]
    return "\n\n".join([_PREFACE, *parts])


def users_skills(chosen: Preferences) -> list[Path]:
    folders = [claude_folder()]
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # an internal format
        plugins = json.loads(text_of(claude_folder() / "plugins/installed_plugins.json"))["plugins"]
        folders += [Path(plugins[name][0]["installPath"]) for name in plugins if chosen.enabled_plugins.get(name)]
    return [real(file) for folder in folders for file in _skills_in(folder)]


def _either(place: Place, folder: Path) -> Iterator[Path]:
    """A worktree's own files, and those that only the user's checkout has."""
    own = _files_of(folder)
    yield from own
    theirs = place.in_checkout(folder)
    yield from (file for file in _files_of(theirs) if not (folder / file.relative_to(theirs)).exists())


def _files_of(folder: Path) -> list[Path]:
    return [*(folder / name for name in _NAMES), *_rules(folder / ".claude")]


def _rules(config: Path) -> list[Path]:
    return sorted([*config.glob("rules/**/*.md"), *config.glob("rules/*/*.md")])  # only the second follows a link


def _style(config: Path, chosen: Preferences) -> list[Path]:
    files = sorted(config.glob("output-styles/*.md")) if chosen.output_style else []
    return [file for file in files if chosen.output_style in (file.stem, name_of(file))]


def _project_skills(place: Place) -> Iterator[Path]:
    return (file for folder in place.folders for file in _skills_in(folder / ".claude"))


def _skills_in(config: Path) -> list[Path]:
    return sorted([*config.glob("skills/*/SKILL.md"), *config.glob("commands/**/*.md")])
