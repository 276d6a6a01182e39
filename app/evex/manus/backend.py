"""Manus, an agent behind a paid API. It sees the text that a person approved, and no local file."""

import asyncio
from pathlib import Path
from typing import Literal

from evex.core.backend import Health, Job, Report
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.sandbox import Sandbox
from evex.manus.api import Api, read_key
from evex.manus.rate_limiter import PER_MINUTE, RateLimiter
from evex.manus.rules.events import Received
from evex.manus.rules.requests import CAPABILITY_POLICY, MAX_PROMPT_BYTES, Action
from evex.manus.run import ManusRun
from evex.manus.store import ManusRequests
from evex.manus.task import TaskReader
from evex.settings import CurrentSettings

_LOOK_SEC = 20
_LIMITS = (
    "It sees only the prompt, and each call needs a person's approval.",
    "It cannot turn off the account's default skills, or hold Manus to the approved cost.",
)


class Manus:
    name = "manus"
    max_prompt_chars = MAX_PROMPT_BYTES

    def __init__(self, settings: CurrentSettings, requests: ManusRequests) -> None:
        self.calls = requests
        self._settings = settings
        self._paces = {verb: RateLimiter(limit) for verb, limit in PER_MINUTE.items()}

    @property
    def provider(self) -> Json:
        """Where requests go and under what terms. Every approval is bound to these."""
        account = self._settings().agents.manus
        return {
            "provider_endpoint": account.endpoint,
            "provider_capability_policy": CAPABILITY_POLICY,
            "provider_account_profile": account.account_capability_profile,
        }

    async def probe(self) -> Health:
        try:
            await self.preflight()
            if not self._settings().policy.remote_egress.enabled:
                raise EvexError("REMOTE_EGRESS_DISABLED", "Nothing may be sent to it. Set policy.remoteEgress.")
            async with asyncio.timeout(_LOOK_SEC):
                await self._api().get("task.list", Received, limit=1)
        except EvexError as error:
            refused = error.code in ("AGENT_AUTH_FAILED", "MANUS_KEY_MISSING")
            return Health(auth="unauthenticated" if refused else "unknown", problem=error.message, limits=_LIMITS)
        except TimeoutError:
            return Health(problem="Manus did not answer in time. Try later.", limits=_LIMITS)
        return Health(version="API v2", auth="authenticated", sandboxes=("read-only",), limits=_LIMITS)

    async def preflight(self, text: str = "") -> None:
        """Check all that can be checked without a request."""
        account = self._settings().agents.manus
        key = await asyncio.to_thread(read_key, self._settings())
        if not (account.acknowledge_account_default_capabilities and account.account_capability_profile):
            raise EvexError(
                "MANUS_ACKNOWLEDGEMENT_REQUIRED",
                "Manus always loads the account's default skills. Have the user review them, then set "
                "agents.manus.acknowledgeAccountDefaultCapabilities and .accountCapabilityProfile.",
            )
        if key in text:
            raise EvexError("APPROVAL_SECRET_MATERIAL_REJECTED", "The text holds the Manus key. Take it out.")

    def profile(self, model: str | None) -> str:
        profiles = self._settings().agents.manus.profiles
        if model and model not in profiles:
            raise EvexError(
                "AGENT_MODEL_UNKNOWN",
                f"{model[:100]!r} is not in agents.manus.profiles. Use one of: {', '.join(profiles)}.",
            )
        return model or profiles[0]

    async def admit(self, cwd: Path, sandbox: Sandbox) -> None:
        if sandbox != "read-only":
            raise EvexError("SANDBOX_UNSUPPORTED", "Manus cannot reach local files. Leave sandbox out.")

    async def require_ready(self, task_id: str, action: Action | None) -> None:
        """Look at the live task, so that no approval is spent on a call that no longer applies."""
        try:
            async with asyncio.timeout(_LOOK_SEC):
                await TaskReader(self._api(), task_id).require_ready(action)
        except TimeoutError:
            raise EvexError(
                "MANUS_UNREACHABLE", "Manus did not answer in time. Nothing was spent; try later."
            ) from None

    async def run(self, job: Job, report: Report) -> Literal["completed", "waiting"]:
        if not (job.permit and (call := await self.calls.watched_by(job.session_id, job.turn))):
            raise EvexError("APPROVAL_REQUIRED", "Manus runs only turns that a person approved. Use delegate_task.")
        return await ManusRun(self._api(), self.calls, call, report).run(job.permit)

    def _api(self) -> Api:
        return Api(self._settings(), self._paces)
