"""Carries messages between a host's pipes and the daemon."""

import os
import select
import signal
import sys

from mcp_bridge import Json
from mcp_bridge.channel import Channel
from mcp_bridge.errors import EvexError
from mcp_bridge.framing import READ_BYTES, BadFrame, Framing, dump, intact, notification, parse, refusal
from mcp_bridge.link import Dialer
from mcp_bridge.standin import StandIn

_STDIN, _STDOUT = 0, 1
_LINGER_SEC = 2


class Relay:
    def __init__(self, dialer: Dialer) -> None:
        self._framing = Framing(detect=True)
        self._channel = Channel(dialer, self._write, self._unreached)
        self._stand_in = None if dialer.capability else StandIn()  # a holder is a program, and is told outright
        self._faulted = False

    def run(self) -> int:
        """Serve until the host leaves, and return the exit code."""
        # Hosts take their leave in three ways: these two, and closing stdin.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.default_int_handler)
        try:
            self._relay()
            if not self._channel.pending:
                self._channel.say_goodbye()
            self._linger()
        except KeyboardInterrupt:
            self._channel.say_goodbye()
        except BrokenPipeError:
            pass
        return int(self._faulted and not self._channel.link)

    def _relay(self) -> None:
        while True:
            link = self._channel.link
            ready, _, _ = select.select([link.socket.fileno(), _STDIN] if link else [_STDIN], [], [])
            # The daemon first: a request must not be written to a connection that is known to be dead.
            if link and link.socket.fileno() in ready:
                self._channel.receive()
            elif data := os.read(_STDIN, READ_BYTES):
                for frame in self._framing.feed(data):
                    self._forward(frame)
            else:
                return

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
        rest = memoryview(self._framing.encode(frame))
        while rest:
            try:
                rest = rest[os.write(_STDOUT, rest) :]
            except BlockingIOError:  # some hosts hand over a non-blocking pipe
                select.select([], [_STDOUT], [])

    def _unreached(self, request: Json, fault: EvexError) -> Json:
        self._faulted = True
        print(f"agent-bridge: {fault}", file=sys.stderr, flush=True)
        return self._stand_in.answer(request, fault) if self._stand_in else refusal(request, fault)
