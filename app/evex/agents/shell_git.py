"""The user's git config for a sandboxed shell. Their own file is out of its sight, since it may hold a token."""

import asyncio
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from evex.agents.patterns import escaped
from evex.agents.place import Place
from evex.core.errors import EvexError
from evex.system.files import real
from evex.system.git import Config, git_dirs, last, read_control_file, users_config

_KEPT = re.compile(
    r"(user|author|committer)\.(name|email)|core\.(autocrlf|eol)|init\.defaultbranch|safe\.directory|filter\.lfs\.\w+"
)


async def global_config(place: Place) -> Config:
    with suppress(EvexError):  # the user has no such file, or no git
        return await users_config((await asyncio.to_thread(git_dirs, place.checkout)).own, "--global", "--includes")
    return {}


def variables_for_git(config: Config, place: Place, folder: Path, placeholders: Sequence[str]) -> dict[str, str]:
    """It stands in for the system's config, so that any other still outranks it. Blocks."""
    here = escaped(Path("/", place.cwd.relative_to(place.top))).rstrip("/")
    # A sandbox's placeholders are no part of the project, and it also puts some in `.claude`.
    unseen = [f"{here}/{name}" for name in placeholders if name == ".claude" or not (place.cwd / name).exists()]
    usual = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git")
    entries = [("include.path", "/etc/gitconfig")]
    entries += [(key, value) for key, values in config.items() if _KEPT.fullmatch(key) for value in values]
    for key, name, more in (("core.excludesfile", "ignore", unseen), ("core.attributesfile", "attributes", [])):
        users = read_control_file(real(Path(last(config, key, f"{usual}/{name}")).expanduser())) or ""
        (folder / f"git{name}").write_bytes(os.fsencode("\n".join([users, *more])))
        entries.append((key, str(folder / f"git{name}")))
    (folder / "gitconfig").write_bytes(os.fsencode("".join(_line(*entry) for entry in entries)))
    return {"GIT_CONFIG_SYSTEM": str(folder / "gitconfig")}


def _line(key: str, value: str) -> str:
    section, *middle, name = key.split(".")
    return f"[{' '.join([section, *map(json.dumps, middle)])}]\n{name} = {json.dumps(value, ensure_ascii=False)}\n"
