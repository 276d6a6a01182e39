"""The backends that run turns."""

import asyncio
from collections.abc import Mapping
from dataclasses import asdict

from evex.agents.claude import Claude
from evex.agents.cli import Cli
from evex.agents.codex import Codex
from evex.agents.gemini import Gemini
from evex.agents.manus import Manus
from evex.core.backend import Backend, Health
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sandbox import Sandbox, lowest
from evex.settings import CurrentSettings
from evex.system.database import Database


class Agents:
    def __init__(
        self, settings: CurrentSettings, backends: Mapping[str, Backend] | None = None, database: Database | None = None
    ) -> None:
        """`backends` add to the built-in ones, or replace those of the same name. Probing needs no database."""
        self.manus = Manus(settings, database or Database())
        self._settings = settings
        built_in = {cli.name: cli for cli in (Codex(settings), Claude(settings), Gemini(settings))}
        self._backends: dict[str, Backend] = {**built_in, self.manus.name: self.manus, **(backends or {})}

    @property
    def enabled(self) -> list[str]:
        return [name for name in self._backends if self._settings().agents.of(name).enabled]

    @property
    def local(self) -> list[str]:
        """Those enabled that can work on files here."""
        return [name for name in self.enabled if not self.is_remote(name)]

    def is_remote(self, name: str) -> bool:
        return self._backends.get(name) is self.manus

    def can_mount(self, name: str) -> bool:
        """Whether its turns see an `Environment`'s overlays."""
        backend = self._backends.get(name)
        return isinstance(backend, Cli) and backend.has_shell

    def get(self, name: str, *, remote: bool = False) -> Backend:
        """`remote` says that the caller can deal with an agent that has no files and needs approvals."""
        if name in self.enabled:
            if self.is_remote(name) and not remote:
                raise EvexError(
                    "COOPERATIVE_AGENT_INCOMPATIBLE",
                    f"{name} cannot see local files. Choose a local agent, or send it text with delegate_task.",
                )
            return self._backends[name]
        choice = f"Use one of: {', '.join(self.enabled) or 'none is enabled'}"
        if name in self._backends:
            raise EvexError("AGENT_DISABLED", f"{name} is off. {choice}; or have the user set agents.{name}.enabled.")
        raise EvexError("AGENT_UNKNOWN", f"There is no agent named {name[:100]!r}. {choice}.")

    def ceiling(self, name: str) -> Sandbox:
        settings = self._settings()
        return lowest(settings.policy.sandbox_ceiling, settings.agents.of(name).sandbox_ceiling)

    async def probe(self, *, remote: bool = True, provider: Mapping[str, str] | None = None) -> list[Json]:
        """`provider` holds variables of the asking host's that choose one."""
        return await asyncio.gather(
            *(self._probe(name, provider) for name in self._backends if remote or not self.is_remote(name))
        )

    async def _probe(self, name: str, provider: Mapping[str, str] | None) -> Json:
        agent = self._settings().agents.of(name)
        backend, health = (
            self._backends[name],
            Health(problem=f"It is off. Set agents.{name}.enabled to true to use it."),
        )
        if agent.enabled:
            health = await (backend.probe(provider) if isinstance(backend, Cli) else backend.probe())
        return {
            "id": name,
            "enabled": agent.enabled,
            "usable": health.problem is None,
            "default_model": agent.default_model,
            **asdict(health),
            "sandboxes": [level for level in health.sandboxes if lowest(level, self.ceiling(name)) == level],
            "limits": list(health.limits),
        }
