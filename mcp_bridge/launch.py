"""Starts the daemon."""

import os
import subprocess
import sys

from mcp_bridge.address import Address
from mcp_bridge.config import Source
from mcp_bridge.errors import Fault

MAX_LOG_BYTES = 5 * 2**20
STDIO = "evex serve --stdio"


def serve_command(python: str, config: str | os.PathLike[str] | None, lock: int | None, background: bool) -> list[str]:
    """The lock is handed down, never released and taken again, so that no second daemon can slip in between."""
    argv = [python, "-P", "-m", "evex", "serve"]
    argv += ["--config", os.fspath(config)] if config else []
    argv += ["--lock", str(lock)] if lock is not None else []
    return [*argv, "--background"] if background else argv


class Launch:
    """One attempt. Of many shims that make one at once, only the one that gets the lock starts a process."""

    def __init__(self, source: Source, address: Address) -> None:
        self._source = source
        self._address = address
        self._log_start: int | None = None

    def advance(self) -> None:
        """Call this for as long as nothing listens."""
        if (lock := self._address.try_lock()) is None:
            if (owner := self._address.owner()).startswith(STDIO):
                raise Fault("ALREADY_RUNNING", f"{owner} owns {self._address.state_dir}. Use another stateDir.")
            return
        try:
            if self._log_start is not None:  # the lock is free again, so our daemon has died
                raise self._last_words(self._log_start)
            self._spawn(lock)
        finally:
            os.close(lock)

    def _spawn(self, lock: int) -> None:
        path = self._address.log
        # The daemon serves every host, so it takes neither this one's capability nor its modules.
        env = {name: text for name, text in os.environ.items() if not name.startswith(("PYTHON", "EVEX_CAPABILITY"))}
        try:
            if os.path.exists(path) and os.path.getsize(path) > MAX_LOG_BYTES:
                os.replace(path, f"{path}.1")
            with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as log:
                self._log_start = log.tell()
                subprocess.run(
                    serve_command(sys.executable, self._source.file, lock, background=True),
                    env=env,
                    cwd="/",
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock],
                    start_new_session=True,
                    preexec_fn=_leave_the_family,
                )
        except OSError as error:
            raise Fault("DAEMON_START_FAILED", f"Cannot start the daemon: {error}. Run `evex doctor`.") from None

    def _last_words(self, start: int) -> Fault:
        with open(self._address.log, errors="replace") as log:
            log.seek(start)
            last = log.read().strip().rpartition("\n")[2][:2000]
        code, _, message = last.removeprefix("evex: ").partition(": ")
        if last.startswith("evex: "):
            return Fault(code, message)
        return Fault("DAEMON_START_FAILED", f"The daemon ended as it started: {last} (see {self._address.log}).")


def _leave_the_family() -> None:
    """A host that ends may kill all its descendants, and turns must outlive it."""
    if os.fork():
        os._exit(0)
