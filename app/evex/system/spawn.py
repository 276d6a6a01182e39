"""Starts a process and feeds what it does to a protocol.

Uvloop's own way forks the whole interpreter, which costs ten times as much as running a small git command.
"""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from evex.system.process_tree import marking

_CHUNK_BYTES = 2**18


class Spawned:
    """Calls `on_data` with the number of a stream and its next bytes, and last with none."""

    def __init__(
        self,
        command: list[str],
        env: Mapping[str, str],
        cwd: Path | None,
        stdin: bytes,
        mark: int,
        on_data: Callable[[int, bytes], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = self._loop.create_future()
        self._on_data = on_data
        self._unsent = memoryview(stdin)
        with marking(mark, env) as marked_env:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                command, 0, stdin=pipe, stdout=pipe, stderr=pipe, env=marked_env, cwd=cwd, start_new_session=True
            )
        self._pipes = cast(list[IO[bytes]], [self._process.stdin, self._process.stdout, self._process.stderr])
        for number, stream in enumerate(self._pipes):
            if sys.platform == "win32":  # its event loop cannot watch these pipes
                threading.Thread(target=self._pump, args=(number,), daemon=True).start()
            else:
                os.set_blocking(stream.fileno(), False)
                (self._loop.add_reader if number else self._loop.add_writer)(stream.fileno(), self._serve, number)
        threading.Thread(target=self._reap, daemon=True).start()

    def kill_group(self) -> None:
        with suppress(OSError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        for number in range(3):
            self._close(number)

    def _serve(self, number: int) -> None:
        with suppress(BlockingIOError):
            if not self._move(number, self._on_data):
                self._close(number)

    def _pump(self, number: int) -> None:
        async def deliver(number: int, data: bytes) -> None:
            self._on_data(number, data)

        with self._pipes[number]:
            while self._move(number, lambda *got: asyncio.run_coroutine_threadsafe(deliver(*got), self._loop).result()):
                pass

    def _move(self, number: int, on_data: Callable[[int, bytes], None]) -> bool:
        """Move one chunk, and return whether there may be more."""
        descriptor = self._pipes[number].fileno()
        if number:
            on_data(number, data := os.read(descriptor, _CHUNK_BYTES))
            return bool(data)
        try:
            self._unsent = self._unsent[os.write(descriptor, self._unsent[:_CHUNK_BYTES]) :]
        except BlockingIOError:
            return True
        except OSError:
            return False  # the program did not want the rest
        return bool(self._unsent)

    def _close(self, number: int) -> None:
        stream = self._pipes[number]
        if sys.platform != "win32" and not stream.closed:
            (self._loop.remove_reader if number else self._loop.remove_writer)(stream.fileno())
            stream.close()

    def _reap(self) -> None:
        self._loop.call_soon_threadsafe(self.exited.set_result, self._process.wait())
