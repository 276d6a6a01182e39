"""Settings of remote delegation: what may leave this machine, where to, and at what cost."""

import re
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from evex.core.consent import DataClass
from evex.core.errors import EvexError
from evex.settings.section import AbsolutePath, Section

_MANUS_URL = re.compile(r"https://([a-z0-9-]+\.)*api\.manus\.ai/?", re.IGNORECASE | re.ASCII)
_LOOPBACK_URL = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?/?", re.IGNORECASE | re.ASCII)


class RemoteEgress(Section):
    enabled: bool = False
    """Whether text may be sent to a remote agent at all."""
    allowed_agents: tuple[str, ...] = Field((), max_length=32)
    """The remote agents that may receive it."""
    allowed_roots: tuple[AbsolutePath, ...] = Field((), max_length=64)
    """The directories whose sessions may send it. They lie inside the top-level `allowedRoots`."""
    allowed_data_classes: tuple[DataClass, ...] = Field((), max_length=4)
    """The classes of data that may be sent."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.enabled and not (self.allowed_agents and self.allowed_roots and self.allowed_data_classes):
            raise ValueError("it is enabled, so allowedAgents, allowedRoots and allowedDataClasses each need an entry")
        return self

    def require(self, agent: str, cwd: Path, *, consent: bool, data_class: DataClass | None) -> DataClass:
        key = "policy.remoteEgress"
        if not self.enabled:
            code, why = "DISABLED", f"Remote egress is off. Use a local agent, or have the user set {key}"
        elif not consent:
            code, why = "CONSENT_REQUIRED", "The text would leave this machine. If it may, pass allow_remote_egress"
        elif not data_class:
            code, why = "CLASSIFICATION_REQUIRED", "Say how sensitive the text is in data_classification"
        elif agent not in self.allowed_agents:
            code, why = "AGENT_DENIED", f"It is not in {key}.allowedAgents. Use a local agent"
        elif data_class not in self.allowed_data_classes:
            code, why = "DATA_DENIED", f"{key} lets no {data_class} data leave this machine. Use a local agent"
        elif not any(map(cwd.is_relative_to, self.allowed_roots)):
            code, why = "ROOT_DENIED", f"{cwd} is outside {key}.allowedRoots. Use a local agent"
        else:
            return data_class
        raise EvexError(f"REMOTE_EGRESS_{code}", f"Nothing was sent to {agent}. {why}.")


class CostCap(Section):
    currency: Literal["USD"]
    """The only one that the cap counts in."""
    max_reserved_cents: int = Field(ge=1, le=10**11)
    """The most that all approved remote calls may add up to, ever."""


class ManusAccount(Section):
    credential_file: AbsolutePath | None = None
    """A file that holds the API key and that only you can read. By default, `secrets/manus-api-key` in `stateDir`."""
    base_url: str = "https://api.manus.ai"
    """That host or a subdomain of it."""
    allow_development_base_url: bool = False
    """Requires `baseUrl` to be on loopback instead."""
    acknowledge_account_default_capabilities: bool = False
    """Says that you have reviewed the account's default skills, which the API cannot turn off."""
    account_capability_profile: str | None = Field(None, pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$")
    """Your label for that review. Changing it voids the approvals that are still open."""
    profiles: tuple[str, ...] = Field(("manus-1.6", "manus-1.6-lite", "manus-1.6-max"), min_length=1)
    """The agent profiles that `model` may name. The first is used if neither it nor `defaultModel` names one."""
    interactive: bool = False
    """Invites Manus to stop and ask questions. Each answer needs an approval."""
    poll_sec: float = Field(2, ge=0.01, le=60)
    """The first pause between looks at a task, and after a 429. Later pauses are longer."""
    visibility_grace_sec: float = Field(15, ge=0, le=600)
    """How long a new task or message may take to show up."""

    @model_validator(mode="after")
    def _trusted_host(self) -> Self:
        if self.allow_development_base_url:
            if not _LOOPBACK_URL.fullmatch(self.base_url) or urlsplit(self.base_url).port == 0:
                raise ValueError("with allowDevelopmentBaseUrl, baseUrl must be on localhost, 127.0.0.1 or [::1]")
        elif not _MANUS_URL.fullmatch(self.base_url):
            raise ValueError("baseUrl must be https://api.manus.ai or a subdomain of it, with no port or path")
        return self

    @property
    def endpoint(self) -> str:
        return self.base_url.lower().rstrip("/")

    def key_file(self, state_dir: Path) -> Path:
        return self.credential_file or state_dir / "secrets" / "manus-api-key"
