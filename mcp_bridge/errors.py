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
