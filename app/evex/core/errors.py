from pydantic import ValidationError


class EvexError(Exception):
    """A refusal or failure that the caller can act on.

    The message says what was refused, why, and what to do next: its reader is usually a model.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
        self.message = message

    def as_json(self) -> dict[str, str]:
        return {"code": self.code, "message": self.message}


def describe_faults(error: ValidationError) -> str:
    """Name each faulty key and its fault. The values stay out, because one may be a secret."""
    faults = []
    for fault in error.errors(include_input=False)[:10]:
        key = ".".join(map(str, fault["loc"]))
        problem = fault["msg"].removeprefix("Value error, ")
        faults.append(f"{key}: {problem}" if key else problem)
    return "; ".join(faults)


class Unavailable(EvexError):
    """A fault that passes, such as a server that is down or full. The work is kept and tried again."""


class Unsaved(Unavailable):
    """The recipient has the message, but would lose it in a crash. Our copy is kept until that has changed."""
