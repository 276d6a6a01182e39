"""What a caller may give a local turn besides its prompt."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, StringConstraints

from evex.core.errors import EvexError
from evex.core.model import STRING, STRINGS, Json, Model

_Names = Annotated[
    tuple[Annotated[str, StringConstraints(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")], ...],
    Field(max_length=16),
    STRINGS,
]
_Effort = Annotated[str, StringConstraints(pattern=r"^[a-z]{1,16}$"), STRING]


class Inputs(Model):
    reasoning_effort: _Effort | None = None
    add_dirs: _Names = ()
    images: _Names = ()
    mcp_servers: _Names = ()

    @property
    def inputs(self) -> "Inputs":
        """Without the fields of a subclass."""
        return Inputs(**self.given_inputs)

    @property
    def given_inputs(self) -> Json:
        return {name: value for name in Inputs.model_fields if (value := getattr(self, name))}

    @property
    def grants_access(self) -> bool:
        return bool(self.add_dirs or self.images or self.mcp_servers)

    def with_paths(self, change: Callable[[str], Path]) -> Self:
        paths = {name: tuple(str(change(path)) for path in getattr(self, name)) for name in ("add_dirs", "images")}
        return self.model_copy(update=paths)

    def require_within(self, granted: "Inputs") -> None:
        """Only a local host has the user's files and servers. Any other Main passes on what it was given."""
        for name in ("add_dirs", "images", "mcp_servers"):
            if more := [entry for entry in getattr(self, name) if entry not in getattr(granted, name)]:
                raise EvexError(
                    "INPUTS_DENIED",
                    f"You were not given {more[0][:200]!r}, so you cannot pass it on. "
                    f"In {name}, choose among {list(getattr(granted, name))}.",
                )
