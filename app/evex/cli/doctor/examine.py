"""Checks an installation from the outside, and changes nothing in it but the verdicts on its sandboxes."""

import asyncio
import os
import shutil
import sys
from collections.abc import Iterator
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

from evex.api.findings import Finding, agent_findings, local_findings
from evex.cli.client import Client
from evex.cli.doctor.openhands import openhands_findings
from evex.cli.doctor.trials import trial_findings
from evex.cli.setup.hosts import McpHost, known_hosts
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.settings import Settings
from evex.settings.load import load_settings
from evex.system.database import Database
from evex.system.releases import own_release
from evex.wiring.agents import build_agents
from mcp_bridge.config import DEFAULT_FILE, MAX_BYTES, read_json


def examine(config: Path | None) -> Iterator[Finding]:
    try:
        settings = load_settings(config)
    except EvexError as error:
        yield Finding("config", "fault", error.message)
        return
    if not (settings.allowed_roots or settings.openhands.url):
        yield Finding("config", "fault", "Nothing is set up. Run `evex setup --root DIR`, or set OPENHANDS_URL.")
        return
    yield Finding("config", "ok", str(settings.file or "from variables"))
    yield _release()
    daemon: Json = {}
    if settings.allowed_roots:
        yield from local_findings(settings)
        yield from asyncio.run(trial_findings(settings))
        found, daemon = _ask_daemon(config)
        yield found
        if ledger := daemon.get("ledger_fault"):
            yield Finding("budget", "fault" if settings.agents.manus.enabled else "warning", ledger["message"])
        # A running daemon's environment is the one that turns get, and it may differ from this terminal's.
        yield from agent_findings(
            daemon.get("agents") or asyncio.run(build_agents(lambda: settings, Database())[0].probe())
        )
        if settings.file:
            yield from (_registration(host, settings) for host in known_hosts() if host.installed)
    yield from asyncio.run(openhands_findings(settings, daemon.get("url")))


def _release() -> Finding:
    if not (release := own_release()):
        return Finding("release", "ok", f"{version('evex-gateway')}, in {sys.prefix}")
    try:
        active = read_json(release.record, MAX_BYTES).get("name")
    except EvexError:
        return Finding("release", "warning", f"None is active. Run `deploy/release.py switch {release.name}`.")
    if active != release.name:
        return Finding("release", "warning", f"{active} is active, not {release.name}. Use {release.launcher('evex')}.")
    return Finding("release", "ok", f"{active} is active, in {release.prefix}")


def _ask_daemon(config: Path | None) -> tuple[Finding, Json]:
    try:
        with Client(config, start=False) as client:
            daemon = client.operate("describe") | client.operate("probe_agents")
            daemon["ledger_fault"] = client.operate("show_ledger")["error"]
    except EvexError as fault:
        if fault.code == "DAEMON_NOT_RUNNING":
            return Finding("daemon", "ok", "Not running. The next host starts it."), {}
        return Finding("daemon", "fault", fault.message), {}
    if daemon["config_fault"]:
        return Finding("daemon", "fault", daemon["config_fault"]), daemon
    pending = "; restarts once its work has ended" if daemon["restart_pending"] else ""
    return Finding("daemon", "ok", f"Process {daemon['pid']}, at {daemon['url']}{pending}"), daemon


def _registration(host: McpHost, settings: Settings) -> Finding:
    check, fix = f"host {host.name}", f"Run `evex setup --host {host.name}`."
    try:
        entry = host.registration()
    except EvexError as error:
        return Finding(check, "fault", error.message)
    if entry is None:
        return Finding(check, "note", f"EVEX is not registered with {host.title}. {fix}")
    if (command := entry.get("command")) and not shutil.which(command):
        return Finding(check, "fault", f"{host.file} starts {command}, which does not exist. {fix}")
    args = map(str, entry.get("args", []))
    words = [part for word in args for part in (word.split("=", 1) if word.startswith("--") else [word])]
    named = dict(pairwise(words)).get("--config")
    used = named or (entry.get("env") or {}).get("AGENT_BRIDGE_CONFIG") or DEFAULT_FILE
    if os.path.realpath(os.path.expanduser(used)) != os.path.realpath(settings.file or ""):
        return Finding(check, "warning", f"{host.title} uses another config, {used}. {fix}")
    if command and (release := own_release()) and Path(command).parent != release.launcher("evex").parent:
        return Finding(check, "warning", f"{host.title} starts {command}, which follows no switch. {fix}")
    return Finding(check, "ok", f"Registered in {host.file}")
