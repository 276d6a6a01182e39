"""The process supervisor. Every child process starts here, without a shell, and is reaped here."""

import asyncio
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from evex.core.errors import EvexError
from evex.system.clock import awake_timeout
from evex.system.launchers import BATCH_SUFFIXES, unwrap_launcher
from evex.system.process_tree import end_marked, new_mark
from evex.system.spawn import Spawned

STOP_GRACE_SEC = 3  # for a program that is asked to stop
LEFTOVER_GRACE_SEC = 0.5  # for what it left behind when it exited

T = TypeVar("T")
Sink = Callable[[bytes], None]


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
    keep_end: bool = False,
) -> Completed:
    """Run a program to its end or its time-out, and keep the first, or the last, `max_bytes` of each stream."""
    stdout, stderr = Capture(max_bytes, keep_end=keep_end), Capture(max_bytes, keep_end=keep_end)
    child = _Child(stdout.add, stderr.add, new_mark())
    returncode, timed_out = await child.supervise(argv, env, cwd, stdin, timeout_sec=timeout_sec, sweep=False)
    return Completed(
        returncode=returncode,
        stdout=bytes(stdout.kept),
        stderr=bytes(stderr.kept),
        timed_out=timed_out,
        truncated=stdout.truncated or stderr.truncated,
    )


async def stream(
    argv: Sequence[str | Path],
    *,
    env: Mapping[str, str],
    cwd: Path,
    stdin: bytes,
    mark: int,
    on_line: Sink,
    on_stderr: Sink,
    max_line_bytes: int,
) -> int:
    """Run a program, and pass on each line of its output as it comes.

    An error from `on_line` stops the program and is raised. However this ends, nothing with the mark is left running.
    """
    lines = _Lines(on_line, max_line_bytes)
    child = _Child(lines.add, on_stderr, mark)
    returncode, _ = await child.supervise(argv, env, cwd, stdin, timeout_sec=None, sweep=True)
    lines.add(b"\n")
    return returncode


class Capture:
    """The start or the end of a stream."""

    def __init__(self, max_bytes: int, *, keep_end: bool) -> None:
        self.kept = bytearray()
        self.truncated = False
        self._max_bytes = max_bytes
        self._excess = slice(-max_bytes) if keep_end else slice(max_bytes, None)

    def add(self, data: bytes) -> None:
        self.kept += data
        self.truncated |= len(self.kept) > self._max_bytes
        del self.kept[self._excess]


class _Lines:
    def __init__(self, on_line: Sink, max_bytes: int) -> None:
        self._line = bytearray()
        self._on_line = on_line
        self._max_bytes = max_bytes

    def add(self, data: bytes) -> None:
        for number, piece in enumerate(data.split(b"\n")):
            if number and self._line:
                self._on_line(bytes(self._line))
                self._line.clear()
            self._line += piece
            if len(self._line) > self._max_bytes:
                raise output_too_large(self._max_bytes)


def output_too_large(max_bytes: int) -> EvexError:
    return EvexError(
        "OUTPUT_TOO_LARGE",
        f"The agent printed over {max_bytes} bytes in one piece. Ask for less, or raise limits.maxOutputBytes.",
    )


class _Child:
    """Tells the exit from the end of the output, which a descendant can hold open for ever."""

    def __init__(self, stdout: Sink, stderr: Sink, mark: int) -> None:
        loop = asyncio.get_running_loop()
        self._drained: asyncio.Future[None] = loop.create_future()
        self._fault: asyncio.Future[Exception] = loop.create_future()
        self._sinks = {1: stdout, 2: stderr}
        self._mark = mark

    async def supervise(
        self,
        argv: Sequence[str | Path],
        env: Mapping[str, str],
        cwd: Path | None,
        stdin: bytes,
        *,
        timeout_sec: float | None,
        sweep: bool,
    ) -> tuple[int, bool]:
        """Return the exit code and whether it timed out. Without `sweep`, a clean exit skips the search for strays."""
        command = list(map(str, argv))
        if sys.platform == "win32":
            command[:1] = await asyncio.to_thread(_without_batch_file, command[0], env)
        spawned = Spawned(command, env, cwd, stdin, self._mark, self._receive)
        ends: list[asyncio.Future[Any]] = [spawned.exited, self._fault]
        timed_out = False
        try:
            async with awake_timeout(timeout_sec):
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        except TimeoutError:
            timed_out = not spawned.exited.done()
        finally:
            await despite_cancellation(asyncio.ensure_future(self._finish(spawned, sweep)))
        if self._fault.done():
            raise self._fault.result()
        return spawned.exited.result(), timed_out

    async def _finish(self, spawned: Spawned, sweep: bool) -> None:
        if not spawned.exited.done():
            await end_marked([self._mark], STOP_GRACE_SEC)
        elif sweep or not await self._wait_drained(0.1):
            await end_marked([self._mark], LEFTOVER_GRACE_SEC)
        spawned.kill_group()
        await spawned.exited
        await self._wait_drained(1)
        spawned.close()

    async def _wait_drained(self, seconds: float) -> bool:
        if not self._drained.done():
            await asyncio.wait([self._drained], timeout=seconds)
        return self._drained.done()

    def _receive(self, number: int, data: bytes) -> None:
        if not data:
            del self._sinks[number]
            if not self._sinks:
                self._drained.set_result(None)
        elif not self._fault.done():
            try:
                self._sinks[number](data)
            except Exception as error:
                self._fault.set_result(error)


async def despite_cancellation(work: asyncio.Future[T]) -> T:
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
    result = work.result()
    if cancelled:
        raise cancelled
    return result


def _without_batch_file(program: str, env: Mapping[str, str]) -> list[str]:
    path = Path(shutil.which(program, path=env.get("PATH")) or program)
    if path.suffix.lower() not in BATCH_SUFFIXES:
        return [str(path)]
    node = shutil.which("node.exe", path=os.pathsep.join([str(path.parent), env.get("PATH", "")])) or "node.exe"
    return unwrap_launcher(PureWindowsPath(path), path.read_text(errors="replace"), node)
