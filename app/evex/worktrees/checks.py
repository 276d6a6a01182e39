"""Runs named checks on a fresh checkout of one commit, with what its set-up and `copyFiles` make and nothing else.

The worktree is never read, so a check's result holds for anyone who checks that commit out. Whatever a check writes is
gone with its checkout.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Container, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.request import getproxies

from evex.core.errors import EvexError, Unavailable
from evex.core.sandbox import Overlay
from evex.core.worktrees import CheckResult, CheckRun, SetupFailure
from evex.settings.workspace import Check
from evex.system.files import is_inside, real
from evex.system.proxy import Proxy
from evex.system.sandbox import Confinement
from evex.worktrees import environments
from evex.worktrees.copies import copy_missing, users_files
from evex.worktrees.indexes import certificates
from evex.worktrees.layout import lock, released, scratch_dir
from evex.worktrees.projects import Project
from evex.worktrees.setups import Setup, set_up
from evex.worktrees.sites import WITHOUT_NETWORK, Site

_OWN_LOOPBACK = dict.fromkeys(("NO_PROXY", "no_proxy"), "localhost,127.0.0.1,::1")
_PORTS = "-ports"
_PORT_TAKEN = re.compile(r"EADDRINUSE|address (already )?in use|port \d+ is (already )?in use", re.IGNORECASE).search
_COULD_NOT_START = {126: "its program cannot be started", 127: "a program that it needs was not found"}


@dataclass(frozen=True)
class Checked:
    results: tuple[CheckResult, ...]
    failed_setup: SetupFailure | None = None
    warnings: tuple[str, ...] = ()


async def run_checks(site: Site, commit: str, names: Sequence[str]) -> Checked:
    """One after another in the same checkout, so that a build can come before its tests."""
    try:
        # The commands are those that the agent was told of, whatever it has done to the manifests since.
        project = await site.project(site.worktree.base_sha)
        project.require_checks(names)  # the config may have been reloaded
        setup = await set_up(site, commit)

        async def attempt(*, alone: bool) -> Checked:
            async with lock(site.worktree.path, "-checks"), _using_ports(site, alone=alone), site.slots.taken():
                return await _run_all(site, project, setup, commit, list(dict.fromkeys(names)))

        checked = await attempt(alone=False)
        # Even a check that passed may have tested the server of the one that had the port.
        collided = site.shares_loopback and any(_PORT_TAKEN(result.output) for result in checked.results)
        return await attempt(alone=True) if collided else checked
    except Unavailable:
        raise
    except (EvexError, OSError) as error:
        return Checked(not_run(names, str(error)))


def not_run(names: Sequence[str], why: str) -> tuple[CheckResult, ...]:
    short = why[: 1200 // max(len(names), 2)]
    return tuple(CheckResult(name=name, passed=False, exit_code=None, could_not_run=short) for name in names)


@asynccontextmanager
async def _using_ports(site: Site, *, alone: bool) -> AsyncIterator[None]:
    """Where checks share a loopback, any number of a repository's go at once, or one alone."""
    mirror, own = site.worktree.mirror, f"{_PORTS}-{site.worktree.path.name}"
    if not site.shares_loopback:
        yield
    elif alone:
        async with lock(mirror, _PORTS):  # no other starts
            await released(mirror, f"{_PORTS}-")
            yield
    else:
        async with AsyncExitStack() as stack:
            async with lock(mirror, _PORTS):
                await stack.enter_async_context(lock(mirror, own))
            yield


async def _run_all(site: Site, project: Project, setup: Setup, commit: str, names: Sequence[str]) -> Checked:
    top, origin, layer = scratch_dir(site.worktree), await site.origin(), setup.layer
    copied = await users_files(site.worktree.path, origin.source, origin.mirror, project.copy_files)
    async with site.throwaway(top, commit) as contents:
        named = [*project.entry.readable, *(path for name in names for path in project.checks[name].readable)]
        tracked = await asyncio.to_thread(_in_the_commit, named, site.users_checkout, top)
        mounted = site.has_overlays
        overlays = layer.overlays(top) if layer else [Overlay(top)]
        if copied and mounted:
            overlays[0] = replace(overlays[0], below=[*overlays[0].below, copied])
        elif copied:
            await copy_missing(copied, await asyncio.to_thread(os.listdir, copied), top)
        if layer:
            await asyncio.to_thread(environments.claim, top, site.worktree, layer)
            await environments.give(site, layer, top, mounted=mounted)
        here = await site.project(commit)
        variables = await asyncio.to_thread(site.variables, here, top, installed=bool(layer))
        confinement = await asyncio.to_thread(site.confinement, project, top, contents)
        confinement = replace(confinement, overlays=[overlay for overlay in overlays if mounted and overlay.below])
        results = []
        for name in names:
            check = project.checks[name]
            own, for_network = await asyncio.to_thread(_for_check, confinement, project, check, top, tracked)
            run = await site.run(
                check.command, own, variables | ({} if site.runner else for_network) | check.env, check.timeout_sec
            )
            results.append(_result(name, run, setup, shares_loopback=site.shares_loopback))
    return Checked(tuple(results), setup.failure, (*contents.warnings, *setup.warnings))


def _for_check(
    base: Confinement, project: Project, check: Check, top: Path, tracked: Container[Path]
) -> tuple[Confinement, dict[str, str]]:
    """Its confinement and, if it has a network, the variables for that."""
    network, readable = check.network or project.entry.network, [*base.readable, *check.readable]
    # An editable install names the user's checkout, so the commit stands in its place. Only what the commit does not
    # have can be read there, and of a checkout that is readable as a whole only its virtualenvs.
    for checkout in base.replaced:
        if is_inside(checkout, readable):
            readable += [file.parent for file in checkout.glob("*/pyvenv.cfg")]
        inside = {path: top / path.relative_to(checkout) for path in readable if checkout in path.parents}
        barred = {path for path, place in inside.items() if path in tracked or real(place) != place}
        readable = [path for path in readable if path not in barred]
    upstream = getproxies()
    is_direct = not network or (network is True and not upstream)
    proxy = None if is_direct else Proxy(None if isinstance(network, bool) else network, upstream)
    trusted = certificates() if network else {}
    confinement = replace(
        base,
        readable=[*readable, *map(Path, trusted.values())],
        replaced=dict.fromkeys(base.replaced, top),
        network=network is True,
        proxy=proxy,
    )
    return confinement, trusted | (_OWN_LOOPBACK if proxy else {}) | ({} if network else WITHOUT_NETWORK)


def _in_the_commit(paths: Sequence[Path], checkout: Path | None, top: Path) -> set[Path]:
    """Those paths of the user's checkout that the commit has a version of."""
    inside = (path for path in paths if checkout and checkout in path.parents)
    return {path for path in inside if checkout and os.path.lexists(top / path.relative_to(checkout))}


def _result(name: str, run: CheckRun, setup: Setup, *, shares_loopback: bool) -> CheckResult:
    passed = run.exit_code == 0 and not run.timed_out
    why = "the set-up failed" if setup.failure else _COULD_NOT_START.get(run.exit_code or 0)
    if shares_loopback and _PORT_TAKEN(run.output):
        why = why or "a port that it needs is taken, perhaps by a server that a Child left running"
    return CheckResult(name=name, passed=passed, could_not_run=None if passed else why, **run._asdict())
