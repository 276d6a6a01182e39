"""Kinds of argument that several tools take."""

from typing import Annotated, Any

from pydantic import StringConstraints, WithJsonSchema

from evex.core.model import STRING

# Hosts put every schema in every prompt, so limits are enforced but not listed.
INTEGER = WithJsonSchema({"type": "integer"})
OBJECTS = WithJsonSchema({"type": "array", "items": {"type": "object"}})


def trimmed(max_chars: int) -> Any:
    return StringConstraints(strip_whitespace=True, min_length=1, max_length=max_chars)


Name = Annotated[str, trimmed(200), STRING]
Prose = Annotated[str, trimmed(100_000), STRING]
Folder = Annotated[str, StringConstraints(max_length=4096, pattern=r"^[^\x00]*$"), STRING]
