"""What a request must pass before its body is read."""

import asyncio
import hmac
from typing import TypeVar
from urllib.parse import quote, urlsplit

from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from pydantic import ValidationError
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evex.core.capabilities import Capability
from evex.core.errors import EvexError, describe_faults
from evex.core.model import Model
from evex.service import Service
from evex.settings import Settings
from evex.system.metrics import REFUSED
from mcp_bridge.framing import MAX_VALUES, refuse_crowded

M = TypeVar("M", bound=Model)

PROBES = frozenset({"/healthz", "/readyz"})
FOR_AGENTS = frozenset({"/mcp", "/completion-hook"})


class Refusal(Exception):
    """An EvexError with the HTTP status that it is sent with."""

    def __init__(self, status: int, error: EvexError) -> None:
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
        self.response = JSONResponse({"error": error.as_json()}, status, headers)


class Perimeter:
    """Keeps each route to its port, and refuses a Host or Origin that is not ours."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._admin_port = settings.server.admin_port
        named = urlsplit(settings.server.url or "").netloc
        hosts = [
            "127.0.0.1",
            "localhost",
            "[::1]",
            *settings.server.allowed_hosts,
            *filter(None, [_without_port(named)]),
        ]
        hosts += [f"{host}:*" for host in hosts]
        origins = [f"{scheme}://{host}" for scheme in ("http", "https") for host in hosts]
        self._checks = TransportSecurityMiddleware(
            TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        # A probe comes by the pod's address, which is not known beforehand.
        if scope["type"] == "http" and (route := _route_of(scope)) not in PROBES:
            if refused := await self._checks.validate_request(Request(scope)):
                error = EvexError("HOST_REFUSED", "The Host or Origin is not EVEX's. Add it to server.allowedHosts.")
                app = Refusal(refused.status_code, error).response
            elif self._admin_port and (scope["server"][1] == self._admin_port) == (route in FOR_AGENTS):
                app = Refusal(404, EvexError("WRONG_PORT", "That route is not served on this port.")).response
        await app(scope, receive, send)


class FewValues:
    """Keeps from the MCP SDK a body that would take hundreds of megabytes to parse."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        length = next((int(value) for name, value in scope["headers"] if name == b"content-length"), None)
        if length is not None and length <= MAX_VALUES:
            return await self._app(scope, receive, send)
        await require_capability(self._service, request := Request(scope, receive))
        body = await read_body(request, self._service.settings.limits.max_body_bytes)
        try:
            await asyncio.to_thread(refuse_crowded, body)
        except EvexError as error:
            raise Refusal(413, EvexError("BODY_TOO_LARGE", error.message)) from None
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)


def _route_of(scope: Scope) -> str:
    """The path as the router sees it, without the prefix that the app is mounted under."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return path.removeprefix(prefix) if path.startswith(f"{prefix}/") else path


def prefix_of(request: HTTPConnection) -> str:
    """What goes before each link to a route of ours."""
    return quote(request.scope.get("root_path", "").rstrip("/"))


def _without_port(netloc: str) -> str:
    return netloc if netloc.endswith("]") else netloc.rsplit(":", 1)[0]


def bearer(request: HTTPConnection) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _unauthorized(error: EvexError) -> Refusal:
    REFUSED.labels(error.code).inc()
    return Refusal(401, error)


async def require_capability(service: Service, request: HTTPConnection) -> Capability:
    try:
        return await service.authenticate(bearer(request))
    except EvexError as error:
        raise _unauthorized(error) from None


async def read_body(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise Refusal(413, EvexError("BODY_TOO_LARGE", f"Send at most {max_bytes} bytes."))
    return bytes(body)


async def read_model(request: Request, model: type[M], max_bytes: int) -> M:
    try:
        return model.model_validate_json(await read_body(request, max_bytes))
    except ValidationError as error:
        raise Refusal(
            400, EvexError("INVALID_ARGUMENTS", f"{describe_faults(error)}. Correct the JSON body.")
        ) from None


def is_host_token(settings: Settings, candidate: str) -> bool:
    token = settings.secrets.host_token
    return token is not None and hmac.compare_digest(candidate.encode(), token.get_secret_value().encode())


def require_host(settings: Settings, request: HTTPConnection) -> None:
    if settings.secrets.host_token is None:
        raise Refusal(403, EvexError("HOST_TOKEN_UNSET", "This route is off. Set EVEX_HOST_TOKEN to turn it on."))
    if not is_host_token(settings, bearer(request)):
        raise _unauthorized(EvexError("HOST_TOKEN_INVALID", "Send the value of EVEX_HOST_TOKEN as the bearer token."))
