"""The agent server's HTTP API, and what its failures mean.

A message takes five requests, which through httpx would cost more than all the rest of its call. Hence aiohttp.
"""

import asyncio
import json
import socket
from collections.abc import AsyncGenerator, Container
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import aiohttp
from yarl import URL

from evex.core.errors import EvexError, Unavailable
from evex.core.model import Json
from evex.core.ports import RECIPIENT_MISSING
from evex.system.metrics import UPSTREAM

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=30)
_PATIENT = aiohttp.ClientTimeout(sock_connect=5)
_MAX_CONNECTIONS = 128
_IDLE_SEC = 2  # well under the five after which uvicorn closes a connection, perhaps under a request


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    def json(self) -> Any:
        return json.loads(self.body)


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = str(URL(url)).rstrip("/")
        self.api_key = api_key
        self._session: aiohttp.ClientSession | None = None

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    async def request(
        self, method: str, path: str, body: Json | None = None, *, expect: Container[int] = (), patient: bool = False
    ) -> Reply:
        """Raises for an error status that is not in `expect`. A `patient` request waits as long as it takes."""
        self._session = self._session or self._open()
        url, timeout = URL(self.url + path, encoded=True), _PATIENT if patient else _TIMEOUT
        try:
            async with self._session.request(
                method, url, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                reply = Reply(response.status, await response.read())
        except (aiohttp.ClientError, TimeoutError) as error:
            UPSTREAM.labels("none").inc()
            raise Unavailable(
                "OPENHANDS_UNREACHABLE", f"OpenHands did not answer ({type(error).__name__}). Check OPENHANDS_URL."
            ) from None
        UPSTREAM.labels(reply.status).inc()
        if reply.is_success or reply.status in expect:
            return reply
        raise _fault(reply, f"{method} {path.partition('?')[0]}")

    async def get(self, path: str) -> Any:
        return (await self.request("GET", path)).json()

    async def conversation(self, conversation_id: str) -> Json | None:
        reply = await self.request("GET", at(conversation_id), expect=(404,))
        return reply.json() if reply.is_success else None

    async def existing(self, conversation_id: str) -> Json:
        if conversation := await self.conversation(conversation_id):
            return conversation
        raise EvexError(RECIPIENT_MISSING, f"OpenHands has no conversation {conversation_id}.")

    async def pages(self, path: str, *, start: str | None = None) -> AsyncGenerator[Json]:
        """Every item of a search, a page at a time. What does not exist has none."""
        more = f"&page_id={start}" if start else ""
        while (reply := await self.request("GET", f"{path}&limit=100{more}", expect=(404,))).is_success:
            page = await asyncio.to_thread(reply.json)  # it can be megabytes
            for item in page["items"]:
                yield item
            if not page["next_page_id"]:
                break
            more = f"&page_id={page['next_page_id']}"

    async def events(self, conversation_id: str, *, limit: int, **filters: str) -> list[Json]:
        """The newest events that match, newest first. A conversation that does not exist has none."""
        path = f"{at(conversation_id)}/events/search?sort_order=TIMESTAMP_DESC&limit={limit}&{urlencode(filters)}"
        reply = await self.request("GET", path, expect=(404,))
        return list(reply.json()["items"]) if reply.is_success else []

    def _open(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS, keepalive_timeout=_IDLE_SEC, socket_factory=_probed),
            headers={"X-Session-API-Key": self.api_key} if self.api_key else None,
            cookie_jar=aiohttp.DummyCookieJar(),
        )


def at(conversation_id: str) -> str:
    return f"/api/conversations/{conversation_id}"


def _probed(address: aiohttp.AddrInfoType) -> socket.socket:
    """A request may rightly wait for hours, so the kernel is asked to notice a peer that has vanished."""
    end = socket.socket(*address[:3])
    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            end.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return end


def _fault(reply: Reply, what: str) -> EvexError:
    status = reply.status
    if status == 429:
        return Unavailable("OPENHANDS_FULL", "OpenHands is at its limit of concurrent runs (OH_MAX_CONCURRENT_RUNS).")
    if status in (401, 403):
        return EvexError("OPENHANDS_KEY_REFUSED", "OpenHands refused the gateway's key. Correct OPENHANDS_API_KEY.")
    if status >= 500 or status == 408:
        return Unavailable("OPENHANDS_FAILED", f"OpenHands answered {status} to {what}. Its log has the cause.")
    return EvexError(
        "OPENHANDS_REFUSED", f"OpenHands answered {status} to {what}{_reason(reply)}. Check the openhands settings."
    )


def _reason(reply: Reply) -> str:
    with suppress(ValueError, LookupError, TypeError):  # a proxy in between answers in its own way
        detail = reply.json()["detail"]
        if isinstance(detail, list):  # a validation error repeats its input, which holds secrets
            detail = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in detail)
        return f": {str(detail)[:500]}"
    return ""
