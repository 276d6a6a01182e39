"""Model providers that are named only in one host's variables, as direnv or an `export` at the prompt names them.

Such a provider serves that host's turns, and the Children and boards of its project. Its variables hold keys, so they
stay in memory. The disk has only their digest, by which the next daemon knows that it must not go elsewhere.
"""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from evex.core.errors import EvexError
from evex.core.messages import digest
from evex.settings import CurrentSettings
from evex.system.files import write_durably
from evex.system.git import read_control_file


class HostsProviders:
    def __init__(self, settings: CurrentSettings) -> None:
        self._settings = settings
        self._known: dict[str, Mapping[str, str]] = {}

    def remember(self, variables: Mapping[str, str]) -> str:
        """Returns their digest, which is empty if there are none."""
        name = digest(sorted(variables.items())) if variables else ""
        self._known[name] = variables
        return name

    async def choose(self, project: str, variables: Mapping[str, str]) -> None:
        """For the work that a host is about to start there."""
        file, name = self._file(project), self.remember(variables)

        def note() -> None:
            if not variables:
                file.unlink(missing_ok=True)
            elif read_control_file(file) != name:
                file.parent.mkdir(exist_ok=True)
                write_durably(file, name.encode())

        await asyncio.to_thread(note)

    async def of(self, project: str) -> Mapping[str, str]:
        name = await asyncio.to_thread(read_control_file, self._file(project))
        return self.named(name or "")

    def named(self, name: str) -> Mapping[str, str]:
        if name and name not in self._known:
            raise EvexError(
                "AGENT_PROVIDER_UNSET",
                "This work was started with a provider that only its host's variables named, and EVEX has restarted "
                "since. Go on with it from that host, or put the variables in the user's shell profile.",
            )
        return self._known[name] if name else {}

    def _file(self, project: str) -> Path:
        return self._settings().state_dir / "providers" / digest(project)
