"""Reads instructions and skills for a CLI that does not load them itself. All of this blocks."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from evex.agents.access import Readable
from evex.agents.place import Place
from evex.core.errors import EvexError
from evex.system.files import real

_MAX_CHARS = 2**20
_MAX_IMPORT_DEPTH = 5
_CODE = re.compile(r"```.*?```|~~~.*?~~~|`[^`\n]*`|<!--.*?-->", re.DOTALL)
_IMPORT = re.compile(r"(?<!\S)@((?:\\ |[^\s#])+)")
_FRONT_MATTER = re.compile(r"\A---\s*\n(.*?)\n---", re.DOTALL)

MayRead = Callable[[Path], bool]


def text_of(file: Path) -> str:
    if not os.path.isfile(file):
        return ""
    with open(file, encoding="utf-8-sig", errors="replace") as stream:
        text = stream.read(_MAX_CHARS + 1)
    if len(text) > _MAX_CHARS:
        raise unreadable_config(file, f"it has over {_MAX_CHARS:,} characters")
    return text.strip()


def sections(
    files: Iterable[Path], may_read: MayRead, seen: set[Path], depth: int = _MAX_IMPORT_DEPTH
) -> Iterator[str]:
    """Each file under its name, followed by those that it takes in with `@path`."""
    for file in files:
        if real(file) not in seen and may_read(real(file)) and (text := text_of(file)):
            seen.add(real(file))
            yield f"Contents of {file}:\n\n{text}"
            names = _IMPORT.findall(_CODE.sub("", text)) if depth else []
            imports = (real(file).parent / os.path.expanduser(name.replace("\\ ", " ")) for name in names)
            yield from sections(filter(_is_page, imports), may_read, seen, depth - 1)


def _is_page(file: Path) -> bool:
    """A picture or a data set that is only mentioned must neither fill the prompt nor fail the turn."""
    with suppress(OSError, ValueError):
        if file.is_file() and file.stat().st_size <= _MAX_CHARS:
            with file.open("rb") as stream:
                return b"\0" not in stream.read(8000)
    return False


def name_of(file: Path) -> str | None:
    """The name that a skill or a style gives itself."""
    header = _FRONT_MATTER.match(text_of(file))
    found = re.search(r"(?m)^name:(.*)", header[1]) if header else None
    return found[1].strip(" \t\"'") if found else None


def skill_list(files: Iterable[Path]) -> list[str]:
    """Only text is passed on, so the hooks, commands and allow rules that a skill may declare do nothing."""
    entries = []
    for file in files:
        text = text_of(file)
        about, body = (header[1], text[header.end() :]) if (header := _FRONT_MATTER.match(text)) else ("", text)
        if text and not re.search(r"(?m)^disable-model-invocation:\s*true", about):
            wanted = re.findall(r"(?m)^(?:name|description|when_to_use):.*(?:\n+[ \t].*)*", about)
            wanted += [] if re.search(r"(?m)^description:", about) else body.strip().splitlines()[:1]
            entries.append(f"- {file}: {' '.join(' '.join(wanted).split())[:1500]}")
    return ["\n".join(["Skills. When one fits the task, read its file and follow it:", *entries])] if entries else []


def of_the_project(place: Place, access: Readable) -> MayRead:
    """A repository's file can link to, or take in, anything. It gets only what its agent could read by itself."""
    return lambda path: access.allows(path) or (path.suffix == ".md" and path.is_relative_to(place.checkout))


def refuse_links_out(files: Iterable[Path], may_read: MayRead) -> None:
    """For a CLI that loads these files itself, outside its sandbox."""
    for file in files:
        if file.is_symlink() and file.exists() and not may_read(real(file)):
            raise EvexError(
                "AGENT_CONFIG_UNREADABLE",
                f"{file} is a link to {real(file)}, which would go to the model though the agent may not read it. "
                "Remove the link, or have the user add its target to policy.readable.",
            )


def unreadable_config(file: Path, fault: object) -> EvexError:
    return EvexError(
        "AGENT_CONFIG_UNREADABLE",
        f"{file} may hold a provider, rules or instructions, and cannot be read: {fault}. Have the user correct it.",
    )
