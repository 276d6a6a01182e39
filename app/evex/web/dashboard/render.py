"""Turns facts into pages, in which whatever an agent wrote stays text."""

import asyncio
import json
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import HTMLResponse

from evex.core.sizes import well_formed
from evex.web.dashboard import versions
from evex.web.guards import prefix_of

if TYPE_CHECKING:
    from jinja2 import Environment

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


async def page(request: Request, template: str, status: int = 200, /, **facts: object) -> HTMLResponse:
    facts["prefix"] = prefix_of(request)
    html = await asyncio.to_thread(lambda: well_formed(_templates().get_template(template).render(facts)))
    return HTMLResponse(html, status, _HEADERS)


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader  # here, because most daemons never show a page

    templates = Environment(loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, auto_reload=False)
    templates.filters |= {"span": _span, "ago": _ago, "moment": _moment, "usage": _usage, "pretty": _pretty}
    templates.globals["versions"] = versions
    return templates


def _span(seconds: float) -> str:
    return next((f"{int(seconds // size)} {unit}" for size, unit in _UNITS if seconds >= size), "0 s")


def _moment(moment: float | str) -> datetime:
    return (datetime.fromisoformat(moment) if isinstance(moment, str) else datetime.fromtimestamp(moment, UTC)).replace(
        microsecond=0
    )


def _ago(moment: datetime) -> str:
    return "just now" if (seconds := time.time() - moment.timestamp()) < 60 else f"{_span(seconds)} ago"


def _usage(counts: Mapping[str, float] | None) -> str:
    if not counts or not (tokens := counts.get("input_tokens", 0) + counts.get("output_tokens", 0)):
        return "–"  # noqa: RUF001
    cost = f"${counts['cost_usd']:.2f}" if "cost_usd" in counts else "cost unknown"
    return f"{f'{tokens / 1000:,.0f}k' if tokens >= 10_000 else f'{tokens:,.0f}'} tokens, {cost}"


def _pretty(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
