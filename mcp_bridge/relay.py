"""Carries messages between a host's pipes and the daemon."""

import os
import select
import signal
import sys
import time

from mcp_bridge import Json
from mcp_bridge.channel import Channel
from mcp_bridge.errors import EvexError
from mcp_bridge.framing import READ_BYTES, BadFrame, Framing, RequestId, dump, intact, notification, parse, refusal
from mcp_bridge.link import Dialer
from mcp_bridge.outlet import LAST_READ_SEC, Outlet, pause_after
from mcp_bridge.standin import StandIn

_STDIN, _STDOUT = 0, 1
_LINGER_SEC = 2


class Relay:
    def __init__(self, dialer: Dialer) -> None:
        self._framing = Framing(detect=True)
        self._channel = Channel(dialer, self._write, self._unreached)
        self._stand_in = None if dialer.capability else StandIn()  # a holder is a program, and is told outright
        self._faulted = False
        self._outlet = Outlet(_STDOUT)
        self._unread: dict[RequestId, int] = {}  # where each answer that needs a receipt ends in the stream
        self._answered_at = 0.0

    def run(self) -> int:
        """Serve until the host leaves, and return the exit code."""
        # Hosts take their leave in three ways: these two, and closing stdin.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.default_int_handler)
        try:
            self._relay()
            self._linger()
        except (KeyboardInterrupt, BrokenPipeError):
            pass
        except ConnectionResetError:  # a socket that was closed with answers in it
            self._outlet.abandoned = True
        failed = self._faulted and not self._channel.link
        try:  # noqa: SIM105 (importing contextlib would slow the start)
            self._part()
        except (KeyboardInterrupt, ConnectionError):
            pass
        return int(failed)

    def _relay(self) -> None:
        while True:
            self._confirm_read()
            link = self._channel.link
            pause = pause_after(time.monotonic() - self._answered_at) if self._unread else None
            ready, _, _ = select.select([link.socket.fileno(), _STDIN] if link else [_STDIN], [], [], pause)
            self._confirm_read()  # again, since either step below may wait for a new daemon
            # The daemon first: a request must not be written to a connection that is known to be dead.
            if link and link is self._channel.link and link.socket.fileno() in ready:
                self._channel.receive()
            elif _STDIN in ready:
                if not (data := os.read(_STDIN, READ_BYTES)):
                    return
                for frame in self._framing.feed(data):
                    self._forward(frame)

    def _confirm_read(self) -> None:
        position = self._outlet.read_so_far() if self._unread else 0
        for request_id in [request_id for request_id, end in self._unread.items() if end <= position]:
            del self._unread[request_id]
            self._channel.confirm(request_id)

    def _part(self) -> None:
        """A host may close stdin first and read afterwards, or be dead."""
        since = time.monotonic()
        self._confirm_read()
        while self._unread and not self._outlet.abandoned and time.monotonic() - since < LAST_READ_SEC:
            time.sleep(pause_after(time.monotonic() - since))
            self._confirm_read()
        self._channel.close(all_read=self._outlet.read_so_far() == self._outlet.written)

    def _linger(self) -> None:
        """A script may close stdin straight after its last request."""
        while self._channel.pending and (link := self._channel.link):
            if not select.select([link.socket], [], [], _LINGER_SEC)[0]:
                return
            self._channel.receive()

    def _forward(self, frame: bytes | BadFrame) -> None:
        try:
            message = parse(frame := intact(frame))
        except BadFrame as bad:
            self._write(reply := bad.reply(), dump(reply))
        else:
            self._channel.send(message, frame.replace(b"\n", b" "))  # in valid JSON a newline is only white space
            if self._channel.link and self._stand_in and self._stand_in.on_duty:
                self._stand_in.on_duty = False
                self._write(changed := notification("notifications/tools/list_changed"), dump(changed))

    def _write(self, message: Json, frame: bytes) -> None:
        if self._unread:
            self._outlet.read_so_far()  # a socket tells only whether all is read, so look before adding to it
        self._outlet.write(self._framing.encode(frame))
        if "method" not in message and self._channel.awaits_reading(message["id"]):
            self._unread[message["id"]], self._answered_at = self._outlet.written, time.monotonic()

    def _unreached(self, request: Json, fault: EvexError) -> Json:
        self._faulted = True
        print(f"agent-bridge: {fault}", file=sys.stderr, flush=True)
        return self._stand_in.answer(request, fault) if self._stand_in else refusal(request, fault)
