"""The operator's pages and event stream."""

from pathlib import Path

from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from evex.service import Service
from evex.web.dashboard.actions import Actions
from evex.web.dashboard.feed import Feed
from evex.web.dashboard.pages import Pages
from evex.web.dashboard.sign_in import SignIn
from evex.web.dashboard.state import State


def dashboard_routes(service: Service, sign_in: SignIn) -> list[BaseRoute]:
    state = State(service)
    pages = Pages(service, state, sign_in)
    return [
        Route("/", pages.overview),
        Route("/children/{id}", pages.child),
        Route("/sessions", pages.sessions),
        Route("/sessions/{id}", pages.session),
        Route("/workboards/{id}", pages.workboard),
        Route("/sign-in", pages.sign_in, methods=["GET", "POST"]),
        Route("/actions/{name}", Actions(service, state, sign_in).perform, methods=["POST"]),
        Route("/events", Feed(service, state, sign_in).stream),
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
    ]
