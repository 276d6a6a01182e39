"""What can be asked of EVEX, and by whom."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Literal, TypeVar

from evex.core.capabilities import Capability
from evex.core.consent import Ask
from evex.core.grants import Main
from evex.core.host import Host
from evex.core.model import Json, Model
from evex.core.sandbox import Sandbox
from evex.core.schema import compact_schema

Audience = Literal["capability", "host", "operator", "person"]


@dataclass(frozen=True)
class Operator:
    """An `evex` command, asking for what no model may."""

    host: Host


class Person:
    """Signed in to the dashboard."""


Caller = Capability | Host | Operator | Person
_AUDIENCES: dict[type, Audience] = {Capability: "capability", Host: "host", Operator: "operator", Person: "person"}


def audience_of(caller: Caller) -> Audience:
    return _AUDIENCES[type(caller)]


async def _no_progress(message: str) -> None:
    """For a caller that listens to none."""


async def _nobody(topic: str, message: str) -> None:
    """For a caller that has no person to ask."""


@dataclass(frozen=True, kw_only=True)
class Call:
    caller: Caller
    progress: Callable[[str], Awaitable[None]] = _no_progress
    ask: Ask = _nobody
    ceiling: Sandbox = "full-access"  # the host's own sandbox, if it reports one
    resolved: Main | None = None  # by the table, before any handler runs

    @property
    def main(self) -> Main:
        assert self.resolved, "only a person, and a Child that reports, are no Main"
        return self.resolved

    @property
    def host(self) -> Host:
        assert isinstance(self.caller, Host), "the operation's audience has others than hosts"
        return self.caller

    @property
    def capability(self) -> Capability:
        assert isinstance(self.caller, Capability), "the operation's audience has others than capabilities"
        return self.caller


A = TypeVar("A", bound=Model)


class NoArguments(Model):
    pass


@dataclass(frozen=True, kw_only=True)
class Operation(Generic[A]):
    name: str
    handler: Callable[[Call, A], Awaitable[Json]]
    arguments: type[A]
    audience: tuple[Audience, ...] = ("host",)  # for hosts and capabilities it is an MCP tool
    description: str = ""
    toolsets: Collection[str] = ()  # the groups in which a host finds it
    stops_work: bool = False  # so that, like one that only reads, it is served while the config is broken
    read_only: bool = False
    remote: bool = False  # offered only while a remote agent is on
    remote_arguments: Collection[str] = ()  # listed only then
    takes_checks: bool = False  # its description then names the caller's

    @cached_property
    def input_schema(self) -> Json:
        return compact_schema(self.arguments)
