"""Bare mirrors of remote repositories, named `owner/name`.

Upstream's branches are kept under refs/remotes/origin, apart from the Children's. In a `clone --mirror` they share
refs/heads, where `fetch --prune` deletes a Child's unpushed branch and a plain `push` deletes upstream's.
"""

import asyncio
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from evex.core.errors import EvexError
from evex.system.files import remove_tree
from evex.system.git import Config, Git, git, read_config
from evex.worktrees.layout import lock, open_repository

_REFSPEC = "+refs/heads/*:refs/remotes/origin/*"
_NAME = re.compile(r"[\w.~+@-]+(/[\w.~+@-]+)+")


def mirror_path(root: Path, repository: str) -> Path:
    folder = f"{repository.removesuffix('.git').replace('/', '--')}.git"
    if not _NAME.fullmatch(repository) or {".", ".."} & set(repository.split("/")) or len(folder.encode()) > 200:
        raise EvexError(
            "INVALID_REPOSITORY",
            f"{_without_password(repository)[:100]!r} does not name a repository. "
            "Give `owner/name`, or for a local repository its absolute path.",
        )
    return root / "mirrors" / folder


def fetch_command(mirror: Path) -> str:
    return shlex.join(["git", "-C", str(mirror), "fetch", "origin", _REFSPEC])


async def open_mirror(mirror: Path, repository: str) -> Git:
    """Refuse a mirror that is missing, belongs to another repository or could lose a branch."""
    here = shlex.quote(str(mirror))
    config = await read_config(mirror)
    if not config:
        raise EvexError(
            "MIRROR_MISSING",
            f"There is no mirror of {repository}. Make it, with the repository's address for URL, and call again: "
            f"git init --bare {here} && git -C {here} remote add origin URL && {fetch_command(mirror)}",
        )
    if config.get("core.bare", [""])[-1] != "true" or await asyncio.to_thread((mirror / "commondir").exists):
        raise EvexError("MIRROR_INVALID", f"{mirror} is not a bare repository. Move it away and make the mirror again.")
    if not _is_origin_of(config, repository):
        raise EvexError(
            "ORIGIN_MISMATCH",
            f"The origin of {mirror} is not {repository}. Check the name, or correct the origin with "
            f"`git -C {here} remote set-url origin URL`, or have the operator run `evex mirror {repository} URL`.",
        )
    targets = [refspec.partition(":")[2] for refspec in config.get("remote.origin.fetch", [])]
    if config.get("remote.origin.mirror", [""])[-1] == "true" or {"refs/*", "refs/heads/*"} & set(targets):
        raise EvexError(
            "MIRROR_UNSAFE",
            f"A fetch in {mirror} could delete a Child's branch, as in any `clone --mirror`. Convert it and call "
            f"again: git -C {here} config remote.origin.mirror false && "
            f"git -C {here} config --replace-all remote.origin.fetch '{_REFSPEC}' && {fetch_command(mirror)}",
        )
    return await open_repository(mirror)


async def update_mirror(root: Path, repository: str, url: str) -> Path:
    """Create or fetch a mirror, with the user's own credentials. The address in its config is never trusted."""
    mirror = mirror_path(root, repository)
    advertised = await git("ls-remote", "--symref", "--", url, "HEAD", "refs/heads/*", as_user=True)
    async with lock(mirror, "-fetch"):
        await create_bare(mirror, "sha256" if re.search(r"^\w{64}\t", advertised, re.MULTILINE) else "sha1")
        if await asyncio.to_thread(lambda: (mirror / "config").is_symlink() or (mirror / "commondir").exists()):
            raise EvexError("MIRROR_INVALID", f"{mirror} was tampered with. Move it away and run this again.")
        store = await open_repository(mirror)
        options = ("--quiet", "--prune", "--no-prune-tags", "--no-write-fetch-head", "--no-recurse-submodules")
        await replace(store, as_user=True).despite_stale_locks("fetch", *options, "--", url, _REFSPEC)
        if default := re.match(r"ref: refs/heads/(\S+)\tHEAD", advertised):
            await store("symbolic-ref", "refs/remotes/origin/HEAD", f"refs/remotes/origin/{default[1]}")
        stored = _without_password(url)  # Children can read the config
        wanted = {"remote.origin.url": stored, "remote.origin.fetch": _REFSPEC, "remote.origin.mirror": "false"}
        await set_config(mirror, {**wanted, "evex.repository": repository, "evex.origin": stored})
    return mirror


async def set_config(mirror: Path, wanted: Mapping[str, str]) -> None:
    """The caller holds the mirror's fetch lock, so a lock on the config is one that a killed git left."""
    config = await read_config(mirror)
    for key, value in wanted.items():
        if config.get(key) != [value]:
            await asyncio.to_thread((mirror / "config.lock").unlink, missing_ok=True)
            await git("config", "--file", mirror / "config", "--replace-all", "--", key, value)


async def create_bare(mirror: Path, object_format: str) -> None:
    """Make an empty mirror, whole or not at all, unless there is one. The caller holds its fetch lock."""
    if not await asyncio.to_thread(mirror.exists):
        draft = mirror.with_suffix(".new")
        await asyncio.to_thread(remove_tree, draft)
        await git("init", "--quiet", "--bare", "--template=", f"--object-format={object_format}", draft)
        await asyncio.to_thread(draft.rename, mirror)


def _is_origin_of(config: Config, repository: str) -> bool:
    urls = config.get("remote.origin.url", [])
    if config.get("evex.repository") == [repository] and urls == config.get("evex.origin"):
        return True  # the operator said so
    # Hosts put other segments around the owner, as in /scm/owner/name or /owner/project/_git/name.
    *owners, name = repository.lower().removesuffix(".git").split("/")
    *before, last = re.split(r"[/:]", "".join(urls[:1]).lower().rstrip("/").removesuffix(".git").rstrip("/"))
    return last == name and all(owner in before or f"~{owner}" in before for owner in owners)


def _without_password(url: str) -> str:
    # Over HTTP a token often stands in the place of the user's name.
    return re.sub(r"^(https?://)[^/]*@|^(\w+://[^/:@]*):[^/]*(@)", r"\1\2\3", url)
