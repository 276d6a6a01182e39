"""Whether a capability is in force now.

OpenHands freezes a conversation's bearer token, so a token cannot be replaced. Records in `control/` extend or end it.
"""

import asyncio
import time
from contextlib import suppress

from evex.core.capabilities import MAX_TTL_SEC, Capabilities, Capability, canonical_id, main_capability
from evex.core.errors import EvexError
from evex.core.missions import Child
from evex.core.model import Model
from evex.core.roles import HOOK_ACTION, actions_of
from evex.missions.signed_files import SignedFiles
from evex.settings import CurrentSettings

REVOCATION_DELAY_SEC = 1  # how long a replica trusts its last look at the records
_MAX_REMEMBERED = 10_000
_RENEWED, _REVOKED, _CANCELED = "renewed", "revoked", "canceled"


class _Until(Model):
    time: float


class Tokens:
    def __init__(self, capabilities: Capabilities, files: SignedFiles, settings: CurrentSettings) -> None:
        self._capabilities = capabilities
        self._files = files
        self._settings = settings
        self._in_force: dict[str, tuple[Capability, float]] = {}

    async def authenticate(self, token: str) -> Capability:
        now = time.time()
        capability, trusted_until = self._in_force.get(token) or (self._capabilities.unsign(token), now)
        if now >= trusted_until:
            in_force = self._in_force  # replaced by a revocation, which must not be undone by this older look
            expires_at = await asyncio.to_thread(self._judge, capability, now)
            if len(in_force) >= _MAX_REMEMBERED:
                in_force.clear()
            in_force[token] = capability, min(expires_at, now + REVOCATION_DELAY_SEC)
        return capability

    async def issue(self, main_id: str, ttl_sec: int) -> tuple[str, Capability]:
        """A new token for a Main. Those that it already has last as long as this one."""
        capability = main_capability(main_id, ttl_sec=ttl_sec)
        # Where `evex mint` runs away from the workspace there is no gateway to tell.
        if await asyncio.to_thread(self._files.root.exists):
            await self.require_unrevoked(capability.main_id)
            await self._extend(capability.main_id, capability.expires_at)
        return self._capabilities.sign(capability), capability

    async def revoke(self, main_id: str) -> None:
        await self._deny(f"{_REVOKED}/{canonical_id(main_id)}")

    async def require_unrevoked(self, *ids: str) -> None:
        await asyncio.to_thread(self._require_unrevoked, *ids)

    def child_tokens(self, child: Child) -> tuple[str, str]:
        """The Child's own token, and one that is good only for its Stop hook."""
        limits = self._settings().limits

        def token(actions: frozenset[str], lasts_sec: int) -> str:
            return self._capabilities.sign(
                Capability(
                    main_id=child.main_id,
                    root_id=child.root_id,
                    child_id=child.id,
                    task_key=child.task_key,
                    role=child.role,
                    actions=actions,
                    issued_at=child.created_at,
                    expires_at=time.time() + lasts_sec,
                )
            )

        hook_token = token(frozenset({HOOK_ACTION}), self._lifetime_sec)
        return token(actions_of(child.role), limits.child_capability_sec), hook_token

    def require_renewable(self, child: Child) -> None:
        if time.time() >= child.created_at + self._lifetime_sec:
            raise EvexError(
                "CHILD_EXPIRED",
                f"{child.task_key!r} has reached the end of its capability's lifetime. "
                "Create a new Child on a new branch from its head.",
            )

    async def cancel(self, child: Child) -> None:
        await self._deny(f"{_CANCELED}/{child.id}")

    async def is_canceled(self, child: Child) -> bool:
        return await asyncio.to_thread(self._files.has, f"{_CANCELED}/{child.id}")

    async def require_uncanceled(self, child_id: str) -> None:
        await asyncio.to_thread(self._require_uncanceled, child_id)

    async def canceled_ids(self) -> set[str]:
        return set(await asyncio.to_thread(self._files.names, _CANCELED))

    async def resume(self, child: Child) -> None:
        await self._extend(child.id, time.time() + self._settings().limits.child_capability_sec)
        await self.forget(child)

    async def forget(self, child: Child) -> None:
        await asyncio.to_thread(self._files.remove, f"{_CANCELED}/{child.id}")

    def tidy(self) -> None:
        """Delete the records that can no longer matter. A cancel always does: its Mission may still wait. Blocks."""
        for folder in (_REVOKED, _CANCELED):  # made ahead of need, since a full disk has no room for a folder
            (self._files.root / folder).mkdir(parents=True, exist_ok=True)
        now = time.time()
        for name in (f"{_RENEWED}/{one}" for one in self._files.names(_RENEWED)):
            if (renewal := self._files.read(name, _Until)) and renewal.time < now:
                self._files.remove(name)
        for name in (f"{_REVOKED}/{one}" for one in self._files.names(_REVOKED)):
            with suppress(FileNotFoundError):
                if self._files.changed_at(name) + self._lifetime_sec + MAX_TTL_SEC < now:  # as has every token
                    self._files.remove(name)

    @property
    def _lifetime_sec(self) -> int:
        return self._settings().limits.max_capability_lifetime_sec

    async def _deny(self, name: str) -> None:
        await asyncio.to_thread(self._files.mark, name)
        self._in_force = {}

    async def _extend(self, holder_id: str, until: float) -> None:
        name = f"{_RENEWED}/{holder_id}"
        async with self._files.lock(f"renew-{holder_id}"):
            earlier = await asyncio.to_thread(self._files.read, name, _Until)
            if earlier is None or earlier.time < until:
                await asyncio.to_thread(self._files.write, name, _Until(time=until))

    def _require_unrevoked(self, *ids: str) -> None:
        # A denial counts by its mere existence, so dropping an old key cannot lift it.
        if any(self._files.has(f"{_REVOKED}/{one}") for one in set(ids)):
            raise EvexError("CAPABILITY_REVOKED", "This Main's authority was revoked for good. Start a new Main.")

    def _require_uncanceled(self, child_id: str) -> None:
        if self._files.has(f"{_CANCELED}/{child_id}"):
            raise EvexError("MISSION_CANCELED", "Your Main canceled this Mission. Stop, and wait to be resumed.")

    def _judge(self, capability: Capability, now: float) -> float:
        """When the capability expires, or a refusal if it is not in force."""
        c = capability
        self._require_unrevoked(c.root_id, c.main_id, c.holder_id)
        if c.child_id:
            self._require_uncanceled(c.child_id)
        expires_at = c.expires_at
        if now >= expires_at and (renewal := self._files.read(f"{_RENEWED}/{c.holder_id}", _Until)):
            expires_at = renewal.time
        expires_at = min(expires_at, c.issued_at + self._lifetime_sec)
        if now >= expires_at:
            remedy = "End your turn; your Main can resume you" if c.child_id else "Ask the trusted host to issue again"
            raise EvexError("CAPABILITY_EXPIRED", f"This capability has expired. {remedy}.")
        return expires_at
