"""The variables that Codex and Gemini CLI load from a `.env` file of their user's. All of this blocks."""

from io import StringIO
from pathlib import Path

from dotenv import dotenv_values

from evex.agents.instructions import text_of
from evex.agents.variables import codex_folder, gemini_folder


def saved_for_codex() -> dict[str, str]:
    """They win over those that it is started with. It passes over its own, and the PATH is ours to choose."""
    saved = _read(codex_folder() / ".env")
    return {name: value for name, value in saved.items() if name != "PATH" and not name.upper().startswith("CODEX_")}


def exempt_for_gemini() -> dict[str, str]:
    """The hosts that need no proxy. It would not load them over the list that we give it."""
    saved = _read(gemini_folder() / ".env") or _read(gemini_folder().with_name(".env"))
    return {name: value for name, value in saved.items() if name.upper() == "NO_PROXY"}


def _read(file: Path) -> dict[str, str]:
    values = dotenv_values(stream=StringIO(text_of(file)))
    return {name: value for name, value in values.items() if value is not None}
