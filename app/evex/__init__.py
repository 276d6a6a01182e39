"""EVEX lets one coding agent hand work to others, safely, and be sure of hearing back."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evex.core.capabilities import main_capability_token
    from evex.http.app import create_app

__all__ = ["create_app", "main_capability_token"]

# Loaded on first use: the web stack takes half a second to import, and most commands do not need it.
_HOMES = {"create_app": "evex.http.app", "main_capability_token": "evex.core.capabilities"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'evex' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
