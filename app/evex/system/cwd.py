"""Where a turn may run, and which project a host belongs to. All but `named_cwd` block."""

import asyncio
import os
from pathlib import Path
from typing import TypeVar
from uuid import NAMESPACE_URL, uuid5

from evex.core.errors import EvexError
from evex.core.inputs import Inputs
from evex.settings import Settings

InputsT = TypeVar("InputsT", bound=Inputs)


def main_id(root: Path) -> str:
    """A local Main is a project, so its id outlasts the host and the daemon."""
    return str(uuid5(NAMESPACE_URL, root.as_uri()))


def project_of(settings: Settings, cwd: Path) -> str:
    """The id of the repository that holds `cwd` within the allowed roots, or else of `cwd` itself."""
    cwd = Path(os.path.realpath(cwd))
    folders = (folder for folder in (cwd, *cwd.parents) if _inside_roots(settings, folder))
    return main_id(next((folder for folder in folders if os.path.exists(folder / ".git")), cwd))


def default_cwd(settings: Settings, host_cwd: Path) -> Path:
    inside = _inside_roots(settings, Path(os.path.realpath(host_cwd)))
    return host_cwd if inside else settings.defaults.cwd or host_cwd


def is_fallback(settings: Settings, host_cwd: Path, cwd: Path) -> bool:
    """Whether `cwd` is where a host from outside the roots lands when it names no directory."""
    default = default_cwd(settings, host_cwd)
    return default != host_cwd and cwd == Path(os.path.realpath(default))


async def named_cwd(settings: Settings, host_cwd: Path, named: str | None) -> Path:
    if named:
        return host_cwd / await asyncio.to_thread(os.path.expanduser, named)
    return await asyncio.to_thread(default_cwd, settings, host_cwd)


def named_inputs(host_cwd: Path, inputs: InputsT) -> InputsT:
    return inputs.with_paths(lambda name: host_cwd / os.path.expanduser(name))


def checked_cwd(settings: Settings, cwd: Path, *, skip_root_check: bool = False) -> Path:
    """Resolve links, and refuse a directory that is missing or out of bounds."""
    shown = repr(str(cwd)[:500])
    real = Path(os.path.realpath(cwd))
    if not (skip_root_check or _inside_roots(settings, real)):
        roots = ", ".join(map(str, settings.allowed_roots))
        raise EvexError(
            "CWD_DENIED",
            f"{shown} is outside the allowed roots ({roots}). "
            "Pass a cwd inside one, or have the user add it to allowedRoots.",
        )
    if real.is_relative_to(settings.state_dir):
        raise EvexError("CWD_DENIED", f"{shown} is inside stateDir, which holds EVEX's keys. Pass another cwd.")
    if not os.path.isdir(real):
        raise EvexError("CWD_MISSING", f"{shown} is not an existing directory. Pass one that is.")
    return real


def _inside_roots(settings: Settings, real: Path) -> bool:
    # The roots were resolved at load. One that has since been replaced by a link holds no resolved path.
    return any(real.is_relative_to(root) for root in settings.allowed_roots)
