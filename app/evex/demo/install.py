"""Installs OpenHands apart from EVEX: it needs a newer Python and an older `mcp` than we do."""

import os
import subprocess
import sys
from pathlib import Path

from evex.core.errors import EvexError

# The server takes any SDK, and starts only with that of its own release.
# With cryptography 51 the server rejects three cipher keys in four.
PACKAGES = ("openhands-agent-server==1.58.2", "openhands-sdk==1.58.2", "openhands-tools==1.58.2", "cryptography<51")


def install_openhands(cache: Path) -> Path:
    """Return a Python that has the agent server, installing it under `cache` the first time."""
    uv, venv = cache / "uv/bin/uv", cache / "openhands"
    receipt, wanted = venv / "installed", " ".join(PACKAGES)
    if not (receipt.exists() and receipt.read_text() == wanted):
        if not uv.exists():
            _run(sys.executable, "-m", "venv", cache / "uv")
            _run(cache / "uv/bin/pip", "install", "--quiet", "uv")
        _run(uv, "venv", "--quiet", "--no-project", "--clear", "--python", ">=3.12,<3.14", venv)
        _run(uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", venv, *PACKAGES)
        receipt.write_text(wanted)
    return venv / "bin/python"


def _run(*argv: str | Path) -> None:
    # uv cannot see the Pythons that pyenv holds but has not activated.
    inactive = sorted(Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser().glob("versions/3.1[23]*/bin"))
    path = os.pathsep.join([*map(str, inactive), os.environ.get("PATH", os.defpath)])
    # Not in the caller's directory, from which Python would import and uv would read its config.
    done = subprocess.run(argv, cwd="/", env={**os.environ, "PATH": path}, capture_output=True, text=True)
    if done.returncode:
        raise EvexError(
            "INSTALL_FAILED",
            f"Could not install OpenHands, which needs Python 3.12 or 3.13 and the package index:\n{done.stderr}",
        )


if __name__ == "__main__":
    install_openhands(Path(sys.argv[1]).resolve())
