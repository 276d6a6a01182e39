"""Checks the OpenHands path, from this side and from the server's."""

import asyncio
import secrets
import tempfile
from contextlib import aclosing
from pathlib import Path

import anyio
import httpx

from evex.api.findings import Finding
from evex.core.capabilities import Capabilities
from evex.core.errors import EvexError
from evex.openhands.checks import run_check
from evex.openhands.client import OpenHandsClient
from evex.openhands.launch import choose_profile
from evex.settings import Settings
from evex.wiring.keys import openhands_client, signing_secrets

_COMMAND_SEC = 20
# Python, because the server's smallest image has no curl.
_FETCH = "import sys, urllib.request as u; u.build_opener(u.ProxyHandler({})).open(sys.argv[1], timeout=5)"


async def openhands_findings(settings: Settings, running_at: str | None) -> list[Finding]:
    if not (client := openhands_client(settings)):
        return []
    findings = [_secret(settings)]
    async with aclosing(client):
        try:
            await client.require_usable()
            findings.append(Finding("openhands", "ok", "It answers and accepts the key."))
            findings.append(await _workspace(client, settings.workspace_root))
            findings.append(await _way_back(client, settings, running_at))
            if not settings.openhands.agent:
                profile = await choose_profile(client, settings.openhands.agent_profile)
                findings.append(Finding("agent profile", "ok", profile["name"]))
        except EvexError as error:
            findings.append(Finding("openhands", "fault", error.message))
        except ValueError:
            findings.append(Finding("openhands", "fault", "What answers is no agent server. Correct OPENHANDS_URL."))
    return findings


def _secret(settings: Settings) -> Finding:
    try:
        if settings.secrets.messaging_secret or not settings.allowed_roots:  # else the daemon makes its own
            Capabilities(signing_secrets(settings))
    except EvexError as error:
        return Finding("secret", "fault", error.message)
    return Finding("secret", "ok", "Capabilities can be signed.")


async def _workspace(client: OpenHandsClient, root: Path) -> Finding:
    """The server must find a private file of ours at the same path, and be able to write beside it."""
    try:
        folder = await asyncio.to_thread(tempfile.TemporaryDirectory, prefix=".doctor-", dir=root)
    except OSError as error:
        return Finding(
            "workspace", "fault", f"Cannot write in {root}: {error.strerror}. Mount it, or set workspace.root."
        )
    with folder:
        ours, theirs, word = anyio.Path(folder.name, "ours"), anyio.Path(folder.name, "theirs"), secrets.token_hex(8)
        await ours.write_text(word)
        await run_check(client, ["cp", str(ours), str(theirs)], Path("/"), _COMMAND_SEC)
        if await theirs.exists() and await theirs.read_text() == word:
            return Finding("workspace", "ok", f"{root} is shared with OpenHands.")
    fix = "Mount one volume at that path in both, and run both as one user."
    return Finding("workspace", "fault", f"OpenHands cannot read and write our files in {root}. {fix}")


async def _way_back(client: OpenHandsClient, settings: Settings, running_at: str | None) -> Finding:
    """Children call the gateway from where the server runs, and loopback there may be another machine's."""
    own = f"http://127.0.0.1:{settings.server.port}"
    url = (running_at or settings.server.url or own).rstrip("/")
    fetched = await run_check(client, ["python3", "-c", _FETCH, f"{url}/healthz"], Path("/"), _COMMAND_SEC)
    if fetched.exit_code == 0:
        return Finding("gateway", "ok", f"OpenHands reaches EVEX at {url}.")
    if running_at or await _answers(own):
        fix = "Set server.url to an address that it can reach, and server.host to listen there."
        return Finding("gateway", "fault", f"EVEX runs, but OpenHands cannot reach it at {url}. {fix}")
    return Finding("gateway", "warning", f"Nothing answers OpenHands at {url}. Start `evex serve` and check again.")


async def _answers(url: str) -> bool:
    try:
        async with httpx.AsyncClient(trust_env=False) as client:
            return (await client.get(f"{url}/healthz")).is_success
    except httpx.TransportError:
        return False
