"""The tool table as an MCP server, for any transport."""

import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError

from evex.api.asking import InputNeeded, ask_person
from evex.api.table import OperationTable
from evex.core.errors import EvexError
from evex.core.model import Json
from evex.core.operations import Call, Caller
from evex.core.sandbox import Sandbox
from evex.core.sizes import to_json
from evex.system.files import storage_fault

log = logging.getLogger(__name__)

_UNEXPECTED = EvexError("INTERNAL_ERROR", "EVEX failed unexpectedly; its log has the cause. Try again.")

Context = ServerRequestContext[Any, Any]


def mcp_server(
    table: OperationTable, identify: Callable[[Context], Awaitable[Caller]], *, instructions: str | None = None
) -> Server[Any]:
    """`identify` is asked on every request, so authority that ends is lost at once, even on an open connection."""

    async def list_tools(context: Context, params: object) -> types.ListToolsResult:
        try:
            caller = await identify(context)
        except EvexError as error:
            raise MCPError(code=types.INVALID_REQUEST, message=str(error), data=error.as_json()) from None
        descriptions = await table.descriptions_for(caller)
        return types.ListToolsResult(
            tools=[
                types.Tool(
                    name=tool.name,
                    description=descriptions[tool.name],
                    input_schema=table.schema_of(tool),
                    annotations=types.ToolAnnotations(read_only_hint=True) if tool.read_only else None,
                )
                for tool in map(table.tools.__getitem__, descriptions)
            ]
        )

    async def call_tool(
        context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        steps = itertools.count(1)

        async def progress(message: str) -> None:
            await context.session.report_progress(next(steps), message=message)

        try:
            ask, ceiling = partial(ask_person, context, params), _reported_sandbox(params.meta or {})
            call = Call(caller=await identify(context), progress=progress, ask=ask, ceiling=ceiling)
            return _result(await table.call(params.name, params.arguments or {}, call))
        except InputNeeded as needed:
            return needed.result
        except Exception as error:
            return _result({"error": as_refusal(error, params.name).as_json()}, failed=True)

    def input_schema(name: str) -> Json | None:
        tool = table.tools.get(name)
        return tool.input_schema if tool else None

    server: Server[Any] = Server(
        "evex",
        version=version("evex-gateway"),
        instructions=instructions,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        get_tool_input_schema=input_schema,  # without it the SDK lists all tools on every call
    )
    server.middleware.clear()  # only OpenTelemetry, which costs an eighth of a call and which we do not export
    return server


def as_refusal(error: Exception, operation: str) -> EvexError:
    """What any entrance tells its caller of an operation that raised."""
    if isinstance(error, EvexError):
        return error
    log.error("operation failed", exc_info=error, extra={"tool": operation})
    return storage_fault(error) or _UNEXPECTED


def _reported_sandbox(meta: Mapping[str, Any]) -> Sandbox:
    """Codex says it with each call, where its model cannot change it."""
    match meta.get("x-codex-turn-metadata"):
        case {"sandbox_mode": "read-only"}:
            return "read-only"
        case {"sandbox_mode": "workspace-write"}:
            return "workspace-write"
    return "full-access"


def _result(content: Json, *, failed: bool = False) -> types.CallToolResult:
    # Some hosts show a model only the text and others only the structure, so each is complete.
    text = types.TextContent(text=to_json(content))
    return types.CallToolResult(content=[text], structured_content=content, is_error=failed)
