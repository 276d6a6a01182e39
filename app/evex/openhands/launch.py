"""Says what a Child's conversation runs: which agent and model, with which MCP servers and secrets."""

import asyncio
import json
from pathlib import Path
from urllib.parse import quote

from evex.core.errors import EvexError
from evex.core.messages import digest
from evex.core.missions import Child
from evex.core.model import Json
from evex.core.ports import Access
from evex.openhands.client import OpenHandsClient
from evex.openhands.processes import mark_of
from evex.openhands.reaching import our_server
from evex.settings import Settings
from evex.system.files import write_durably

# An ACP agent inherits the server's environment. A conversation secret of the same name takes a variable's place.
_SERVER_KEYS = (
    "OH_SECRET_KEY",
    "SESSION_API_KEY",
    "OH_SESSION_API_KEYS",
    *(f"OH_SESSION_API_KEYS_{n}" for n in range(8)),
)
_WITHHELD = dict.fromkeys(_SERVER_KEYS, "withheld-by-evex")
_TERMINALS = ("terminal", "TerminalTool")
_SHORTEST_SECRET = 12  # OpenHands masks a secret wherever it appears, so a short word must not become one


def server_names(child: Child) -> set[str]:
    return {"evex", "runtime"} if child.runtime_environment else {"evex"}


async def agent_fields(client: OpenHandsClient, settings: Settings, child: Child, access: Access) -> Json:
    """The part of a create request that chooses the agent."""
    servers: Json = {"evex": await our_server(client, access)}
    if child.runtime_environment:
        servers["runtime"] = settings.openhands.runtime_environment
    if settings.openhands.agent:
        fields, secrets = _inline(settings.openhands.agent, child, servers)
    else:
        fields, secrets = await _from_profile(client, settings, child, servers)
    return fields | {"secrets": {name: {"kind": "StaticSecret", "value": value} for name, value in secrets.items()}}


def _inline(agent: Json, child: Child, servers: Json) -> tuple[Json, dict[str, str]]:
    agent = agent | {"mcp_config": servers}
    if agent.get("kind") == "ACPAgent":
        return {"agent": agent}, _WITHHELD | mark_of(child)
    if "tools" in agent:
        agent["tools"] = [_marked(tool, child) if tool.get("name") in _TERMINALS else tool for tool in agent["tools"]]
    chosen = {"model": child.model, "reasoning_effort": child.reasoning_effort}
    return {"agent": agent | {"llm": agent.get("llm", {}) | {key: value for key, value in chosen.items() if value}}}, {}


def _marked(terminal: Json, child: Child) -> Json:
    params = terminal.get("params") or {}
    return terminal | {"params": params | {"env": (params.get("env") or {}) | mark_of(child)}}


async def _from_profile(
    client: OpenHandsClient, settings: Settings, child: Child, servers: Json
) -> tuple[Json, dict[str, str]]:
    profile = await choose_profile(client, settings.openhands.agent_profile)
    name = profile["name"]
    preview = (await client.request("POST", f"/api/agent-profiles/{quote(name, safe='')}/materialize")).json()
    if others := sorted(set(preview["resolved_mcp_config_keys"]) - server_names(child)):
        raise EvexError(
            "PROFILE_HAS_MCP_SERVERS",
            f"The agent profile {name!r} would give a Child the MCP servers {others}. Set its mcp_server_refs to [], "
            "or name a profile that has none in openhands.agentProfile.",
        )
    servers, secrets = _with_placeholders(servers)
    secrets |= _WITHHELD | mark_of(child) if profile["agent_kind"] == "acp" else {}
    if preview["secret_refs"] is not None and (missing := sorted(secrets.keys() - set(preview["secret_refs"]))):
        raise EvexError(
            "PROFILE_DROPS_SECRETS",
            f"The agent profile {name!r} would drop secrets that EVEX must set. Add {missing} to its secret_refs.",
        )
    plugin = await asyncio.to_thread(_write_plugin, settings.workspace_root / "control/plugins", servers)
    fields: Json = {"agent_profile_id": profile["id"], "plugins": [{"source": str(plugin)}]}
    if child.model and profile["agent_kind"] != "acp":
        fields["agent_launch_additions"] = {"llm_profile_ref": await _llm_profile_for(client, child.model)}
    return fields, secrets


async def choose_profile(client: OpenHandsClient, name: str | None) -> Json:
    listing = await client.get("/api/agent-profiles")
    profiles: list[Json] = listing["profiles"]
    for profile in profiles:
        if profile["name"] == name if name else profile["id"] == listing["active_agent_profile_id"]:
            return profile
    raise EvexError(
        "PROFILE_NOT_FOUND",
        f"OpenHands has no {f'agent profile named {name!r}' if name else 'active agent profile'}. "
        f"Set openhands.agentProfile to one of {[profile['name'] for profile in profiles]}.",
    )


async def _llm_profile_for(client: OpenHandsClient, model: str) -> str:
    """A profile's key cannot be read, so another model can only come from another saved LLM profile."""
    profiles = (await client.get("/api/profiles"))["profiles"]
    for profile in profiles:
        if profile["model"] == model:
            return str(profile["name"])
    raise EvexError(
        "MODEL_UNAVAILABLE",
        f"No LLM profile on OpenHands runs {model!r}. Leave model out, "
        f"or choose among {sorted({profile['model'] for profile in profiles if profile['model']})}.",
    )


def _with_placeholders(servers: Json) -> tuple[Json, dict[str, str]]:
    """Every agent can read a plugin, so header and variable values go in as `${NAME}`."""
    secrets: dict[str, str] = {}

    def hidden(value: str) -> str:
        if len(value) < _SHORTEST_SECRET:
            return value
        secrets[variable := f"EVEX_MCP_{len(secrets)}"] = value
        return f"${{{variable}}}"

    def public(server: Json) -> Json:
        parts = [part for part in ("headers", "env") if part in server]
        return server | {part: {key: hidden(value) for key, value in server[part].items()} for part in parts}

    return {name: public(server) for name, server in servers.items()}, secrets


def _write_plugin(plugins: Path, servers: Json) -> Path:
    """A plugin is the only way to add an MCP server to a profile without changing the server's settings."""
    plugin = plugins / digest(servers)
    (plugin / ".plugin").mkdir(parents=True, exist_ok=True)
    for name, content in ((".plugin/plugin.json", {"name": "evex"}), (".mcp.json", {"mcpServers": servers})):
        write_durably(plugin / name, json.dumps(content).encode())
    return plugin
