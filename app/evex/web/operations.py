"""Requests that only an `evex` command can make. They are no tools: no host lists them, and no model can call them."""

import os
from collections.abc import Awaitable, Callable
from importlib.metadata import version

import mcp_types as types

from evex.core.approvals import Verdict
from evex.core.errors import EvexError
from evex.core.model import Json, Model
from evex.service.diagnostics import overview
from evex.service.local import Local
from evex.tools.server import Context
from evex.web.connection import Peer
from evex.web.daemon import Daemon
from evex.web.dashboard.sign_in import SignIn

Operation = Callable[[Daemon, Json], Awaitable[Json]]


async def _describe(daemon: Daemon, arguments: Json) -> Json:
    board = daemon.board
    await board.reloader.refresh()
    return {
        "pid": os.getpid(),
        "version": version("evex-gateway"),
        "url": board.service.url,
        "hosts": sum(not connection.peer.operator for connection in board.connections),
        "busy": board.service.busy,
        "restart_pending": daemon.restart_pending,
        "config_fault": board.reloader.fault and board.reloader.fault.message,
    }


async def _status(daemon: Daemon, arguments: Json) -> Json:
    service = daemon.board.service
    return {"daemon": await _describe(daemon, arguments), **await overview(service.settings, _local(daemon))}


async def _probe_agents(daemon: Daemon, arguments: Json) -> Json:
    return {"agents": await _local(daemon).sessions.agents.probe()}


def _local(daemon: Daemon) -> Local:
    if not (local := daemon.board.service.local):
        raise EvexError("NOT_CONFIGURED", "The local path is off. Run `evex setup --root DIR`.")
    return local


class _Decision(Model):
    id: str
    verdict: Verdict


async def _open_approvals(daemon: Daemon, arguments: Json) -> Json:
    return {"approvals": await _local(daemon).approvals.open()}


async def _show_approval(daemon: Daemon, arguments: Json) -> Json:
    return await _local(daemon).approvals.show(str(arguments.get("id")))


async def _decide_approval(daemon: Daemon, arguments: Json) -> Json:
    said = _Decision.parse(arguments)
    return await _local(daemon).approvals.decide(said.id, said.verdict, by="terminal")


async def _show_ledger(daemon: Daemon, arguments: Json) -> Json:
    return await _local(daemon).approvals.ledger()


async def _repair_ledger(daemon: Daemon, arguments: Json) -> Json:
    await _local(daemon).approvals.repair_ledger(by="terminal")
    return {}


OPERATIONS: dict[str, Operation] = {
    "describe": _describe,
    "status": _status,
    "probe_agents": _probe_agents,
    "open_approvals": _open_approvals,
    "show_approval": _show_approval,
    "decide_approval": _decide_approval,
    "show_ledger": _show_ledger,
    "repair_ledger": _repair_ledger,
}


class _Request(types.RequestParams):
    name: str
    arguments: Json


def offer_operations(daemon: Daemon, sign_in: SignIn) -> None:
    async def dashboard_link(daemon: Daemon, arguments: Json) -> Json:
        return {"url": sign_in.new_link(daemon.board.service.url)}

    operations = {**OPERATIONS, "dashboard_link": dashboard_link}

    async def operate(context: Context, request: _Request) -> Json:
        peer: Peer = context.lifespan_context
        try:
            if not (peer.operator and request.name in operations):
                raise EvexError("OPERATION_NOT_ALLOWED", "That is for the `evex` command. Ask the user to run it.")
            return {"structuredContent": await operations[request.name](daemon, request.arguments)}
        except EvexError as error:
            return {"isError": True, "structuredContent": {"error": error.as_json()}}

    daemon.board.for_hosts.add_request_handler("evex/operate", _Request, operate)
