"""The files through which a shim and a daemon meet."""

import os
import socket

from mcp_bridge.config import ConfigSource
from mcp_bridge.errors import EvexError

_MAX_SOCKET_PATH_BYTES = 100


class Address:
    """`state_dir` is None without the local path, and then only capability holders are served.

    There are two keys, so that whoever is given only the socket's folder cannot act as the user.
    """

    def __init__(self, state_dir: str | None, socket_path: str | None) -> None:
        self.state_dir = state_dir
        self.socket = socket_path or f"{state_dir}/bridge.sock"
        self.holder_key = f"{self.socket}.key"
        self.host_key = f"{state_dir}/host.key" if state_dir else None
        self.lock = f"{state_dir}/daemon.lock" if state_dir else f"{self.socket}.lock"
        self.log = f"{state_dir}/daemon.log"

    def connect(self) -> socket.socket:
        return self._open("connect")

    def bind(self) -> socket.socket:
        return self._open("bind")

    def try_lock(self) -> int | None:
        """The right to be the daemon, if nobody has it. It lasts as long as any process holds the descriptor."""
        try:
            os.makedirs(os.path.dirname(self.lock), mode=0o700, exist_ok=True)
            lock = os.open(self.lock, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise EvexError(
                "STATE_UNAVAILABLE",
                f"Cannot write {self.lock}: {error.strerror}. Point stateDir or server.socket at a folder of your own.",
            ) from None
        from mcp_bridge.locking import take  # most shims find a daemon, and never need it

        if not take(lock):
            os.close(lock)
            return None
        os.ftruncate(lock, 0)
        return lock

    def owner(self) -> str:
        """How the holder of the lock describes itself."""
        try:
            with open(self.lock) as lock:
                return lock.read()
        except OSError:
            return ""

    def _open(self, verb: str) -> socket.socket:
        end = socket.socket(socket.AF_UNIX)
        try:
            if len(os.fsencode(self.socket)) <= _MAX_SOCKET_PATH_BYTES:
                getattr(end, verb)(self.socket)
            else:  # the system limits the path that it is given, not how deep the socket lies
                from contextlib import chdir

                with chdir(os.path.dirname(self.socket)):
                    getattr(end, verb)(os.path.basename(self.socket))
        except OSError:
            end.close()
            raise
        return end


def locate(source: ConfigSource) -> Address:
    values = source.read()
    server = values.get("server")
    local = os.environ.get("EVEX_ALLOWED_ROOTS") or values.get("allowedRoots")
    state_dir = _path("stateDir", os.environ.get("EVEX_STATE_DIR") or values.get("stateDir", "~/.agent-bridge"))
    named = os.environ.get("EVEX_SERVER__SOCKET") or (server.get("socket") if isinstance(server, dict) else None)
    if not (local or named):
        raise not_configured(source)
    return Address(state_dir if local else None, _path("server.socket", named) if named else None)


def not_configured(source: ConfigSource) -> EvexError:
    missing = f"{source.file} has no allowedRoots" if source.file else "There is no config file"
    return EvexError(
        "NOT_CONFIGURED",
        f"{missing}, so local agents are off. Run `evex setup --root DIR`. "
        "To act as the holder of a capability, set EVEX_CAPABILITY and EVEX_SERVER__SOCKET instead.",
    )


def _path(key: str, value: object) -> str:
    if not (isinstance(value, str) and "\0" not in value and os.path.isabs(path := os.path.expanduser(value))):
        raise EvexError("CONFIG_INVALID", f"{key} is not an absolute path. Start it with / or ~.")
    return os.path.realpath(path)
