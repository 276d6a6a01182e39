from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from evex.core.backend import Backend
from evex.core.ports import Inbox, Provider
from evex.http import admin
from evex.http.agents import McpEndpoint, completion_hook
from evex.http.dashboard.routes import dashboard_routes
from evex.http.dashboard.sign_in import SignIn
from evex.http.guards import HostAndPortGuard, JsonSizeGuard, Refusal
from evex.settings import Settings
from evex.settings.load import load_settings
from evex.system.files import storage_fault
from evex.wiring.service import Service


def create_app(
    settings: Settings | None = None,
    *,
    provider: Provider | None = None,
    inbox: Inbox | None = None,
    backends: Mapping[str, Backend] | None = None,
) -> Starlette:
    """The ASGI app, for a host that embeds EVEX. The host must run its lifespan.

    `provider` takes the place of OpenHands, and `inbox` reaches Mains if they do not live with that Provider.
    """
    return build_app(Service(settings or load_settings(), provider=provider, inbox=inbox, backends=backends))


def build_app(service: Service) -> Starlette:
    """One app serves the main port and the admin port. Its lifespan runs the service."""
    mcp, sign_in = McpEndpoint(service), SignIn(service.settings, service.tokens)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with service.running(), mcp.running():
            yield

    app = Starlette(
        routes=[
            Route("/mcp", JsonSizeGuard(mcp, service)),
            Route("/completion-hook", completion_hook, methods=["POST"]),
            Route("/capabilities", admin.issue_capability, methods=["POST"]),
            Route("/capabilities/{main_id}", admin.revoke_capabilities, methods=["DELETE"]),
            Route("/healthz", admin.healthz),
            Route("/readyz", admin.readyz),
            Route("/metrics", admin.metrics),
            *dashboard_routes(service, sign_in),
        ],
        middleware=[Middleware(HostAndPortGuard, service.settings)],
        exception_handlers={Refusal: _refuse, ClientDisconnect: _drop, OSError: _refuse_for_storage},
        lifespan=lifespan,
    )
    app.state.service, app.state.sign_in = service, sign_in
    return app


async def _refuse(request: Request, refusal: Exception) -> Response:
    assert isinstance(refusal, Refusal)
    return refusal.response


async def _drop(request: Request, error: Exception) -> Response:
    return Response(status_code=400)  # nobody is there to read it


async def _refuse_for_storage(request: Request, error: Exception) -> Response:
    if fault := storage_fault(error):
        return Refusal(503, fault).response
    raise error
