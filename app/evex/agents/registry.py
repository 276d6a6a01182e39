"""The one list of agents."""

import asyncio
import importlib
import pkgutil
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from evex.agents import kinds
from evex.agents.cli import Cli
from evex.core.backend import Backend, Health
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sandbox import Sandbox, lowest
from evex.settings import CurrentSettings

_CHECK_SEC = 5
_ONLY_MISSIONS = "It takes only Missions, through create_child, and nothing sandboxes it."


@dataclass(frozen=True, kw_only=True)
class ListedAgent:
    id: str
    kind: str
    backend: Backend | None = None  # one on a server has none, nor has one of an unknown kind
    check: Callable[[], Awaitable[None]] | None = None  # of one on a server: raises if that cannot be used
    # A remote one sees only text that a person approved. One on a server takes Missions, and no single turn.
    place: Literal["local", "remote", "server"] = "local"


class Agents:
    def __init__(self, settings: CurrentSettings, supplied: Sequence[ListedAgent] = ()) -> None:
        """`supplied` adds to the config's local agents, or replaces those of the same id."""
        self._settings = settings
        self._supplied = {agent.id: agent for agent in supplied}
        self._built: dict[tuple[str, str], ListedAgent] = {}

    @property
    def enabled(self) -> list[str]:
        return [name for name in self._all() if self._settings().agents.of(name).enabled]

    @property
    def local(self) -> list[str]:
        """Those enabled that can work on files here."""
        agents = self._all()
        return [name for name in self.enabled if agents[name].place == "local"]

    @property
    def has_remote(self) -> bool:
        remote = (agent.id for agent in self._supplied.values() if agent.place == "remote")
        return any(self._settings().agents.of(name).enabled for name in remote)

    def is_remote(self, name: str) -> bool:
        agent = self._all().get(name)
        return agent is not None and agent.place == "remote"

    def can_mount(self, name: str) -> bool:
        """Whether its turns see an `Environment`'s overlays."""
        agent = self._all().get(name)
        return agent is not None and isinstance(agent.backend, Cli) and agent.backend.has_shell

    def get(self, name: str, *, remote: bool = False) -> Backend:
        """`remote` says that the caller can deal with an agent that has no files and needs approvals."""
        agent = self._all().get(name)
        if agent is None:
            raise EvexError("AGENT_UNKNOWN", f"There is no agent named {name[:100]!r}. {self._choice()}.")
        if not self._settings().agents.of(name).enabled:
            advice = f"{self._choice()}; or have the user set agents.{name}.enabled"
            raise EvexError("AGENT_DISABLED", f"{name} is off. {advice}.")
        if agent.place == "server":
            raise EvexError("AGENT_TAKES_ONLY_MISSIONS", f"{name} runs on a server. Give it work with create_child.")
        if agent.place == "remote" and not remote:
            raise EvexError(
                "COOPERATIVE_AGENT_INCOMPATIBLE",
                f"{name} cannot see local files. Choose a local agent, or send it text with delegate_task.",
            )
        if agent.backend is None:
            raise EvexError("AGENT_UNKNOWN", _unknown_kind(agent))
        return agent.backend

    def ceiling(self, name: str) -> Sandbox:
        settings = self._settings()
        return lowest(settings.policy.sandbox_ceiling, settings.agents.of(name).sandbox_ceiling)

    async def probe(self, *, remote: bool = True, provider: Mapping[str, str] | None = None) -> list[Json]:
        """`provider` holds variables of the asking host's that choose one."""
        agents = [agent for agent in self._all().values() if remote or agent.place == "local"]
        return await asyncio.gather(*(self._probe(agent, provider) for agent in agents))

    def _all(self) -> dict[str, ListedAgent]:
        """Asked for each time, since the config can be reloaded."""
        configured = {name: self._of_kind(name, kind) for name, kind in self._settings().agents.local_kinds.items()}
        return configured | self._supplied

    def _of_kind(self, name: str, kind: str) -> ListedAgent:
        if (name, kind) not in self._built:
            module = importlib.import_module(f"{kinds.__name__}.{kind}") if kind in _kinds() else None
            backend = module.BACKEND(name, self._settings) if module else None
            self._built[name, kind] = ListedAgent(id=name, kind=kind, backend=backend)
        return self._built[name, kind]

    def _choice(self) -> str:
        agents = self._all()
        return f"Use one of: {', '.join(n for n in self.enabled if agents[n].place != 'server') or 'none is enabled'}"

    async def _probe(self, agent: ListedAgent, provider: Mapping[str, str] | None) -> Json:
        section = self._settings().agents.of(agent.id)
        health = Health(problem=f"It is off. Set agents.{agent.id}.enabled to true to use it.")
        if section.enabled:
            health = await _health_of(agent, provider)
        return {
            "id": agent.id,
            "kind": agent.kind,
            "enabled": section.enabled,
            "usable": health.problem is None,
            "default_model": section.default_model,
            **asdict(health),
            "sandboxes": [level for level in health.sandboxes if lowest(level, self.ceiling(agent.id)) == level],
            "limits": list(health.limits),
        }


async def _health_of(agent: ListedAgent, provider: Mapping[str, str] | None) -> Health:
    if isinstance(agent.backend, Cli):
        return await agent.backend.probe(provider)
    if agent.backend:
        return await agent.backend.probe()
    if agent.place != "server":
        return Health(problem=_unknown_kind(agent))
    problem = None
    try:
        if agent.check:
            await asyncio.wait_for(agent.check(), _CHECK_SEC)
    except EvexError as error:
        problem = error.message
    except TimeoutError:
        problem = f"Its server did not answer in {_CHECK_SEC} s. Run `evex doctor`."
    return Health(problem=problem, limits=(_ONLY_MISSIONS,))


def _unknown_kind(agent: ListedAgent) -> str:
    return f"There is no kind {agent.kind!r}. Set agents.{agent.id}.kind to one of: {', '.join(_kinds())}."


def _kinds() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(kinds.__path__)]
