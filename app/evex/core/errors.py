from typing import TYPE_CHECKING

from mcp_bridge.errors import EvexError as EvexError  # it lives in the shim, which may import nothing of ours

if TYPE_CHECKING:  # every command imports this module, and most need no pydantic
    from pydantic import ValidationError


def describe_faults(error: "ValidationError") -> str:
    """Name each faulty key and its fault. The values stay out, because one may be a secret."""
    faults = []
    for fault in error.errors(include_input=False)[:10]:
        key = ".".join(map(str, fault["loc"]))
        problem = fault["msg"].removeprefix("Value error, ")
        faults.append(f"{key}: {problem}" if key else problem)
    return "; ".join(faults)


class Unavailable(EvexError):
    """A fault that passes, such as a server that is down or full. The work is kept and tried again."""


class RequestFailed(Unavailable):
    """A server that is up failed on a request. That usually passes, but the request itself may be the cause."""


class NotDurableYet(Unavailable):
    """The recipient has the message, but would lose it in a crash. Our copy is kept until that has changed."""
