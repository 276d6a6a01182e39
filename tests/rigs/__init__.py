"""The real programs that the tests run, and the means to wait for them."""

import asyncio
import inspect
import sys
import time
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
TOOLS = (PROJECT / ".tools").resolve()
BIN = Path(sys.executable).parent  # holds `evex` and `agent-bridge`


async def until(condition, timeout=90):
    """Return the first truthy value of `condition`, which may be async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        await asyncio.sleep(0.05)
