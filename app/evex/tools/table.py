"""The one table of tools: who sees which, and how a call is checked."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from evex.core.capabilities import Capability
from evex.core.errors import EvexError
from evex.core.model import Json, Model
from evex.settings import CurrentSettings
from evex.tools.arguments import as_meant
from evex.tools.caller import Call, Caller
from evex.tools.schema import compact_schema

A = TypeVar("A", bound=Model)


class NoArguments(Model):
    pass


@dataclass(frozen=True, kw_only=True)
class Tool(Generic[A]):
    name: str
    description: str
    arguments: type[A]
    handler: Callable[[Call, A], Awaitable[Json]]
    toolset: str | tuple[str, ...] | None  # the groups in which a local host finds it; None keeps it from them
    read_only: bool = False
    remote: bool = False  # offered only while a remote agent is on
    remote_arguments: Collection[str] = ()  # listed only then
    takes_checks: bool = False  # its description then names the caller's

    @cached_property
    def input_schema(self) -> Json:
        return compact_schema(self.arguments)


class ToolTable:
    def __init__(
        self,
        tools: Iterable[Tool[Any]],
        settings: CurrentSettings,
        check_names: Callable[[Caller], Awaitable[str]] | None = None,
    ) -> None:
        self.by_name = {tool.name: tool for tool in tools}
        self._settings = settings
        self._check_names = check_names

    def visible_to(self, caller: Caller) -> list[Tool[Any]]:
        return [tool for tool in self.by_name.values() if self._may_call(caller, tool)]

    async def descriptions_for(self, caller: Caller) -> dict[str, str]:
        tools = self.visible_to(caller)
        checks = await self._check_names(caller) if self._check_names and any(t.takes_checks for t in tools) else ""
        return {t.name: f"{t.description} {checks}".rstrip() if t.takes_checks else t.description for t in tools}

    def schema_of(self, tool: Tool[Any]) -> Json:
        schema = tool.input_schema
        if not tool.remote_arguments or self._settings().agents.manus.enabled:
            return schema
        listed = {name: each for name, each in schema["properties"].items() if name not in tool.remote_arguments}
        return {**schema, "properties": listed}

    async def call(self, name: str, arguments: Json, call: Call) -> Json:
        tool = self.by_name.get(name)
        if tool is None or not self._may_call(call.caller, tool):
            offered = ", ".join(tool.name for tool in self.visible_to(call.caller)) or "none"
            raise EvexError("TOOL_NOT_ALLOWED", f"You have no tool named {name[:100]!r}. Yours are: {offered}.")
        if isinstance(call.caller, Capability) or self._settings().policy.above_host_sandbox:
            call = replace(call, ceiling="full-access")  # a capability says for itself what its holder may pass on
        return await tool.handler(call, tool.arguments.parse(as_meant(arguments, tool.input_schema)))

    def _may_call(self, caller: Caller, tool: Tool[Any]) -> bool:
        if isinstance(caller, Capability):
            return tool.name in caller.actions
        settings = self._settings()
        if tool.remote and not settings.agents.manus.enabled:
            return False
        groups = tool.toolset if isinstance(tool.toolset, tuple) else (tool.toolset,)
        return bool(settings.allowed_roots) and any(group in settings.toolsets for group in groups)
