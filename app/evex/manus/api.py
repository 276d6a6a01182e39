"""Requests to Manus, and what each kind of failure proves."""

import asyncio
import json
import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar

from evex.core.errors import EvexError, Unavailable
from evex.core.model import Json
from evex.core.sizes import well_formed
from evex.manus.rate_limiter import RateLimiter
from evex.manus.rules.events import Received
from evex.manus.rules.requests import KEY_FORM
from evex.settings import Settings

R = TypeVar("R", bound=Received)

_GET_ATTEMPTS = 3
_ID = re.compile(r"\b[A-Za-z0-9]{22}\b")


class Bounced(Unavailable):
    """Manus did not take the request, and may later: a 429, or a connection that never opened."""


class Refused(EvexError):
    """Manus did not take the request, and said why."""


class NotFound(Refused):
    pass


def read_key(settings: Settings) -> str:
    """This blocks."""
    file = settings.agents.manus.key_file(settings.state_dir)
    try:
        found = file.stat()
        if os.name == "posix" and (found.st_uid != os.getuid() or found.st_mode & 0o077):
            raise Refused("MANUS_KEY_EXPOSED", f"{file} is not for its owner alone. Run `chmod 600` on it.")
        key = file.read_text("utf-8-sig").strip() if stat.S_ISREG(found.st_mode) and found.st_size < 2**16 else ""
    except (OSError, ValueError):
        key = ""
    if not KEY_FORM.fullmatch(key):
        raise Refused(
            "MANUS_KEY_MISSING",
            f"{file} is missing or does not hold just a key in UTF-8. Have the user run `evex setup --manus-key`.",
        )
    return key


class Api:
    """Any failure but `Bounced` and `Refused` leaves it open whether Manus took the request."""

    def __init__(self, settings: Settings, paces: Mapping[str, RateLimiter]) -> None:
        self.account = settings.agents.manus
        self._settings = settings
        self._paces = paces

    async def get(self, verb: str, shape: type[R], **query: str | int | None) -> R:
        given = {name: value for name, value in query.items() if value is not None}
        for _ in range(_GET_ATTEMPTS - 1):
            await self.slot(verb)
            with suppress(Unavailable):
                return await self._request("GET", verb, shape, query=given)
        await self.slot(verb)
        return await self._request("GET", verb, shape, query=given)

    async def slot(self, verb: str) -> None:
        await self._paces[verb].slot()

    async def post(self, verb: str, shape: type[R], body: Json) -> R:
        """Sends once. Take a `slot` first."""
        return await self._request("POST", verb, shape, body=body)

    async def _request(
        self, method: str, verb: str, shape: type[R], *, query: Json | None = None, body: Json | None = None
    ) -> R:
        from evex.manus import wire  # most daemons never call Manus, and need not hold its HTTP library

        key, pace = await asyncio.to_thread(read_key, self._settings), self._paces[verb]
        answer = await wire.exchange(self._settings, method, verb, key, query, body)
        if isinstance(answer, wire.NoAnswer):
            pace.back_off(self.account.poll_sec)
            kind = Bounced if answer.unsent else Unavailable
            raise kind("MANUS_UNREACHABLE", f"Manus did not answer ({answer.cause}). Try later.")
        status, retry_after, content = answer
        if status in (408, 429) or status >= 500:
            pace.back_off(self.account.poll_sec, float(retry_after) if retry_after.isdecimal() else 0)
            if status == 429:
                raise Bounced("MANUS_RATE_LIMITED", "Manus is limiting the rate of requests. Try later.")
            raise Unavailable("MANUS_UNREACHABLE", f"Manus answered with status {status}. Try later.")
        pace.recover()
        if 300 <= status < 400:
            raise EvexError("MANUS_REDIRECTED", "Manus redirected, and the key follows no redirect. Check baseUrl.")
        reply = _parsed(content)
        if status >= 400 or reply.get("ok") is False:
            raise _refusal(status, reply, key)
        with suppress(ValueError):
            if reply.get("ok") is True:
                return shape.model_validate(reply)
        raise Unavailable("MANUS_BAD_RESPONSE", f"The answer to {verb} is not in the documented form. Try later.")


def _parsed(content: bytes) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(reply := json.loads(content), dict):
            return reply
    return {}


def _refusal(status: int, reply: Json, key: str) -> Refused:
    error = reply["error"] if isinstance(reply.get("error"), dict) else {}
    if status in (401, 403) or error.get("code") in ("permission_denied", "unauthenticated"):
        return Refused("AGENT_AUTH_FAILED", "Manus refused the key. Have the user run `evex setup --manus-key`.")
    if status == 404 or error.get("code") == "not_found":
        return NotFound("MANUS_TASK_NOT_FOUND", "Manus does not know the task.")
    said = str(error.get("message", "")).replace(key, "[key]").replace(str(reply.get("request_id") or key), "[id]")
    said = well_formed(_ID.sub("[id]", said)[:500])
    return Refused("MANUS_REFUSED", f"Manus refused the request with status {status}. It said: {said}")
