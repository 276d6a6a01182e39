"""Runs code that an agent wrote: under bubblewrap on Linux, and Seatbelt on macOS.

It can read the system, the toolchains and what it is given, write one directory and its own temporary files, and
inherits no variable that could hold a secret.
"""

import asyncio
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evex.core.errors import EvexError
from evex.system import process

_KEPT_BYTES = 64 * 2**10
_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix", "/snap", "/sys"),
    *("/home/linuxbrew", "/run/current-system", "/run/systemd/resolve/stub-resolv.conf"),
    *(
        "/System/Library",
        "/System/Cryptexes",
        "/System/Volumes/Preboot",
        "/Library",
        "/Applications",
        "/private/var/db",
    ),
)
_SYSTEM_SECRETS = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/ssh", "/etc/ssl/private", "/Library/Keychains")
# Under the home folder. They hold programs and packages, and no logins.
_TOOLCHAINS = (
    *(".pyenv", ".local/share/uv/python", ".local/share/uv/tools", ".local/pipx", ".local/share/pipx", ".rbenv"),
    *(".nvm", ".volta", ".local/share/fnm", ".asdf", ".local/share/mise", ".tool-versions", ".sdkman/candidates"),
    *(".rustup", ".cargo/registry", ".cargo/git", "go/pkg/mod", ".m2/repository"),
)
_BESIDE_BIN = ("lib", "lib64", "libexec", "include", "pyvenv.cfg")
_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ", "USER", "JAVA_HOME", "GOROOT", "PYENV_ROOT", "PYENV_VERSION")


@dataclass(frozen=True, kw_only=True)
class Confinement:
    directory: Path  # where it runs, and all that it can write
    stands_for: Path  # the directory's original, whose path installed dependencies may hold
    readable: Sequence[Path] = ()
    hidden: Sequence[Path] = ()  # even inside what is readable
    network: bool = False


async def require_sandbox() -> None:
    """Try the sandbox, since many containers have bubblewrap but forbid the namespaces that it needs."""
    with tempfile.TemporaryDirectory() as folder:
        done = await run(["true"], Confinement(directory=Path(folder), stands_for=Path(folder)), env={}, timeout_sec=30)
    if done.returncode:
        raise _unavailable(done.stdout.decode(errors="replace").strip()[:300])


async def run(
    argv: Sequence[str], confinement: Confinement, *, env: Mapping[str, str], timeout_sec: float
) -> process.Completed:
    """The result's `stdout` holds the end of both streams."""
    program = "sandbox-exec" if sys.platform == "darwin" else "bwrap"
    if not (launcher := shutil.which(program)):
        raise _unavailable(f"{program} is not installed")
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    variables = {"PATH": os.defpath, **inherited, "CI": "1", "NO_COLOR": "1", **env}
    readable = await asyncio.to_thread(_readable, argv[0], variables["PATH"], confinement)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        if program == "bwrap":
            options = await asyncio.to_thread(bubblewrap_options, confinement, readable)
            variables = {"HOME": str(Path.home()), **variables}
        else:
            options = ["-p", await asyncio.to_thread(seatbelt_profile, confinement, readable, Path(temporary))]
            variables = {"HOME": temporary, "TMPDIR": temporary, **variables}
        done = await process.run(
            [launcher, *options, "/bin/sh", "-c", 'exec "$@" 2>&1', "check", *argv],
            env=variables,
            cwd=confinement.directory,
            timeout_sec=timeout_sec,
            max_bytes=_KEPT_BYTES,
            keep_end=True,
        )
    return replace(done, stdout=done.stdout + done.stderr)  # only the launcher's own errors are in stderr


def bubblewrap_options(confinement: Confinement, readable: Sequence[Path]) -> list[str]:
    options = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    options += ["--share-net"] if confinement.network else []
    options += ["--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--dir", "/var/tmp"]
    options += ["--dir", str(Path.home())]
    options += [word for path in readable for word in ("--ro-bind", str(path), str(path))]
    for path in _hidden(confinement):
        if any(path.is_relative_to(shown) or shown.is_relative_to(path) for shown in readable):
            options += ["--tmpfs", str(path)] if path.is_dir() else ["--dev-bind", os.devnull, str(path)]
    place = str(confinement.stands_for)
    return [*options, "--bind", str(confinement.directory), place, "--chdir", place, "--"]


def seatbelt_profile(confinement: Confinement, readable: Sequence[Path], temporary: Path) -> str:
    def under(paths: Sequence[Path]) -> str:
        return " ".join(f"(subpath {json.dumps(str(path.resolve()), ensure_ascii=False)})" for path in paths)

    services = ["com.apple.system.opendirectoryd.libinfo"]
    if confinement.network:
        services += ["com.apple.trustd.agent", "com.apple.SystemConfiguration.configd", "com.apple.networkd"]
    rules = [
        "(version 1) (deny default)",
        "(allow process-exec process-fork sysctl-read file-read-metadata ipc-posix-sem ipc-posix-shm)",
        "(allow signal process-info* (target same-sandbox))",
        *(f'(allow mach-lookup (global-name "{service}"))' for service in services),
        f'(allow file-read* (literal "/") (subpath "/dev") {under([*readable, confinement.stands_for])})',
        *(f"(deny file-read* {under([path])})" for path in _hidden(confinement)),
        f'(allow file-read* file-write* (literal "/dev/null") {under([confinement.directory, temporary])})',
    ]
    if confinement.network:  # but no Unix socket other than the resolver's
        rules.append('(allow network* (local ip) (remote ip) (literal "/private/var/run/mDNSResponder"))')
        rules.append("(allow system-socket)")
    return "\n".join(rules)


def _hidden(confinement: Confinement) -> list[Path]:
    return [path for path in (*map(Path, _SYSTEM_SECRETS), *confinement.hidden) if os.path.exists(path)]


def _readable(program: str, search_path: str, confinement: Confinement) -> list[Path]:
    home = Path.home()
    folders = [Path(entry) for entry in search_path.split(os.pathsep) if os.path.isabs(entry)]
    if (found := shutil.which(program, path=search_path)) and os.path.isabs(found):
        folders += [Path(found).parent, Path(found).resolve().parent]
    folders += [folder.parent / name for folder in folders if folder.name == "bin" for name in _BESIDE_BIN]
    implied = [*map(Path, _SYSTEM), *(home / name for name in _TOOLCHAINS), *folders]
    paths = {*(path for path in implied if not home.is_relative_to(path)), *confinement.readable}
    present = {path for path in paths if os.path.exists(path)}
    return sorted(path for path in present if present.isdisjoint(path.parents))


def _unavailable(why: str) -> EvexError:
    return EvexError(
        "SANDBOX_UNAVAILABLE",
        f"Checks run code that an agent wrote, so they need an OS sandbox, and there is none here: {why}. "
        "On Linux install bubblewrap and allow user namespaces, or leave the checks out.",
    )
