"""Stores the Manus key. It is never an argument, which other users and the shell's history would see."""

import sys
from getpass import getpass
from pathlib import Path

from evex.core.errors import EvexError
from evex.manus.rules.requests import KEY_FORM
from evex.settings.load import load_settings
from evex.system.files import write_durably


def store_manus_key(config: Path | None) -> Path:
    settings = load_settings(config)
    file = settings.agents.manus.key_file(settings.state_dir)
    typed = (
        getpass("Manus API key: ")
        if sys.stdin.isatty()
        else sys.stdin.buffer.read(2**16).decode("utf-8-sig", "replace")
    )
    if not KEY_FORM.fullmatch(key := typed.strip()):
        raise EvexError("INVALID_ARGUMENTS", "That is not an API key, which is one word of ASCII. Give the key alone.")
    try:
        settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_durably(file, key.encode())
    except OSError as error:
        raise EvexError(
            "STORAGE_FAILED", f"Cannot write {file}: {error.strerror}. Change agents.manus.credentialFile."
        ) from None
    return file
