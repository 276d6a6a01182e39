"""The agent server's HTTP API, and what its failures mean.

A message takes five requests, which through httpx would cost more than all the rest of its call. Hence aiohttp.
"""

import asyncio
import json
import re
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Container
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import aiohttp
from yarl import URL

from evex.core.errors import EvexError, RequestFailed, Unavailable
from evex.core.model import Json
from evex.core.ports import RECIPIENT_MISSING
from evex.system.metrics import UPSTREAM

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=30)
_PATIENT = aiohttp.ClientTimeout(sock_connect=5)
_MAX_CONNECTIONS = 128
_OPENING_SEC = 10
_MAX_FRAME_BYTES = 2**24
_OLDEST_VERSION = (1, 56)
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


class OpenHandsClient:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = str(URL(url)).rstrip("/")
        self.api_key = api_key
        self._session: aiohttp.ClientSession | None = None
        self._sockets: aiohttp.ClientSession | None = None  # apart, since each holds its connection for a whole turn

    async def aclose(self) -> None:
        for session in filter(None, (self._session, self._sockets)):
            await session.close()

    async def require_usable(self) -> None:
        """Raises unless the server answers, takes our key and is new enough."""
        await self.get("/api/conversations/search?limit=1")  # unlike /ready, this tries the key
        await self.require_version()

    async def require_version(self) -> None:
        version = str((await self.get("/server_info")).get("version"))
        numbers = re.match(r"(\d+)\.(\d+)", version)  # a build from source may have none
        if numbers and (int(numbers[1]), int(numbers[2])) < _OLDEST_VERSION:
            raise EvexError(
                "OPENHANDS_TOO_OLD",
                f"OpenHands is version {version}, on which Children cannot start. "
                f"Upgrade its agent server to {'.'.join(map(str, _OLDEST_VERSION))} or later.",
            )

    @asynccontextmanager
    async def socket(self, path: str) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        self._sockets = self._sockets or self._open(max_connections=0)
        closing = aiohttp.ClientWSTimeout(ws_close=1)
        opening = self._sockets.ws_connect(self.url + path, max_msg_size=_MAX_FRAME_BYTES, timeout=closing)
        async with await asyncio.wait_for(opening, _OPENING_SEC) as opened:
            yield opened

    async def request(
        self, method: str, path: str, body: Json | None = None, *, expect: Container[int] = (), patient: bool = False
    ) -> Reply:
        """Raises for an error status that is not in `expect`. A `patient` request waits as long as it takes."""
        self._session = self._session or self._open(_MAX_CONNECTIONS)
        url, timeout = URL(self.url + path, encoded=True), _PATIENT if patient else _TIMEOUT
        try:
            async with self._session.request(method, url, json=body, timeout=timeout) as response:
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

    async def prompts(self, conversation_id: str) -> list[Json]:
        """The newest messages to its agent, newest first."""
        return await self.events(conversation_id, limit=100, source="user", kind="MessageEvent")

    def _open(self, max_connections: int) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=max_connections, keepalive_timeout=_IDLE_SEC, socket_factory=_probed),
            headers={"X-Session-API-Key": self.api_key} if self.api_key else None,
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=(_without_redirects,),
        )


def at(conversation_id: str) -> str:
    return f"/api/conversations/{conversation_id}"


async def _without_redirects(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """Following one would hand our key to another address, and a socket has no option against it."""
    response = await send(request)
    if 300 <= response.status < 400:
        response.close()
        raise _fault(Reply(response.status, b""), f"{request.method} {request.url.path}")
    return response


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
        kind = RequestFailed if status == 500 else Unavailable
        return kind("OPENHANDS_FAILED", f"OpenHands answered {status} to {what}. Its log has the cause.")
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
