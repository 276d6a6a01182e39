"""Starts the daemon."""

import os
import subprocess
import sys
import time
from contextlib import suppress

from mcp_bridge.address import Address
from mcp_bridge.config import ConfigSource
from mcp_bridge.errors import EvexError

MAX_LOG_BYTES = 5 * 2**20
RETRY_SEC = 1  # a host opens with several requests, and one failed start answers them all
STARTER_VARIABLE = "STARTED_BY_SHIM"  # its process id, by which the daemon finds the host
STDIO = "evex serve --stdio"


def serve_command(python: str, config: str | os.PathLike[str] | None, lock: int | None, background: bool) -> list[str]:
    """The lock is handed down, never released and taken again, so that no second daemon can slip in between."""
    argv = [python, "-P", "-m", "evex", "serve"]
    argv += ["--config", os.fspath(config)] if config else []
    argv += ["--lock", str(lock)] if lock is not None else []
    return [*argv, "--background"] if background else argv


class Launcher:
    """Of many shims that launch at once, only the one that gets the lock starts a process."""

    def __init__(self) -> None:
        self._log_start: int | None = None
        self._fault: EvexError | None = None
        self._retry_at = 0.0

    def advance(self, source: ConfigSource, address: Address) -> None:
        """Call this for as long as nothing listens."""
        if self._fault and time.monotonic() < self._retry_at:
            raise self._fault
        if (lock := address.try_lock()) is None:
            if (owner := address.owner()).startswith(STDIO):
                raise EvexError("ALREADY_RUNNING", f"{owner} owns {address.state_dir}. Use another stateDir.")
            return
        try:
            if self._log_start is not None:  # the lock is free again, so our daemon has died
                self._fault = _last_words(address.log, self._log_start)
                self._log_start, self._retry_at = None, time.monotonic() + RETRY_SEC
                raise self._fault
            self._log_start = _spawn(source, address.log, lock)
        finally:
            os.close(lock)


def _spawn(source: ConfigSource, log_path: str, lock: int) -> int:
    """Return where in the log the daemon's lines start."""
    # The daemon serves every host, so it takes neither this one's capability nor its modules.
    env = {name: text for name, text in os.environ.items() if not name.startswith(("PYTHON", "EVEX_CAPABILITY"))}
    try:
        if os.path.exists(log_path) and os.path.getsize(log_path) > MAX_LOG_BYTES:
            os.replace(log_path, f"{log_path}.1")
        with open(log_path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as log:
            start = log.tell()
            subprocess.run(
                serve_command(sys.executable, source.file, lock, background=True),
                env={**env, STARTER_VARIABLE: str(os.getpid())},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock],
                start_new_session=True,
                preexec_fn=_double_fork,
            )
    except OSError as error:
        raise EvexError("DAEMON_START_FAILED", f"Cannot start the daemon: {error}. Run `evex doctor`.") from None
    return start


def _last_words(log_path: str, start: int) -> EvexError:
    last = ""
    with suppress(OSError), open(log_path, errors="replace") as log:
        log.seek(start)
        last = log.read().strip().rpartition("\n")[2][:2000]
    code, _, message = last.removeprefix("evex: ").partition(": ")
    if last.startswith("evex: "):
        return EvexError(code, message)
    return EvexError("DAEMON_START_FAILED", f"The daemon ended as it started: {last} (see {log_path}).")


def _double_fork() -> None:
    """A host that ends may kill all its descendants, and turns must outlive it."""
    if os.fork():
        os._exit(0)
