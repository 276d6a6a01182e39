"""One authenticated connection to the daemon."""

import os
import socket
import sys
import time

from mcp_bridge import Json, handshake
from mcp_bridge.address import Address, locate, not_configured
from mcp_bridge.config import ConfigSource
from mcp_bridge.errors import EvexError
from mcp_bridge.framing import READ_BYTES, BadFrame, Framing, dump, intact, parse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from mcp_bridge.launch import Launcher

CONNECT_SEC = 45  # below the shortest time-out that a host is known to have


class Link:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._framing = Framing()

    def send(self, frame: bytes) -> None:
        # A large frame is not copied for the sake of its newline.
        for part in (frame, b"\n") if len(frame) > READ_BYTES else (frame + b"\n",):
            self.socket.sendall(part)

    def receive(self) -> list[bytes | BadFrame]:
        """Wait for more bytes and return the frames that they complete."""
        if not (data := self.socket.recv(READ_BYTES)):
            raise ConnectionResetError
        return self._framing.feed(data)

    def exchange(self, message: Json) -> Json:
        """One step of the handshake."""
        self.send(dump(message))
        while not (frames := self.receive()):
            pass
        reply = parse(intact(frames[0]))
        if isinstance(error := reply.get("error"), dict):
            raise EvexError(str(error.get("code")), str(error.get("message")))
        return reply


class Dialer:
    """Connects as one caller, as often as it takes, and starts the daemon if none runs."""

    def __init__(self, config: str | os.PathLike[str] | None, *, start: bool = True, **traits: bool) -> None:
        self._config = config
        self._start = start
        self._launcher: Launcher | None = None
        self._state_dir: str | None = None
        self.capability = os.environ.get("EVEX_CAPABILITY", "").strip()
        self._introduction: Json = {"connection_id": os.urandom(16).hex(), "receipts": True, **traits}
        # Said only until the first connection: a shim from before an upgrade must not bring the old release back.
        self._release: Json = {"build": handshake.build(), "python": sys.executable}

    def connect(self) -> Link:
        source = ConfigSource(self._config)
        address = locate(source)
        self._state_dir = address.state_dir
        if not (key_file := address.holder_key if self.capability else address.host_key):
            raise not_configured(source)
        deadline = time.monotonic() + CONNECT_SEC
        while time.monotonic() < deadline:
            try:
                return self._shake_hands(address, key_file, source)
            except (ConnectionResetError, BrokenPipeError):
                pass  # the daemon is making way for another
            except (FileNotFoundError, ConnectionRefusedError):
                if not (self._start and address.state_dir):
                    raise EvexError(
                        "DAEMON_NOT_RUNNING", f"Nothing listens on {address.socket}. Start `evex serve` and try again."
                    ) from None
                from mcp_bridge.launch import Launcher

                self._launcher = self._launcher or Launcher()
                self._launcher.advance(source, address)
            except TimeoutError:
                break
            except OSError as error:
                raise EvexError(
                    "SOCKET_UNAVAILABLE",
                    f"Cannot use {error.filename or address.socket}: {error.strerror or error}. "
                    "Only the user who runs EVEX can, and not from inside an agent's sandbox.",
                ) from None
            time.sleep(0.01)
        raise EvexError(
            "DAEMON_UNRESPONSIVE",
            f"{address.owner() or 'The daemon'} did not answer in {CONNECT_SEC} s. See its log, or end that process.",
        )

    def leave_receipts(self, receipts: list[Json]) -> None:
        """Put them where the next daemon finds them even if this process is killed, in place of any earlier ones."""
        if not self._state_dir:
            return
        folder = os.path.join(self._state_dir, handshake.LEFT_RECEIPTS)
        file = os.path.join(folder, f"{self._introduction['connection_id']}.json")
        events = [event for receipt in receipts for event in receipt["events"]]
        try:
            if not events:
                os.unlink(file)
                return
            os.makedirs(folder, exist_ok=True)
            with open(f"{file}.new", "wb") as draft:
                draft.write(dump({**self._introduction, "pid": os.getpid(), "events": events}))
            os.replace(draft.name, file)
        except OSError:
            pass  # the daemon has taken the file, or there is no room: they are handed over on connecting too

    def _shake_hands(self, address: Address, key_file: str, source: ConfigSource) -> Link:
        link, self._launcher = Link(address.connect()), None
        try:
            link.socket.settimeout(CONNECT_SEC)
            hello = handshake.hello(handshake.HOLDER if self.capability else source.identity)
            challenge = link.exchange(hello)
            with open(key_file, "rb") as key:
                if os.fstat(key.fileno()).st_uid != os.getuid():
                    raise EvexError("WRONG_USER", f"{key_file} belongs to another user. Run as the user who runs EVEX.")
                proof = handshake.answer(key.read().strip(), hello, challenge)
            link.exchange({**proof, **self._introduction, **self._tokens()})
            link.socket.settimeout(None)
        except BaseException:
            link.socket.close()
            raise
        self._release = {}
        return link

    def _tokens(self) -> Json:
        if self.capability:
            return {"capability": self.capability}
        try:
            cwd = os.getcwd()
        except FileNotFoundError:
            cwd = "/"
        # Variables can narrow the settings, so the daemon must not have been started without them.
        variables = {name: text for name, text in os.environ.items() if name.startswith(("EVEX_", "AGENT_BRIDGE_"))}
        return {"cwd": cwd, "variables": variables, **self._release}
