"""What a project installs and checks: its entry in the config, and for the rest what its files imply."""

import asyncio
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from cachetools import LRUCache

from evex.core.errors import EvexError
from evex.core.worktrees import some_of
from evex.settings import Settings
from evex.settings.workspace import Check, ProjectEntry
from evex.system.git import Git, fields
from evex.system.toolchains import VERSION_FILES
from evex.worktrees import recipes
from evex.worktrees.recipes import Derived, SetupStep

MAX_CHECKS = 16
_MAX_TEXT_BYTES = 2**18
_MAX_TEXTS = 2000


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a commit's files say of the project in one folder."""

    derived: Derived
    version_files: Mapping[str, str]  # in that folder and above it, by path
    filters: Mapping[str, Sequence[str]]  # the patterns that `.gitattributes` puts under each
    has_submodules: bool


@dataclass(frozen=True, kw_only=True)
class Project:
    name: str  # its key under `projects`
    entry: ProjectEntry
    traits: Traits
    setup: tuple[SetupStep, ...]
    checks: Mapping[str, Check]
    copy_files: tuple[str, ...]

    @property
    def warnings(self) -> list[str]:
        text = "Changes to {} are left out of commits, because EVEX does not run their filter, {}."
        filters = self.traits.filters.items()
        return [text.format(some_of(patterns), name[:50]) for name, patterns in filters if name != "lfs"][:5]

    def setting(self, key: str) -> str:
        return f'projects."{self.name}".{key}'

    def require_checks(self, names: Sequence[str]) -> None:
        require_checks(names, self.checks, self.setting("checks"))


def require_checks(names: Sequence[str], known: Collection[str], setting: str) -> None:
    if len(names) > MAX_CHECKS:
        raise EvexError("TOO_MANY_CHECKS", f"At most {MAX_CHECKS} checks can be named. Name fewer.")
    if unknown := [name for name in names if name not in known]:
        raise EvexError(
            "UNKNOWN_CHECK",
            f"No check is named {unknown[0][:100]!r}. This project has: {', '.join(known) or 'none'}. "
            f"Name one of those, or have the user add it under {setting}.",
        )


_traits = LRUCache[tuple[str, str], Traits](32)


def is_remembered(commit: str, folder: str) -> bool:
    return (commit, folder) in _traits


async def project_at(settings: Settings, git: Git, commit: str, repository: str, folder: str) -> Project:
    if not is_remembered(commit, folder):
        _traits[commit, folder] = await _read_traits(git, commit, folder)
    traits = _traits[commit, folder]
    names = [posixpath.join(repository, place.path).rstrip("/") for place in recipes.ProjectFolder(folder, {}).upward()]
    if not Path(repository).is_absolute():
        names = [repository.lower().removesuffix(".git")]
    name = next((name for name in names if name in settings.projects), names[0])
    entry, derived = settings.projects.get(name, ProjectEntry()), traits.derived
    # An entry's commands are written for its own folder.
    home = name.removeprefix(repository).lstrip("/") if Path(repository).is_absolute() else ""
    known = {step.argv: step for step in derived.setup}  # a saved command still knows its way round a stale lock file
    commands = [recipes.run_in(argv, home, folder) for argv in entry.setup or ()]
    return Project(
        name=name,
        entry=entry,
        traits=traits,
        setup=derived.setup if entry.setup is None else tuple(known.get(argv, SetupStep(argv)) for argv in commands),
        checks=_checks(settings, entry, derived, home, folder),
        copy_files=settings.workspace.copy_files if entry.copy_files is None else entry.copy_files,
    )


def _checks(settings: Settings, entry: ProjectEntry, derived: Derived, home: str, folder: str) -> dict[str, Check]:
    def started_in(place: str, checks: Mapping[str, Check]) -> dict[str, Check]:
        commands = {name: recipes.run_in(check.command, place, folder) for name, check in checks.items()}
        return {name: check.model_copy(update={"command": commands[name]}) for name, check in checks.items()}

    checks = started_in("", settings.checks)
    if entry.checks is not None:
        return checks | started_in(home, entry.checks)
    shared = settings.checks.get("test")
    if derived.test and (not shared or recipes.is_for_another_language(shared.command, derived.recipes)):
        checks["test"] = Check(command=derived.test)
    return checks


async def _read_traits(git: Git, commit: str, folder: str) -> Traits:
    listing = await git("ls-tree", "-r", "-z", commit, max_bytes=2**30)
    blobs, wanted = await asyncio.to_thread(_parse_listing, listing)
    sizes = await git.sizes(list({blobs[path] for path in wanted})) if wanted else {}
    small = [blob for blob, size in sizes.items() if size <= _MAX_TEXT_BYTES]
    contents = await git.blobs(small) if small else {}
    texts = {path: contents.get(blobs[path], b"").decode("utf-8-sig", "replace") for path in wanted}
    return await asyncio.to_thread(_traits_of, dict.fromkeys(blobs, "") | texts, texts, folder)


def _parse_listing(listing: str) -> tuple[dict[str, str], list[str]]:
    """Each path's blob, and the paths whose text is needed, outermost first."""
    entries = (entry.partition("\t") for entry in fields(listing))
    blobs = {path: facts.rpartition(" ")[2] for facts, _, path in entries}
    names = {*recipes.READ, *VERSION_FILES, ".gitattributes"}
    wanted = [path for path in blobs if path.rpartition("/")[2] in names]
    return blobs, sorted(wanted, key=lambda path: path.count("/"))[:_MAX_TEXTS]


def _traits_of(files: Mapping[str, str], texts: Mapping[str, str], folder: str) -> Traits:
    filters: dict[str, list[str]] = {}
    for path in (path for path in texts if path.endswith(".gitattributes")):
        for pattern, name in re.findall(r"(?m)^[ \t]*([^#\s]\S*)[ \t].*?\bfilter=(\S+)", texts[path]):
            filters.setdefault(name, []).append(posixpath.join(posixpath.dirname(path), pattern.lstrip("/")))
    around = [
        posixpath.join(place.path, name)
        for place in recipes.ProjectFolder(folder, {}).upward()
        for name in VERSION_FILES
    ]
    return Traits(
        derived=recipes.derive(files, folder),
        version_files={path: texts[path] for path in around if path in texts},
        filters=filters,
        has_submodules=".gitmodules" in files,
    )
