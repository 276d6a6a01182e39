"""The routes that agents call."""

from contextlib import AbstractAsyncContextManager

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from evex.api.server import Context, mcp_server
from evex.core.errors import EvexError
from evex.core.operations import Caller
from evex.core.roles import HOOK_ACTION
from evex.http.guards import Refusal, require_capability
from evex.system.concurrency_limit import ConcurrencyLimit
from evex.wiring.service import Service

_CALLER = "evex.caller"


class McpEndpoint:
    """Keeps no MCP session, so any replica can answer any request. Host and Origin are checked at the perimeter."""

    def __init__(self, service: Service) -> None:
        self._service = service
        # A burst that all came in at once would take more memory and more time than one that takes turns.
        self._limit = ConcurrencyLimit(32, long_sec=0.25)
        self._manager = StreamableHTTPSessionManager(
            mcp_server(service.operations, _identify),
            stateless=True,
            json_response=True,
            max_request_body_size=service.settings.limits.max_body_bytes,
        )

    def running(self) -> AbstractAsyncContextManager[None]:
        return self._manager.run()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_CALLER] = await require_capability(self._service, HTTPConnection(scope))
        async with self._limit.passage():
            await self._manager.handle_request(scope, receive, send)


async def _identify(context: Context) -> Caller:
    assert context.request is not None
    caller: Caller = context.request.scope[_CALLER]
    return caller


async def completion_hook(request: Request) -> Response:
    service: Service = request.app.state.service
    capability = await require_capability(service, request)
    if HOOK_ACTION not in capability.actions:
        raise Refusal(403, EvexError("ACTION_NOT_ALLOWED", "Only a Child's Stop hook may call this route."))
    await service.missions.turn_is_ending(capability)
    return Response(status_code=202)
