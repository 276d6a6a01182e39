"""Holds a turn's inputs to the config's ceilings. All of this blocks."""

from pathlib import Path

from evex.agents.access import secret_paths
from evex.core.errors import EvexError
from evex.core.inputs import Inputs
from evex.settings import Settings
from evex.system.files import is_inside, real

_MAX_IMAGE_BYTES = 5 * 2**20  # what Anthropic's API takes
_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"WEBP": "webp"}


def checked_inputs(settings: Settings, inputs: Inputs) -> Inputs:
    """With their links resolved."""
    if not inputs.grants_access:
        return inputs
    inputs = inputs.with_paths(lambda name: _allowed(settings, name))
    if missing := [name for name in inputs.add_dirs if not Path(name).is_dir()]:
        raise EvexError("PATH_MISSING", f"{missing[0]} is not an existing directory. Correct add_dirs.")
    for name in inputs.images:
        read_image(Path(name))
    if unknown := [name for name in inputs.mcp_servers if name not in settings.policy.mcp_servers]:
        raise EvexError(
            "MCP_SERVER_UNKNOWN",
            f"No MCP server is named {unknown[0][:100]!r}. You may ask for: "
            f"{', '.join(settings.policy.mcp_servers) or 'none'}. The user can add one under policy.mcpServers.",
        )
    return inputs


def read_image(file: Path) -> tuple[str, bytes]:
    """Its format and its content."""
    if not file.is_file():
        raise EvexError("PATH_MISSING", f"{file} is not an existing file. Correct images.")
    with file.open("rb") as stream:
        content = stream.read(_MAX_IMAGE_BYTES + 1)
    start = content[8:] if content.startswith(b"RIFF") else content
    kind = next((kind for signature, kind in _SIGNATURES.items() if start.startswith(signature)), None)
    if not kind or len(content) > _MAX_IMAGE_BYTES:
        raise EvexError("IMAGE_UNUSABLE", f"{file} is no PNG, JPEG, GIF or WebP image of at most 5 MiB. Convert it.")
    return kind, content


def copy_image(image: Path, stem: Path) -> Path:
    """To where a CLI can read it, under a plain name."""
    kind, content = read_image(image)
    (copy := stem.with_suffix(f".{kind}")).write_bytes(content)
    return copy


def _allowed(settings: Settings, name: str) -> Path:
    path = real(Path(name))
    if is_inside(path, [*settings.allowed_roots, *settings.policy.readable]):
        if not is_inside(path, secret_paths(settings)):
            return path
        raise EvexError("PATH_DENIED", f"{name[:500]!r} holds keys, which no agent may read. Leave it out.")
    raise EvexError(
        "PATH_DENIED",
        f"{name[:500]!r} is outside the allowed roots. Copy it into one, or have the user add it to policy.readable.",
    )
