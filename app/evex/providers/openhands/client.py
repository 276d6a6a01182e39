"""The agent server's HTTP API, and what its failures mean."""

import asyncio
from collections.abc import AsyncGenerator, Container
from typing import Any

import httpx

from evex.core.errors import EvexError, Unavailable
from evex.core.model import Json
from evex.core.ports import RECIPIENT_MISSING
from evex.system.http import Lanes
from evex.system.metrics import UPSTREAM

_TIMEOUT = httpx.Timeout(30, connect=5).as_dict()
_NO_READ_TIMEOUT = httpx.Timeout(30, connect=5, read=None).as_dict()
_LANES = 128


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url.rstrip("/")
        self.api_key = api_key
        self._headers = {"X-Session-API-Key": api_key} if api_key else {}
        # Used bare: a client's cookies, redirects and proxies are all unwanted on requests that carry the key.
        self._transport = Lanes(_LANES)

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def request(
        self, method: str, path: str, body: Json | None = None, *, expect: Container[int] = (), patient: bool = False
    ) -> httpx.Response:
        """Raises for an error status that is not in `expect`. A `patient` request waits as long as it takes."""
        timeout = _NO_READ_TIMEOUT if patient else _TIMEOUT
        request = httpx.Request(
            method, self.url + path, json=body, headers=self._headers, extensions={"timeout": timeout}
        )
        try:
            response = await self._transport.handle_async_request(request)
        except httpx.TransportError as error:
            UPSTREAM.labels("none").inc()
            raise Unavailable(
                "OPENHANDS_UNREACHABLE", f"OpenHands did not answer ({type(error).__name__}). Check OPENHANDS_URL."
            ) from None
        UPSTREAM.labels(response.status_code).inc()
        if response.is_success or response.status_code in expect:
            return response
        raise _fault(response, f"{method} {path.partition('?')[0]}")

    async def get(self, path: str) -> Any:
        return (await self.request("GET", path)).json()

    async def conversation(self, conversation_id: str) -> Json | None:
        response = await self.request("GET", at(conversation_id), expect=(404,))
        return response.json() if response.is_success else None

    async def existing(self, conversation_id: str) -> Json:
        if conversation := await self.conversation(conversation_id):
            return conversation
        raise EvexError(RECIPIENT_MISSING, f"OpenHands has no conversation {conversation_id}.")

    async def pages(self, path: str, *, start: str | None = None) -> AsyncGenerator[Json]:
        """Every item of a search, a page at a time. What does not exist has none."""
        more = f"&page_id={start}" if start else ""
        while (response := await self.request("GET", f"{path}&limit=100{more}", expect=(404,))).is_success:
            page = await asyncio.to_thread(response.json)  # it can be megabytes
            for item in page["items"]:
                yield item
            if not page["next_page_id"]:
                break
            more = f"&page_id={page['next_page_id']}"

    async def events(self, conversation_id: str, *, limit: int, **filters: str) -> list[Json]:
        """The newest events that match, newest first. A conversation that does not exist has none."""
        query = httpx.QueryParams({**filters, "limit": limit})
        path = f"{at(conversation_id)}/events/search?sort_order=TIMESTAMP_DESC&{query}"
        response = await self.request("GET", path, expect=(404,))
        return list(response.json()["items"]) if response.is_success else []


def at(conversation_id: str) -> str:
    return f"/api/conversations/{conversation_id}"


def _fault(response: httpx.Response, what: str) -> EvexError:
    status = response.status_code
    if status == 429:
        return Unavailable("OPENHANDS_FULL", "OpenHands is at its limit of concurrent runs (OH_MAX_CONCURRENT_RUNS).")
    if status in (401, 403):
        return EvexError("OPENHANDS_KEY_REFUSED", "OpenHands refused the gateway's key. Correct OPENHANDS_API_KEY.")
    if status >= 500 or status == 408:
        return Unavailable("OPENHANDS_FAILED", f"OpenHands answered {status} to {what}. Its log has the cause.")
    return EvexError(
        "OPENHANDS_REFUSED", f"OpenHands answered {status} to {what}{_reason(response)}. Check the openhands settings."
    )


def _reason(response: httpx.Response) -> str:
    if "json" not in response.headers.get("content-type", ""):
        return ""
    detail = response.json().get("detail")
    if isinstance(detail, list):  # a validation error repeats its input, which holds secrets
        detail = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in detail)
    return f": {str(detail)[:500]}"
