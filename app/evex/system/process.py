"""The process supervisor. Every child process starts here, without a shell, and is reaped here."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Completed:
    returncode: int
    stdout: bytes
    stderr: bytes
    timed_out: bool = False
    truncated: bool = False


async def run(
    argv: Sequence[str | Path],
    *,
    env: Mapping[str, str],
    cwd: Path | None = None,
    stdin: bytes = b"",
    timeout_sec: float,
    max_bytes: int = 16 * 2**20,
) -> Completed:
    """Run a program to its end and keep the first `max_bytes` of each stream."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *argv, env=env, cwd=cwd, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
    )
    stdout, stderr, timed_out = b"", b"", False
    try:
        stdout, stderr = await asyncio.wait_for(process.communicate(stdin), timeout_sec)
    except TimeoutError:
        timed_out = True
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        returncode = await process.wait()
    return Completed(
        returncode=returncode,
        stdout=stdout[:max_bytes],
        stderr=stderr[:max_bytes],
        timed_out=timed_out,
        truncated=max(len(stdout), len(stderr)) > max_bytes,
    )
