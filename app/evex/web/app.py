from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from evex.service import Service
from evex.settings import Settings
from evex.settings.load import load_settings


def build_app(service: Service) -> Starlette:
    """One app serves the main port and the admin port. Its lifespan runs the service."""

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with service.running():
            yield

    return Starlette(routes=[Route("/healthz", lambda request: JSONResponse({"status": "ok"}))], lifespan=lifespan)


def create_app(settings: Settings | None = None) -> Starlette:
    return build_app(Service(settings or load_settings()))
