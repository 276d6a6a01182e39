"""Lays out a prompt, in which what an agent wrote stays material."""

from evex.core.sizes import fitting_start


def quote(text: str, max_bytes: int | None = None) -> str:
    """Mark each line, so that none can pass for a heading or an instruction of the prompt's own."""
    return "\n".join(f"> {line}" for line in (cut(text, max_bytes) if max_bytes else text).splitlines())


def cut(text: str, max_bytes: int) -> str:
    start = fitting_start(text, max_bytes)
    return text if start == text else f"{start} [cut]"


def section(heading: str, *parts: str) -> str:
    return f"# {heading}\n\n{sections(*parts)}" if any(parts) else ""


def sections(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
