"""One HTTP exchange with Manus."""

import asyncio
from functools import cache
from typing import NamedTuple

import httpx

from evex.core.errors import EvexError
from evex.core.model import Json
from evex.settings import Settings

REQUEST_SEC = 30
_tls = cache(httpx.create_ssl_context)


class HttpAnswer(NamedTuple):
    status: int
    retry_after: str
    content: bytes


class NoAnswer(NamedTuple):
    cause: str
    unsent: bool  # the connection never opened


async def exchange(
    settings: Settings, method: str, verb: str, key: str, query: Json | None, body: Json | None
) -> HttpAnswer | NoAnswer:
    account, content = settings.agents.manus, bytearray()
    # A connection of its own: a reused one can close under a POST, which would then be in doubt for nothing.
    client = httpx.AsyncClient(
        verify=await asyncio.to_thread(_tls),
        timeout=httpx.Timeout(REQUEST_SEC, connect=10),
        follow_redirects=False,
        trust_env=not account.allow_development_base_url,  # a proxy would see the key in plain HTTP
        headers={"x-manus-api-key": key, "accept-encoding": "identity"},
    )
    url = f"{account.endpoint}/v2/{verb}"
    try:
        async with (
            asyncio.timeout(REQUEST_SEC),
            client,
            client.stream(method, url, params=query, json=body) as response,
        ):
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > settings.limits.max_output_bytes:
                    raise EvexError("MANUS_RESPONSE_TOO_LARGE", "Manus's answer is over limits.maxOutputBytes.")
    except (httpx.RequestError, TimeoutError) as error:
        return NoAnswer(type(error).__name__, isinstance(error, httpx.ConnectError | httpx.ConnectTimeout))
    return HttpAnswer(response.status_code, response.headers.get("retry-after", ""), bytes(content))
