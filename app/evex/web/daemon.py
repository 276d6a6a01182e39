"""The life of the serving process: whom it lets in, and when it ends or makes way for another."""

import asyncio
import logging
import os
import sys
import time
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from evex.core.errors import EvexError, describe_faults
from evex.core.model import Json
from evex.settings.load import setting_path
from evex.system.trees import descends_from_turn
from evex.tools.caller import Host
from evex.web.connection import Peer, Switchboard
from evex.web.receipts import presume_read
from mcp_bridge import handshake
from mcp_bridge.config import Source

log = logging.getLogger(__name__)


class Introduction(BaseModel):
    """What a shim says about itself. Unknown keys are let through, because it may be of a later release."""

    connection_id: str = Field(min_length=1, max_length=64)
    capability: str = ""
    cwd: Path = Path("/")
    variables: dict[str, str] = Field(default_factory=dict)
    build: str | None = None
    python: str | None = None
    operator: bool = False
    whole_project: bool = False
    receipts: bool = False


def refuse_delegated(process: int) -> None:
    if process and descends_from_turn(process):
        raise EvexError(
            "DELEGATED_PROCESS",
            "This process was started by a delegated agent, which may neither delegate nor act as the user. "
            "Do the work yourself, and say in your answer what you could not do.",
        )


class Daemon:
    """`background` is true of one that a shim started. Any other is somebody's to stop and to upgrade."""

    def __init__(self, board: Switchboard, *, background: bool) -> None:
        self.board = board
        self.background = background
        self.successor: str | None = None  # the Python that takes over once this process has drained
        self._source = Source(board.service.settings.file)
        self._build = handshake.build()
        self._upgrade: str | None = None
        self._last_needed = time.monotonic()

    @property
    def restart_pending(self) -> bool:
        return bool(self._upgrade) or self.board.reloader.needs_restart

    def review(self, *, visited: bool = False, reachable: bool = True) -> None:
        """Decide whether to end. `visited` says that HTTP clients are connected."""
        board = self.board
        if board.connections or visited or not board.drained:
            self._last_needed = time.monotonic()
        if board.closing or not board.drained:
            return
        idle = time.monotonic() - self._last_needed > board.service.settings.server.idle_exit_sec
        if self.background and (idle or not reachable):
            self.end("idle" if idle else "socket removed")
        elif self.restart_pending and not board.reloader.fault:
            self.end("upgrade" if self._upgrade else "config", successor=self._upgrade or sys.executable)

    def end(self, reason: str, *, successor: str | None = None) -> None:
        log.info("stopping", extra={"reason": reason})
        self.successor = successor
        self.board.closing = True  # in the same step as the decision, so that no work can begin in between

    async def admit(self, hello: Json, answer: Json, process: int) -> Peer | None:
        try:
            said = Introduction.model_validate(answer)
        except ValidationError as error:
            raise EvexError("HANDSHAKE_INVALID", f"{describe_faults(error)}. Connect through `agent-bridge`.") from None
        await self.board.reloader.refresh()
        if hello["config"] == handshake.HOLDER:
            await self.board.service.authenticate(said.capability)
            peer = Peer(token=said.capability)
        else:
            await asyncio.to_thread(refuse_delegated, process)
            self._check_config(hello["config"], said.variables)
            if self.background and said.build and said.python:
                self._upgrade = None if said.build == self._build else said.python
            host = Host(
                cwd=said.cwd, connection_id=said.connection_id, pid=process or None, whole_project=said.whole_project
            )
            if local := self.board.service.local:
                await local.meet(host)
            peer = Peer(host=host, operator=said.operator, await_reading=None if said.receipts else presume_read)
        self.review()
        if self.board.closing:
            return None
        if hello["protocol"] != handshake.PROTOCOL:
            raise EvexError(
                "PROTOCOL_MISMATCH",
                f"The running EVEX (process {os.getpid()}) is of another release than this shim. "
                "Restart the host once running turns have ended, or restart `evex serve`.",
            )
        return peer

    def _check_config(self, identity: str, variables: dict[str, str]) -> None:
        if identity != self._source.identity:
            difference = f"takes its config from {self._source.identity}, not from {identity}"
        elif names := self._differing(variables):
            difference = f"was started with other values of {', '.join(names)}"
        else:
            return
        if self.background and self.board.drained and not self.board.connections:
            self.end("another config")
            return
        raise EvexError(
            "CONFIG_MISMATCH",
            f"The EVEX that owns {self.board.service.settings.state_dir} (process {os.getpid()}) {difference}, and is "
            "in use. Give all hosts the same config, or give this one its own stateDir.",
        )

    def _differing(self, variables: dict[str, str]) -> list[str]:
        """A variable that a host lacks is no difference, because some hosts pass on none. A bundle's always does."""
        names = {name for name in variables if setting_path(name)}
        if self._source.bundled:
            names |= {name for name in (*variables, *os.environ) if name.startswith("AGENT_BRIDGE_")}
        return sorted(name for name in names if variables.get(name, "") != os.environ.get(name, ""))
