from collections.abc import Mapping

from evex.agents.registry import Agents, ListedAgent
from evex.core.backend import Backend
from evex.manus.backend import Manus
from evex.manus.store import ManusRequests
from evex.settings import CurrentSettings
from evex.system.database import Database


def build_agents(
    settings: CurrentSettings,
    database: Database,
    backends: Mapping[str, Backend] | None = None,
    server: ListedAgent | None = None,
) -> tuple[Agents, Manus]:
    """Only running a turn needs the database to be open."""
    manus = Manus(settings, ManusRequests(database))
    supplied = [ListedAgent(id=manus.name, kind=manus.name, backend=manus, place="remote")]
    supplied += [ListedAgent(id=name, kind="embedded", backend=backend) for name, backend in (backends or {}).items()]
    return Agents(settings, [*supplied, server] if server else supplied), manus
