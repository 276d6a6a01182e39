"""Runs code that an agent wrote: under bubblewrap on Linux, and Seatbelt on macOS.

It can read the system and what it is given, write only what it is given and its own temporary files, and inherits no
variable.
"""

import asyncio
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.sandbox import Overlay
from evex.system import process
from evex.system.files import outermost, temporary_folder
from evex.system.proxy import Proxy

_KEPT_BYTES = 64 * 2**10
SYSTEM = (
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
SYSTEM_SECRETS = ("/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/ssh", "/etc/ssl/private", "/Library/Keychains")


@dataclass(frozen=True, kw_only=True)
class Confinement:
    directory: Path  # where it starts
    writable: Sequence[Path]
    scratch: Path | None = None  # on the file system of the overlays
    overlays: Sequence[Overlay] = ()
    readable: Sequence[Path] = ()
    hidden: Sequence[Path] = ()  # even inside what is readable
    # Folders that show another in their place, or else nothing. What is named as readable inside one stays so.
    replaced: Mapping[Path, Path | None] = field(default_factory=dict)
    files: Mapping[Path, str] = field(default_factory=dict)  # what it reads in place of these
    network: bool = False
    proxy: Proxy | None = None  # is reached with or without the network


async def require_sandbox() -> None:
    """Try the sandbox, since many containers have bubblewrap but forbid the namespaces that it needs."""
    async with temporary_folder() as folder:
        await run(["true"], Confinement(directory=folder, writable=[folder]), env={"PATH": os.defpath}, timeout_sec=30)


async def overlays_work(parent: Path) -> bool:
    """On that folder's file system, and with a sandbox inside, as an agent's CLI starts one."""
    if not (sys.platform == "linux" and shutil.which("bwrap")):
        return False
    async with temporary_folder(parent) as lower, temporary_folder(parent) as upper, temporary_folder(parent) as work:
        prefix = await asyncio.to_thread(with_overlays, [Overlay(upper, [lower])], work, upper)
        inner = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
        env = {"PATH": os.environ.get("PATH", os.defpath)}
        return not (await process.run([*prefix, *inner], env=env, timeout_sec=30)).returncode


def with_overlays(overlays: Sequence[Overlay], scratch: Path, directory: Path) -> list[str]:
    """What to put before a command so that it sees the overlays, and is confined no further. Blocks."""
    mounts = _overlay_options(overlays, scratch)
    return [_launcher(), "--dev-bind", "/", "/", *mounts, "--chdir", str(directory), "--"] if overlays else []


async def run(
    argv: Sequence[str], confinement: Confinement, *, env: Mapping[str, str], timeout_sec: float
) -> process.Completed:
    """The result's `stdout` holds the end of both streams. Raises if the sandbox itself does not start."""
    launcher = _launcher()
    async with AsyncExitStack() as stack:
        own = await stack.enter_async_context(temporary_folder())
        command = ["/bin/sh", "-c", 'exec "$@" 2>&1', "sh", *argv]
        if confinement.proxy:
            command[:0] = await stack.enter_async_context(confinement.proxy.serving(own))
        if sys.platform == "darwin":
            options = ["-p", await asyncio.to_thread(seatbelt_profile, confinement, own)]
            variables = {"HOME": str(own / "home"), "TMPDIR": str(own), **env}
        else:
            scratch = await stack.enter_async_context(temporary_folder(confinement.scratch))
            options = await asyncio.to_thread(bubblewrap_options, confinement, own, scratch)
            variables = {"HOME": str(Path.home()), **env}
        done = await process.run(
            [launcher, *options, *command],
            env=variables,
            cwd=confinement.directory,
            timeout_sec=timeout_sec,
            max_bytes=_KEPT_BYTES,
            keep_end=True,
        )
    if done.returncode and done.stderr and not (done.stdout or done.timed_out):  # only the launcher writes there
        raise _unavailable(done.stderr.decode(errors="replace").strip()[-300:])
    return done


def bubblewrap_options(confinement: Confinement, own: Path, scratch: Path) -> list[str]:
    """A later mount covers an earlier one."""
    options = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    options += ["--share-net"] if confinement.network else []
    options += ["--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--dir", "/var/tmp"]
    options += ["--dir", str(Path.home())]
    outer, inner = _readable(confinement)
    options += _binds("--ro-bind", outer)
    for folder, stand_in in confinement.replaced.items():
        options += ["--bind", str(stand_in), str(folder)] if stand_in else ["--tmpfs", str(folder)]
    options += _binds("--ro-bind", inner)
    for path in _hidden(confinement):
        if any(path.is_relative_to(shown) or shown.is_relative_to(path) for shown in (*outer, *inner)):
            options += ["--tmpfs", str(path)] if path.is_dir() else ["--dev-bind", os.devnull, str(path)]
    options += _binds("--bind", [own, *confinement.writable]) + _overlay_options(confinement.overlays, scratch)
    for number, (path, text) in enumerate(confinement.files.items()):
        (copy := scratch / f"file-{number}").write_text(text, "utf-8")
        options += ["--ro-bind", str(copy), str(path)]
    return [*options, "--chdir", str(confinement.directory), "--"]


def seatbelt_profile(confinement: Confinement, own: Path) -> str:
    """Seatbelt cannot put one thing in another's place, so the program gets a home folder of its own."""

    def under(paths: Sequence[Path]) -> str:
        return " ".join(f"(subpath {json.dumps(str(path.resolve()), ensure_ascii=False)})" for path in paths)

    (home := own / "home").mkdir()
    for path, text in confinement.files.items():
        if path.is_relative_to(Path.home()):
            (copy := home / path.relative_to(Path.home())).parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text, "utf-8")
    services = ["com.apple.system.opendirectoryd.libinfo"]
    if confinement.network or confinement.proxy:
        services += ["com.apple.trustd.agent", "com.apple.SystemConfiguration.configd", "com.apple.networkd"]
    outer, inner = _readable(confinement)
    rules = [
        "(version 1) (deny default)",
        "(allow process-exec process-fork sysctl-read file-read-metadata ipc-posix-sem ipc-posix-shm)",
        "(allow signal process-info* (target same-sandbox))",
        *(f'(allow mach-lookup (global-name "{service}"))' for service in services),
        f'(allow file-read* (literal "/") (subpath "/dev") {under(outer)})',
        *(f"(deny file-read* {under([path])})" for path in confinement.replaced),
        *(f"(allow file-read* {under([path])})" for path in inner),
        *(f"(deny file-read* {under([path])})" for path in (*_hidden(confinement), *confinement.files)),
        f'(allow file-read* file-write* (literal "/dev/null") {under([*confinement.writable, own])})',
        '(allow network-bind network-inbound (local ip "localhost:*"))',
        f'(allow network-outbound (remote ip "localhost:*") {under([own])})',
    ]
    if confinement.network:  # but no Unix socket other than the resolver's
        rules.append('(allow network* (local ip) (remote ip) (literal "/private/var/run/mDNSResponder"))')
        rules.append("(allow system-socket)")
    return "\n".join(rules)


def _binds(option: str, paths: Sequence[Path]) -> list[str]:
    return [word for path in paths for word in (option, str(path), str(path))]


def _overlay_options(overlays: Sequence[Overlay], scratch: Path) -> list[str]:
    options = []
    for overlay in overlays:
        below = overlay.below if overlay.keeps_writes else [*overlay.below, overlay.folder]
        # On disk, since a build can write more than a tmpfs should hold.
        upper = str(overlay.folder) if overlay.keeps_writes else tempfile.mkdtemp(dir=scratch)
        options += [word for folder in below for word in ("--overlay-src", str(folder))]
        options += ["--overlay", upper, tempfile.mkdtemp(dir=scratch), str(overlay.folder)]
    return options


def _hidden(confinement: Confinement) -> list[Path]:
    return [path for path in (*map(Path, SYSTEM_SECRETS), *confinement.hidden) if os.path.exists(path)]


def _readable(confinement: Confinement) -> tuple[list[Path], list[Path]]:
    """Those outside the replaced folders, and those inside."""
    python = [Path(sys.base_prefix)] if confinement.proxy else []
    system = (path for path in (*map(Path, SYSTEM), *python) if not Path.home().is_relative_to(path))
    present = {path for path in (*system, *confinement.readable) if os.path.exists(path)} - {*confinement.replaced}
    inner = {path for path in present if not confinement.replaced.keys().isdisjoint(path.parents)}
    return outermost(present - inner), outermost(inner)


def _launcher() -> str:
    program = "sandbox-exec" if sys.platform == "darwin" else "bwrap"
    if not (launcher := shutil.which(program)):
        raise _unavailable(f"{program} is not installed")
    return launcher


def _unavailable(why: str) -> EvexError:
    return EvexError(
        "SANDBOX_UNAVAILABLE",
        f"Checks and set-up run a repository's code, so they need an OS sandbox, and there is none here: {why}. "
        "On Linux install bubblewrap and allow user namespaces, or leave the checks out.",
    )
