"""The backends that run turns."""

import asyncio
from collections.abc import Mapping
from dataclasses import asdict

from evex.agents.claude import Claude
from evex.agents.codex import Codex
from evex.agents.gemini import Gemini
from evex.core.backend import Backend, Health
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sandbox import Sandbox, lowest
from evex.settings import CurrentSettings


class Agents:
    def __init__(self, settings: CurrentSettings, backends: Mapping[str, Backend] | None = None) -> None:
        """`backends` add to the built-in ones, or replace those of the same name."""
        self._settings = settings
        built_in = {cli.name: cli for cli in (Codex(settings), Claude(settings), Gemini(settings))}
        self._backends: dict[str, Backend] = {**built_in, **(backends or {})}

    @property
    def enabled(self) -> list[str]:
        return [name for name in self._backends if self._settings().agents.of(name).enabled]

    def get(self, name: str) -> Backend:
        if name in self.enabled:
            return self._backends[name]
        choice = f"Use one of: {', '.join(self.enabled) or 'none is enabled'}"
        if name in self._backends:
            raise EvexError("AGENT_DISABLED", f"{name} is off. {choice}; or have the user set agents.{name}.enabled.")
        raise EvexError("AGENT_UNKNOWN", f"There is no agent named {name[:100]!r}. {choice}.")

    def ceiling(self, name: str) -> Sandbox:
        settings = self._settings()
        return lowest(settings.policy.sandbox_ceiling, settings.agents.of(name).sandbox_ceiling)

    async def probe(self) -> list[Json]:
        return await asyncio.gather(*map(self._probe, self._backends))

    async def _probe(self, name: str) -> Json:
        agent = self._settings().agents.of(name)
        off = Health(problem=f"It is off. Set agents.{name}.enabled to true to use it.")
        health = await self._backends[name].probe() if agent.enabled else off
        return {
            "id": name,
            "enabled": agent.enabled,
            "usable": health.problem is None,
            "default_model": agent.default_model,
            **asdict(health),
            "sandboxes": [level for level in health.sandboxes if lowest(level, self.ceiling(name)) == level],
            "limits": list(health.limits),
        }
