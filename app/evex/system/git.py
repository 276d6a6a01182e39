"""Git, run so that nothing inside a repository can make it execute a program.

An agent may be able to write a repository's config, hooks and attributes. Switching off each dangerous key would be a
race against both the agent and git's next release, so git never reads them: GIT_COMMON_DIR points at `sealed/`, a
folder of this package with an empty config. Objects come from GIT_OBJECT_DIRECTORY, and git finds refs from GIT_DIR
whatever that variable says. A filter or driver that `.gitattributes` names is then undefined, and does nothing. The one
filter that is defined, for LFS, is EVEX's own.

What remains is git starting a second git inside a submodule, which would read that one's config. Callers avoid it:
`status` takes `--ignore-submodules=dirty`, and `update-index` stands in for `add`.
"""

import asyncio
import os
import re
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from evex.core.errors import EvexError
from evex.system import lfs, process
from evex.system.files import real

Config = Mapping[str, Sequence[str]]

FETCH_QUIETLY = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")

_SEALED = Path(__file__).with_name("sealed")
_TIMEOUT_SEC = 900
_MAX_BYTES = 64 * 2**20
_STALE_LOCK_SEC = 3  # git holds a ref's lock for milliseconds
_OPTIONS = {
    "checkout.workers": "0",  # one for each core, once there are many files
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "core.commitGraph": "false",  # a forged one could misreport history
    "core.precomposeUnicode": "true",
    "core.quotePath": "false",
    "core.fsync": "committed,reference",
    "filter.lfs.required": "true",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "safe.directory": "*",  # ownership guards against the config, which is not read
    "user.name": "EVEX",
    "user.email": "evex@localhost",
}
_GIT = ("git", *(word for key, value in _OPTIONS.items() for word in ("-c", f"{key}={value}")))
_LOCK_IN_THE_WAY = re.compile(r"Unable to create '(.+\.lock)': File exists")
_OWN_WORDS = re.compile(
    r"(?<=^fatal: )[A-Za-z ,-]+|(?<=^error: )[A-Za-z ,-]+|'refs/heads/[^']*' exists|index file [a-z ]+"
    r"|No space left on device|Permission denied|Read-only file system|File name too long|File exists",
    re.MULTILINE,
)
_configs = LRUCache[str, Config](64)


@dataclass(frozen=True, kw_only=True)
class Git:
    """One repository, or one worktree of it."""

    common_dir: Path  # holds the objects and the branches
    object_format: str = "sha1"
    git_dir: Path | None = None  # holds a worktree's HEAD and index
    work_tree: Path | None = None
    options: Mapping[str, str] = field(default_factory=dict)  # config keys, none of which may name a program
    lfs_stores: Sequence[Path] = ()  # new objects go to the first; with none, pointers are only worked out
    env: Mapping[str, str] = field(default_factory=dict)
    as_user: bool = False  # with the user's variables and global config, which hold the credentials for a remote

    async def __call__(self, *args: str | Path, stdin: str = "", max_bytes: int = _MAX_BYTES) -> str:
        """The output of a command that must succeed."""
        return output_of(args[0], await self.run(*args, stdin=stdin, max_bytes=max_bytes), verbatim=self.as_user)

    async def run(self, *args: str | Path, stdin: str = "", max_bytes: int = _MAX_BYTES) -> process.Completed:
        env = {**_environment(self.as_user), **self._seal, "GIT_DIR": str(self.git_dir or self.common_dir), **self.env}
        place = f"--work-tree={self.work_tree}" if self.work_tree else "--bare"
        options = {"filter.lfs.process": shlex.join(lfs.command(self.lfs_stores)), **self.options}
        settings = (word for key, value in options.items() for word in ("-c", f"{key}={value}"))
        return await _run([*_GIT, place, *settings], args, env, self.work_tree, stdin, max_bytes)

    def with_env(self, **env: str) -> "Git":
        return replace(self, env={**self.env, **env})

    def with_options(self, options: Mapping[str, str]) -> "Git":
        return replace(self, options={**self.options, **options})

    def seeing(self, other: "Git") -> "Git":
        """Able to read the other repository's objects too."""
        quoted = re.sub(r'(["\\])', r"\\\1", str(other.common_dir / "objects"))  # colons divide this list
        return self.with_env(GIT_ALTERNATE_OBJECT_DIRECTORIES=f'"{quoted}"')

    @property
    def uses_reftable(self) -> bool:
        return (self.common_dir / "reftable").is_dir()

    async def refs(self, *prefixes: str) -> dict[str, str]:
        rows = await self("for-each-ref", "--format=%(refname) %(objectname)", *prefixes)
        return dict(row.partition(" ")[::2] for row in rows.split("\n") if row)

    async def blobs(self, ids: Sequence[str]) -> dict[str, bytes]:
        """The content of those that are here."""
        output = os.fsencode(await self("cat-file", "--batch", stdin=lines(ids))) + b"\n"
        found, start = {}, 0
        for name in ids:
            header = output[start : output.index(b"\n", start)]
            start += len(header) + 1
            if not header.endswith(b" missing"):
                found[name] = output[start : start + int(header.split()[2])]
                start += len(found[name]) + 1
        return found

    async def sizes(self, ids: Sequence[str]) -> dict[str, int]:
        """Of the objects among these that are here."""
        rows = (await self("cat-file", "--batch-check=%(objectname) %(objectsize)", stdin=lines(ids))).splitlines()
        return {name: int(size) for name, size in map(str.split, rows) if size.isdigit()}

    async def commits(self, *names: str) -> list[str | None]:
        """The commit that each name stands for, if there is one."""
        found = await self("cat-file", "--batch-check=%(objectname)", stdin=lines(f"{n}^{{commit}}" for n in names))
        return [None if " " in line else line for line in found.split("\n")]

    async def tip(self, branch: str) -> str | None:
        return (await self.commits(f"refs/heads/{branch}"))[0]

    async def is_ancestor(self, older: str, newer: str) -> bool:
        return older == newer or (await self.run("merge-base", "--is-ancestor", older, newer)).returncode == 0

    async def move_branch(self, branch: str, *, to: str, expected: str | None) -> None:
        """Fails unless the branch is at `expected`, or absent for None. Never follows a symbolic ref."""
        await self.update_refs(f"refs/heads/{branch}", to, expected or "")

    async def update_refs(self, *args: str, stdin: str = "") -> None:
        await self.despite_stale_locks("update-ref", "--no-deref", *args, stdin=stdin)

    async def despite_stale_locks(self, *args: str, stdin: str = "") -> None:
        """Run a command that moves refs, and take over any lock of theirs that a killed git left behind."""
        while (done := await self.run(*args, stdin=stdin)).returncode:
            named = _LOCK_IN_THE_WAY.search(os.fsdecode(done.stderr))
            lock = Path(named[1]) if named else self.common_dir / "reftable/tables.list.lock"
            if not await asyncio.to_thread(_remove_if_stale, lock, self.common_dir):
                break
        output_of(args[0], done, verbatim=self.as_user)

    async def commit_tree(self, tree: str, parents: Sequence[str], message: str) -> str:
        text = message.replace("\0", "").encode(errors="replace").decode().strip()
        return await self("commit-tree", tree, *(f"-p{parent}" for parent in parents), stdin=f"{text}\n")

    async def copy_from(self, source: "Git", wanted: Iterable[str], known: Iterable[str] = ()) -> None:
        """Take the objects and their history, down to what is `known`, from a repository that no agent writes.

        Unlike a fetch it checks nothing, so it is quick, and it copes with what a partial clone lacks. No ref changes.
        """
        both = self.seeing(source)
        revisions = lines([*wanted, *(f"^{sha}" for sha in known)])
        walk = ("rev-list", "--objects", "--no-object-names", "--missing=allow-any", "--stdin")
        if listed := await both(*walk, stdin=revisions, max_bytes=2**31):
            base = self.common_dir / "objects/pack/pack"
            await both("pack-objects", "--quiet", "--window=0", "--delta-base-offset", base, stdin=f"{listed}\n")

    async def fetch_from(self, source: "Git", commit: str, *, strict: bool) -> None:
        """Fetch a commit from another repository on this machine, with both ends sealed. No ref changes."""
        server = shlex.join(["env", *(f"{key}={value}" for key, value in source._seal.items()), *_GIT, "upload-pack"])
        checking = self.with_options({"fetch.fsckObjects": str(strict)})
        await checking("fetch", *FETCH_QUIETLY, f"--upload-pack={server}", source.common_dir, commit)

    @property
    def _seal(self) -> dict[str, str]:
        formats = f"{self.object_format}-reftable" if self.uses_reftable else self.object_format
        seal = {"GIT_COMMON_DIR": _SEALED / formats, "GIT_OBJECT_DIRECTORY": self.common_dir / "objects"}
        if (shallow := self.common_dir / "shallow").is_file():
            seal["GIT_SHALLOW_FILE"] = shallow
        return {key: str(path) for key, path in seal.items()}


async def git(*args: str | Path, stdin: str = "", as_user: bool = False) -> str:
    """Run a command that needs no repository."""
    done = await _run(_GIT, args, {**_environment(as_user), "GIT_DIR": os.devnull}, None, stdin, _MAX_BYTES)
    return output_of(args[0], done, verbatim=True)


async def require_git(version: tuple[int, int], purpose: str) -> None:
    if tuple(map(int, re.findall(r"\d+", await git("version"))[:2])) < version:
        wanted = ".".join(map(str, version))
        raise EvexError("GIT_TOO_OLD", f"{purpose} needs git {wanted} or newer. Put one first on EVEX's PATH.")


async def read_config(common_dir: Path) -> Config:
    """A repository's own config, as data. Includes are not followed."""
    return await read_config_file(common_dir / "config")


async def read_config_file(file: Path) -> Config:
    text = await asyncio.to_thread(read_control_file, file) or ""
    if text not in _configs:
        _configs[text] = _parse_config(await git("config", "--file", "-", "--no-includes", "--list", "-z", stdin=text))
    return _configs[text]


async def users_config(git_dir: Path | None = None, *options: str) -> Config:
    """Every setting that the user's own git has in that repository, or outside any, as data."""
    env = {**_environment(as_user=True), "GIT_DIR": str(git_dir or os.devnull)}
    done = await _run(
        ["git", "-c", "safe.directory=*"], ["config", *options, "--list", "-z"], env, None, "", _MAX_BYTES
    )
    return _parse_config(output_of("config", done))


def last(config: Config, key: str, default: str = "") -> str:
    """The value that counts."""
    return config.get(key, [default])[-1]


def top_of(folder: Path) -> Path:
    """Of the checkout that holds the folder, or else the folder itself. Blocks."""
    return next((above for above in (folder, *folder.parents) if os.path.exists(above / ".git")), folder)


class GitDirs(NamedTuple):
    own: Path  # holds a checkout's HEAD and index
    common: Path
    is_linked: bool  # a worktree that its repository knows of, which no `.git` file alone can claim


def git_dirs(top: Path) -> GitDirs:
    """A folder with no `.git` is taken for a bare repository. Blocks."""
    dot_git = top / ".git"
    own = real(dot_git) if os.path.isdir(dot_git) else pointer(dot_git, "gitdir: ") or top
    common = pointer(own / "commondir") or own
    return GitDirs(own, common, own.parent == common / "worktrees" and pointer(own / "gitdir") == dot_git)


def pointer(file: Path, prefix: str = "") -> Path | None:
    """Where a `.git`, `gitdir` or `commondir` file leads."""
    text = read_control_file(file)
    if not text or not text.startswith(prefix) or "\0" in text:
        return None
    return real(file.parent / text.removeprefix(prefix))


def read_control_file(path: Path, max_bytes: int = 2**20) -> str | None:
    """The text of one of git's small files. A link, a pipe or a huge file in its place counts as missing."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            return os.fsdecode(file.read(size) or b"").rstrip("\r\n") if size <= max_bytes else None
    except OSError:
        return None


def fields(output: str) -> list[str]:
    """Split what a command printed with `-z`."""
    return output.split("\0")[:-1]


def lines(entries: Iterable[str], end: str = "\n") -> str:
    return "".join(entry + end for entry in entries)


def complaint(done: process.Completed) -> str:
    """Git's own words only. It quotes a file that it cannot parse, and an agent can link that file to a secret."""
    phrases = (match[0].strip() for match in _OWN_WORDS.finditer(done.stderr.decode(errors="replace")))
    return "; ".join(dict.fromkeys(phrases))[:600] or f"exit code {done.returncode}"


def _parse_config(listing: str) -> Config:
    config: dict[str, list[str]] = {}
    for entry in fields(listing):
        key, has_value, value = entry.partition("\n")
        config.setdefault(key, []).append(value if has_value else "true")
    return config


def _remove_if_stale(lock: Path, repository: Path) -> bool:
    """Wait until the lock is too old to have a living holder. False if there is no such lock. Blocks."""
    if not Path(os.path.realpath(lock.parent)).is_relative_to(os.path.realpath(repository)):
        return False
    try:
        seen = lock.lstat()
    except OSError:
        return False
    time.sleep(min(max(seen.st_mtime + _STALE_LOCK_SEC - time.time(), 0), _STALE_LOCK_SEC))
    with suppress(FileNotFoundError):
        if lock.lstat().st_mtime_ns == seen.st_mtime_ns:
            lock.unlink()
    return True


def _environment(as_user: bool) -> dict[str, str]:
    fixed = {"LC_ALL": "C", "GIT_TERMINAL_PROMPT": "0", "GIT_NO_REPLACE_OBJECTS": "1", "GIT_NO_LAZY_FETCH": "1"}
    fixed["GIT_DEFAULT_REF_FORMAT"] = "files"  # any git can open a mirror that EVEX makes
    if as_user:
        return {**os.environ, **fixed}
    alone = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1", "GIT_ALLOW_PROTOCOL": "file"}
    return {"PATH": os.environ.get("PATH", os.defpath), "GIT_OPTIONAL_LOCKS": "0", **alone, **fixed}


async def _run(
    program: Sequence[str],
    args: Sequence[str | Path],
    env: Mapping[str, str],
    cwd: Path | None,
    stdin: str,
    max_bytes: int,
) -> process.Completed:
    argv = [*program, "-C", cwd or _SEALED, *args]
    try:
        return await process.run(argv, env=env, stdin=os.fsencode(stdin), timeout_sec=_TIMEOUT_SEC, max_bytes=max_bytes)
    except FileNotFoundError:
        raise EvexError("GIT_MISSING", "git is not on the PATH. Install git 2.38 or newer.") from None


def output_of(command: str | Path, done: process.Completed, *, verbatim: bool = False) -> str:
    if done.timed_out:
        why = f"it took more than {_TIMEOUT_SEC} s"
    elif done.truncated:
        why = f"it printed more than {len(done.stdout) // 2**20} MiB"
    elif done.returncode:
        why = done.stderr.decode(errors="replace").strip()[-600:].rstrip(".") if verbatim else complaint(done)
    else:
        return os.fsdecode(done.stdout).removesuffix("\n")
    raise EvexError("GIT_FAILED", f"`git {command}` failed: {why}. Put that right and try again.")
