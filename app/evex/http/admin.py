"""The routes of the trusted host and of monitoring."""

import asyncio
from datetime import UTC, datetime

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from evex.core.capabilities import DEFAULT_TTL_SEC
from evex.core.errors import EvexError
from evex.core.model import Model
from evex.http.guards import Refusal, read_model, require_host
from evex.wiring.service import Service

MAX_ISSUE_BYTES = 4096
_READY_SEC = 3


class Issue(Model):
    main_id: str
    ttl_sec: int = DEFAULT_TTL_SEC


async def issue_capability(request: Request) -> Response:
    service: Service = request.app.state.service
    require_host(service.settings, request)
    wanted = await read_model(request, Issue, MAX_ISSUE_BYTES)
    try:
        token, capability = await service.tokens.issue(wanted.main_id, wanted.ttl_sec)
    except EvexError as error:
        raise Refusal(409 if error.code == "CAPABILITY_REVOKED" else 400, error) from None
    expires_at = datetime.fromtimestamp(capability.expires_at, UTC).isoformat()
    issued = {"capability": token, "expires_at": expires_at, "mcp_url": f"{service.url}/mcp"}
    return JSONResponse(issued, 201, {"Cache-Control": "no-store"})


async def revoke_capabilities(request: Request) -> Response:
    service: Service = request.app.state.service
    require_host(service.settings, request)
    try:
        await service.tokens.revoke(request.path_params["main_id"])
    except EvexError as error:
        raise Refusal(400, error) from None
    return Response(status_code=204)


async def metrics(request: Request) -> Response:
    await request.app.state.sign_in.require_reader(request)
    return Response(await asyncio.to_thread(generate_latest), media_type=CONTENT_TYPE_LATEST)


async def healthz(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def readyz(request: Request) -> Response:
    try:
        await asyncio.wait_for(request.app.state.service.require_ready(), _READY_SEC)
    except TimeoutError:
        raise Refusal(503, EvexError("NOT_READY", f"A dependency did not answer in {_READY_SEC} s.")) from None
    except EvexError as error:
        raise Refusal(503, error) from None
    return JSONResponse({"status": "ready"})
