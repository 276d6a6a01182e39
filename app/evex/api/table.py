"""The one table of operations: who may ask for which, and how a call is checked."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any

from evex.api.arguments import as_meant
from evex.core.capabilities import Capability
from evex.core.errors import EvexError
from evex.core.grants import Main
from evex.core.host import Host
from evex.core.model import Json
from evex.core.operations import Audience, Call, Caller, Operation, Operator, audience_of
from evex.core.roles import MAIN_ACTIONS
from evex.missions.mains import Mains
from evex.settings import CurrentSettings

NOT_ALLOWED = "TOOL_NOT_ALLOWED"


class OperationTable:
    def __init__(
        self, settings: CurrentSettings, mains: Mains, check_names: Callable[[Caller], Awaitable[str]]
    ) -> None:
        self.tools: dict[str, Operation[Any]] = {}  # those that MCP serves
        self._by_audience: dict[Audience, dict[str, Operation[Any]]] = defaultdict(dict)
        self._settings = settings
        self._mains = mains
        self._check_names = check_names

    def add(self, operations: Iterable[Operation[Any]]) -> None:
        for operation in operations:
            for audience in operation.audience:
                self._by_audience[audience][operation.name] = operation
                if audience in ("host", "capability"):
                    self.tools[operation.name] = operation

    def visible_to(self, caller: Caller) -> list[Operation[Any]]:
        return [each for each in self._by_audience[audience_of(caller)].values() if self._may_call(caller, each)]

    async def descriptions_for(self, caller: Caller) -> dict[str, str]:
        tools = self.visible_to(caller)
        checks = await self._check_names(caller) if any(tool.takes_checks for tool in tools) else ""
        return {t.name: f"{t.description} {checks}".rstrip() if t.takes_checks else t.description for t in tools}

    def schema_of(self, tool: Operation[Any]) -> Json:
        schema = tool.input_schema
        if not tool.remote_arguments or self._mains.agents.has_remote:
            return schema
        listed = {name: each for name, each in schema["properties"].items() if name not in tool.remote_arguments}
        return {**schema, "properties": listed}

    async def call(self, name: str, arguments: Json, call: Call) -> Json:
        operation = self._by_audience[audience_of(call.caller)].get(name)
        if operation is None or not self._may_call(call.caller, operation):
            offered = ", ".join(each.name for each in self.visible_to(call.caller)) or "none"
            raise EvexError(NOT_ALLOWED, f"You have no tool named {name[:100]!r}. Yours are: {offered}.")
        asked = operation.arguments.parse(as_meant(arguments, operation.input_schema))
        return await operation.handler(replace(call, resolved=await self._main_of(call, name)), asked)

    async def _main_of(self, call: Call, name: str) -> Main | None:
        match call.caller:
            case Host() as host:
                return await self._mains.of_host(host, call.ceiling)
            case Operator(host):
                return await self._mains.of_host(host, call.ceiling)
            case Capability() as capability if name in MAIN_ACTIONS:
                return await self._mains.of_capability(capability)
        return None

    def _may_call(self, caller: Caller, operation: Operation[Any]) -> bool:
        if isinstance(caller, Capability):
            return operation.name in caller.actions
        if not isinstance(caller, Host):
            return True
        settings = self._settings()
        if operation.remote and not self._mains.agents.has_remote:
            return False
        return bool(settings.allowed_roots) and any(group in settings.toolsets for group in operation.toolsets)
