"""Self-contained, signed grants of authority."""

import hashlib
import json
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from uuid import UUID

from itsdangerous import BadSignature, Signer, base64_decode, base64_encode

from evex.core.errors import EvexError
from evex.core.roles import MAIN_ACTIONS, Role
from evex.core.sizes import to_json

PREFIX = "evx1_"
MIN_SECRET_BYTES = 32
MAX_TOKEN_CHARS = 2048
DEFAULT_TTL_SEC = 8 * 3600
MAX_TTL_SEC = 24 * 3600

# A token holds its actions as bits, in this order. Append only.
_ACTIONS = (
    "cancel_mission",
    "create_child",
    "list_children",
    "resume_mission",
    "publish_navigation_links",
    "request_user_decision",
    "send_to_parent",
    "completion_hook",
)


@dataclass(frozen=True, kw_only=True)
class Capability:
    """`main_id` is the holder if it is a Main, and else the Main that owns it."""

    main_id: str
    root_id: str  # the Main at the top of the tree, which differs below a deputy
    child_id: str | None = None
    task_key: str | None = None
    role: Role | None = None
    actions: frozenset[str]
    issued_at: float
    expires_at: float

    @property
    def holder_id(self) -> str:
        return self.child_id or self.main_id


def signer(secrets: Sequence[str], purpose: str) -> Signer:
    """The last secret signs and any verifies. What is signed for one purpose is worthless for another."""
    if any(len(secret.encode()) < MIN_SECRET_BYTES for secret in secrets):
        raise EvexError(
            "SECRET_TOO_SHORT",
            f"A messaging secret needs at least {MIN_SECRET_BYTES} bytes. Make one with `openssl rand -hex 32`.",
        )
    return Signer(secrets, salt=f"evex.{purpose}", key_derivation="hmac", digest_method=hashlib.sha256)


class Capabilities:
    """Turns capabilities into tokens and back. Expiry is judged elsewhere, because a renewal can move it."""

    def __init__(self, secrets: Sequence[str]) -> None:
        self._signer = signer(secrets, "capability")

    def sign(self, capability: Capability) -> str:
        c = capability
        bits = sum(1 << _ACTIONS.index(action) for action in c.actions)
        root = None if c.root_id == c.main_id else c.root_id
        claims = [c.main_id, root, c.child_id, c.task_key, c.role, bits, c.issued_at, c.expires_at]
        return PREFIX + self._signer.sign(base64_encode(to_json(claims))).decode()

    def unsign(self, token: str) -> Capability:
        try:
            if not (token.startswith(PREFIX) and token.isascii() and len(token) <= MAX_TOKEN_CHARS):
                raise BadSignature("not a capability")
            payload = self._signer.unsign(token.removeprefix(PREFIX))
            # Base64 decoding forgives changes to the end of a signature, so several spellings would verify.
            signature = token.rpartition(".")[2].encode()
            if base64_encode(base64_decode(signature)) != signature:
                raise BadSignature("not canonical")
        except BadSignature:
            raise EvexError(
                "CAPABILITY_INVALID",
                "The bearer token is not a capability that this gateway signed. Ask the trusted host for a new one.",
            ) from None
        main_id, root_id, child_id, task_key, role, bits, issued_at, expires_at = json.loads(base64_decode(payload))
        return Capability(
            main_id=main_id,
            root_id=root_id or main_id,
            child_id=child_id,
            task_key=task_key,
            role=role,
            actions=frozenset(action for bit, action in enumerate(_ACTIONS) if bits >> bit & 1),
            issued_at=issued_at,
            expires_at=expires_at,
        )


def canonical_id(main_id: str | UUID) -> str:
    try:
        return str(UUID(str(main_id)))
    except ValueError:
        raise EvexError("INVALID_MAIN_ID", "A Main's id is a UUID. Pass the id of its conversation.") from None


def main_capability(
    main_id: str | UUID, *, ttl_sec: int = DEFAULT_TTL_SEC, actions: Iterable[str] = MAIN_ACTIONS
) -> Capability:
    if not 0 < ttl_sec <= MAX_TTL_SEC:
        raise EvexError("INVALID_TTL", f"ttl_sec must be from 1 to {MAX_TTL_SEC}. Issue again later to extend a Main.")
    if not (granted := frozenset(actions)) <= MAIN_ACTIONS:
        raise EvexError("INVALID_ACTIONS", f"A Main's actions must be among {', '.join(sorted(MAIN_ACTIONS))}.")
    main, now = canonical_id(main_id), time.time()
    return Capability(main_id=main, root_id=main, actions=granted, issued_at=now, expires_at=int(now) + 1 + ttl_sec)


def main_capability_token(
    secret: str, main_id: str | UUID, *, ttl_sec: int = DEFAULT_TTL_SEC, actions: Iterable[str] = MAIN_ACTIONS
) -> str:
    """Mint the bearer token of the Main whose conversation has the id `main_id`."""
    return Capabilities([secret]).sign(main_capability(main_id, ttl_sec=ttl_sec, actions=actions))
