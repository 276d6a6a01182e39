import asyncio
import socket
from functools import cache
from ssl import SSLContext

import httpx

# A request may rightly wait for hours, so the kernel is asked to notice a peer that has vanished.
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3))
    if hasattr(socket, name)
]


@cache
def _tls() -> SSLContext:
    return httpx.create_ssl_context()


class Lanes(httpx.AsyncBaseTransport):
    """A pool of one-connection transports.

    The pool inside httpx scans all its connections for each request, and a cancelled request can cost it one for good.
    """

    def __init__(self, size: int) -> None:
        self._free = asyncio.Semaphore(size)
        self._idle: list[httpx.AsyncHTTPTransport] = []

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        async with self._free:
            lane = self._idle.pop() if self._idle else self._new_lane()
            try:
                response = await lane.handle_async_request(request)
                await response.aread()
            except BaseException:
                await asyncio.shield(lane.aclose())
                raise
            self._idle.append(lane)
            return response

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    @staticmethod
    def _new_lane() -> httpx.AsyncHTTPTransport:
        # Well under the five seconds after which uvicorn closes an idle connection, perhaps under a request.
        limits = httpx.Limits(max_connections=1, keepalive_expiry=2)
        return httpx.AsyncHTTPTransport(verify=_tls(), limits=limits, socket_options=_KEEP_ALIVE)
