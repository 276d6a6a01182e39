"""Git, run so that nothing inside a repository can make it execute a program.

An agent may be able to write a repository's config, hooks and attributes. Switching off each dangerous key would be a
race against both the agent and git's next release, so git never reads them: GIT_COMMON_DIR points at `sealed/`, a
folder of this package with an empty config. Objects come from GIT_OBJECT_DIRECTORY, and git finds refs from GIT_DIR
whatever that variable says. A filter or driver that `.gitattributes` names is then undefined, and does nothing.

What remains is git starting a second git inside a submodule, which would read that one's config. Callers avoid it:
`status` takes `--ignore-submodules=dirty`, and `update-index` stands in for `add`.
"""

import asyncio
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from evex.core.errors import EvexError
from evex.system import process

Config = Mapping[str, Sequence[str]]

_SEALED = Path(__file__).with_name("sealed")
_TIMEOUT_SEC = 900
_MAX_BYTES = 64 * 2**20
_OPTIONS = {
    "checkout.workers": "0",  # one for each core, once there are many files
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "core.commitGraph": "false",  # a forged one could misreport history
    "core.precomposeUnicode": "true",
    "core.quotePath": "false",
    "core.fsync": "committed,reference",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "safe.directory": "*",  # ownership guards against the config, which is not read
    "user.name": "EVEX",
    "user.email": "evex@localhost",
}
_GIT = ("git", *(word for key, value in _OPTIONS.items() for word in ("-c", f"{key}={value}")))
_OWN_WORDS = re.compile(
    r"(?<=^fatal: )[A-Za-z ,-]+|(?<=^error: )[A-Za-z ,-]+|'refs/heads/[^']*' exists|index file [a-z ]+"
    r"|No space left on device|Permission denied|Read-only file system|File name too long|File exists",
    re.MULTILINE,
)
_configs: dict[str, Config] = {}


@dataclass(frozen=True, kw_only=True)
class Git:
    """One repository, or one worktree of it."""

    common_dir: Path  # holds the objects and the branches
    object_format: str = "sha1"
    git_dir: Path | None = None  # holds a worktree's HEAD and index
    work_tree: Path | None = None
    excludes: Path | None = None  # in place of the repository's info/exclude
    env: Mapping[str, str] = field(default_factory=dict)
    as_user: bool = False  # with the user's variables and global config, which hold the credentials for a remote

    async def __call__(self, *args: str | Path, stdin: str = "") -> str:
        """The output of a command that must succeed."""
        return _output(args[0], await self.run(*args, stdin=stdin), verbatim=self.as_user)

    async def run(self, *args: str | Path, stdin: str = "", max_bytes: int = _MAX_BYTES) -> process.Completed:
        env = {**_environment(self.as_user), **self._seal, "GIT_DIR": str(self.git_dir or self.common_dir), **self.env}
        place = f"--work-tree={self.work_tree}" if self.work_tree else "--bare"
        excludes = f"core.excludesFile={self.excludes or self.common_dir / 'info/exclude'}"
        return await _run([place, "-c", excludes, *args], env, self.work_tree, stdin, max_bytes)

    def with_env(self, **env: str) -> "Git":
        return replace(self, env={**self.env, **env})

    async def commits(self, *names: str) -> list[str | None]:
        """The commit that each name stands for, if there is one."""
        lines = await self("cat-file", "--batch-check=%(objectname)", stdin="".join(f"{n}^{{commit}}\n" for n in names))
        return [None if " " in line else line for line in lines.split("\n")]

    async def tip(self, branch: str) -> str | None:
        return (await self.commits(f"refs/heads/{branch}"))[0]

    async def is_ancestor(self, older: str, newer: str) -> bool:
        return older == newer or (await self.run("merge-base", "--is-ancestor", older, newer)).returncode == 0

    async def move_branch(self, branch: str, *, to: str, expected: str | None) -> None:
        """Fails unless the branch is at `expected`, or absent for None. Never follows a symbolic ref."""
        await self("update-ref", "--no-deref", f"refs/heads/{branch}", to, expected or "")

    async def commit_tree(self, tree: str, parents: Sequence[str], message: str) -> str:
        text = message.replace("\0", "").encode(errors="replace").decode().strip()
        return await self("commit-tree", tree, *(f"-p{parent}" for parent in parents), stdin=f"{text}\n")

    async def copy_from(self, source: "Git", *commits: str, verify: bool = False) -> None:
        """Fetch commits from another repository on this machine, with both ends sealed. No ref changes."""
        server = shlex.join(["env", *(f"{key}={value}" for key, value in source._seal.items()), *_GIT, "upload-pack"])
        quiet = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
        strict = self.with_env(GIT_CONFIG_PARAMETERS=f"'fetch.fsckObjects={verify}'")
        await strict("fetch", *quiet, f"--upload-pack={server}", source.common_dir, *commits)

    @property
    def _seal(self) -> dict[str, str]:
        seal = {"GIT_COMMON_DIR": _SEALED / self.object_format, "GIT_OBJECT_DIRECTORY": self.common_dir / "objects"}
        if (shallow := self.common_dir / "shallow").is_file():
            seal["GIT_SHALLOW_FILE"] = shallow
        return {key: str(path) for key, path in seal.items()}


async def git(*args: str | Path, stdin: str = "", as_user: bool = False) -> str:
    """Run a command that needs no repository."""
    done = await _run(args, {**_environment(as_user), "GIT_DIR": os.devnull}, None, stdin, _MAX_BYTES)
    return _output(args[0], done, verbatim=True)


async def read_config(common_dir: Path) -> Config:
    """A repository's own config, as data. Includes are not followed."""
    text = await asyncio.to_thread(read_control_file, common_dir / "config") or ""
    if text not in _configs:
        config: dict[str, list[str]] = {}
        for entry in fields(await git("config", "--file", "-", "--no-includes", "--list", "-z", stdin=text)):
            key, has_value, value = entry.partition("\n")
            config.setdefault(key, []).append(value if has_value else "true")
        if len(_configs) >= 64:
            _configs.clear()
        _configs[text] = config
    return _configs[text]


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


def complaint(done: process.Completed) -> str:
    """Git's own words only. It quotes a file that it cannot parse, and an agent can link that file to a secret."""
    phrases = (match[0].strip() for match in _OWN_WORDS.finditer(done.stderr.decode(errors="replace")))
    return "; ".join(dict.fromkeys(phrases))[:600] or f"exit code {done.returncode}"


def _environment(as_user: bool) -> dict[str, str]:
    fixed = {"LC_ALL": "C", "GIT_TERMINAL_PROMPT": "0", "GIT_NO_REPLACE_OBJECTS": "1", "GIT_NO_LAZY_FETCH": "1"}
    if as_user:
        return {**os.environ, **fixed}
    alone = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1", "GIT_ALLOW_PROTOCOL": "file"}
    return {"PATH": os.environ.get("PATH", os.defpath), "GIT_OPTIONAL_LOCKS": "0", **alone, **fixed}


async def _run(
    args: Sequence[str | Path], env: Mapping[str, str], cwd: Path | None, stdin: str, max_bytes: int
) -> process.Completed:
    argv = [*_GIT, "-C", cwd or _SEALED, *args]
    try:
        return await process.run(argv, env=env, stdin=os.fsencode(stdin), timeout_sec=_TIMEOUT_SEC, max_bytes=max_bytes)
    except FileNotFoundError:
        raise EvexError("GIT_MISSING", "git is not on the PATH. Install git 2.38 or newer.") from None


def _output(command: str | Path, done: process.Completed, *, verbatim: bool) -> str:
    if done.timed_out:
        why = f"it took more than {_TIMEOUT_SEC} s"
    elif done.truncated:
        why = f"it printed more than {_MAX_BYTES // 2**20} MiB"
    elif done.returncode:
        why = done.stderr.decode(errors="replace").strip()[-600:].rstrip(".") if verbatim else complaint(done)
    else:
        return os.fsdecode(done.stdout).removesuffix("\n")
    raise EvexError("GIT_FAILED", f"`git {command}` failed: {why}. Put that right and try again.")
