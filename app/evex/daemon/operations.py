"""The way in to the table of operations for `evex` commands, and the operations that are about the process itself."""

import os
from functools import partial
from importlib.metadata import version
from typing import Any

import mcp_types as types

from evex.api.server import Context, as_refusal
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.operations import Call, NoArguments, Operation, Operator
from evex.daemon.connections import Peer
from evex.daemon.lifecycle import Daemon
from evex.http.dashboard.sign_in import SignIn


class _Request(types.RequestParams):
    name: str
    arguments: Json


def offer_operations(daemon: Daemon, sign_in: SignIn) -> None:
    connections, service = daemon.connections, daemon.connections.service

    async def describe(call: Call, asked: NoArguments) -> Json:
        await connections.reloader.refresh()
        return {
            "pid": os.getpid(),
            "version": version("evex-gateway"),
            "url": service.url,
            "hosts": sum(not connection.peer.operator for connection in connections.open),
            "busy": service.busy,
            "restart_pending": daemon.restart_pending,
            "config_fault": connections.reloader.fault and connections.reloader.fault.message,
        }

    async def status(call: Call, asked: NoArguments) -> Json:
        assert service.diagnostics  # without the local path no command can connect
        return {"daemon": await describe(call, asked), **await service.diagnostics.for_terminal(call)}

    async def dashboard_link(call: Call, asked: NoArguments) -> Json:
        return {"url": sign_in.new_link(service.url)}

    async def operate(context: Context, request: _Request) -> Json:
        peer: Peer = context.lifespan_context
        try:
            if not (peer.operator and peer.host):
                raise EvexError("OPERATION_NOT_ALLOWED", "That is for the `evex` command. Ask the user to run it.")
            call = Call(caller=Operator(peer.host))
            return {"structuredContent": await service.operations.call(request.name, request.arguments, call)}
        except Exception as error:
            return {"isError": True, "structuredContent": {"error": as_refusal(error, request.name).as_json()}}

    operation = partial(Operation[Any], audience=("operator",), arguments=NoArguments)
    service.operations.add(operation(name=each.__name__, handler=each) for each in (describe, status, dashboard_link))
    connections.for_hosts.add_request_handler("evex/operate", _Request, operate)
