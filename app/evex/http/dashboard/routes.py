"""The dashboard's routes."""

from pathlib import Path

from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from evex.http.dashboard.actions import Actions
from evex.http.dashboard.feed import Feed
from evex.http.dashboard.pages import Pages
from evex.http.dashboard.sign_in import SignIn
from evex.wiring.service import Service


def dashboard_routes(service: Service, sign_in: SignIn) -> list[BaseRoute]:
    pages = Pages(service, sign_in)
    return [
        Route("/", pages.overview),
        Route("/children/{id}", pages.child),
        Route("/sessions", pages.sessions),
        Route("/sessions/{id}", pages.session),
        Route("/workboards/{id}", pages.workboard),
        Route("/sign-in", pages.sign_in, methods=["GET", "POST"]),
        Route("/actions/{name}", Actions(service, sign_in).perform, methods=["POST"]),
        Route("/events", Feed(service, sign_in).stream),
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
    ]
