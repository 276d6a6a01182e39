"""Who is calling a tool, and over what."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from evex.core.approvals import Ask
from evex.core.capabilities import Capability
from evex.core.errors import EvexError
from evex.core.host import Host
from evex.core.sandbox import Sandbox, lowest

__all__ = ["Call", "Caller", "Host"]

Caller = Capability | Host


async def _no_progress(message: str) -> None:
    """For a caller that listens to none."""


async def _nobody(topic: str, message: str) -> None:
    """For a caller that has no person to ask."""


@dataclass(frozen=True, kw_only=True)
class Call:
    caller: Caller
    progress: Callable[[str], Awaitable[None]] = _no_progress
    ask: Ask = _nobody
    ceiling: Sandbox = "full-access"  # the host's own sandbox, if it reports one

    @property
    def host(self) -> Host:
        """The caller of a tool that no capability grants."""
        assert isinstance(self.caller, Host)
        return self.caller

    def require(self, sandbox: Sandbox) -> None:
        if lowest(sandbox, self.ceiling) != sandbox:
            raise EvexError(
                "SANDBOX_AUTHORITY_DENIED",
                f"This needs {sandbox}, and you yourself run as {self.ceiling}. Ask for no more than that, or have the "
                "user raise your sandbox or set policy.aboveHostSandbox.",
            )
