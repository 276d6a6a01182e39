"""An MCP conversation that outlasts the daemon at its other end.

Every request gets exactly one answer and runs at most once. A daemon that stops in good order says which requests it
had begun, and the rest go to its successor. After a crash nobody knows, so they all fail and none is sent again.
"""

from __future__ import annotations

import socket

from mcp_bridge import Json, handshake
from mcp_bridge.errors import EvexError
from mcp_bridge.framing import RequestId, cancelled_id, dump, is_id, notification, parse, refusal
from mcp_bridge.link import Dialer, Link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_REPLAY_ID = "evex/replay"
_ATTEMPTS = 3
_PARTING_SEC = 2
LOST = EvexError(
    "DAEMON_LOST",
    "EVEX stopped during this call, which may have begun its work and was not repeated. "
    "It starts again with your next call: look at `wait` or `list_sessions` before you ask for the same work.",
)


class Channel:
    """`deliver` gets each message for the host, parsed and as bytes. `unreached` answers if no daemon can."""

    def __init__(
        self,
        dialer: Dialer,
        deliver: Callable[[Json, bytes], None],
        unreached: Callable[[Json, EvexError], Json] = refusal,
    ) -> None:
        self.link: Link | None = None
        self.pending: dict[RequestId, tuple[Json, bytes]] = {}
        self._dialer = dialer
        self._deliver = deliver
        self._unreached = unreached
        self._initialize: Json | None = None
        # Each daemon numbers its questions from 1. The host sees numbers that never repeat, so that a late answer
        # to one daemon's question cannot pass for the answer to the next one's.
        self._questions: dict[RequestId, RequestId] = {}
        self._asked = 0
        self._receipts: dict[RequestId, Json] = {}  # that no daemon has noted yet
        self._left: list[Json] = []  # those of them that are on the disk

    def send(self, message: Json, frame: bytes) -> None:
        if "method" in message and "id" in message:
            self._request(message, frame)
        elif "method" in message:
            if (withdrawn := cancelled_id(message)) is not None:
                self.pending.pop(withdrawn, None)
                self._receipts.pop(withdrawn, None)
                self._leave_receipts()
            self._transmit(frame)
        elif is_id(message.get("id")) and message["id"] in self._questions:
            self._transmit(dump({**message, "id": self._questions.pop(message["id"])}))

    def receive(self) -> None:
        """Wait for the daemon to say something, and deal with it."""
        if not (link := self.link):
            return
        try:
            frames = link.receive()
        except OSError:
            self._disconnect(begun=list(self.pending))
            return
        for frame in frames:
            if isinstance(frame, bytes) and self.link is link:
                self._dispatch(parse(frame), frame)

    def awaits_reading(self, request_id: RequestId) -> bool:
        """Whether the daemon wants to know when the host has read the answer to this request."""
        return request_id in self._receipts and not self._receipts[request_id]["read"]

    def confirm(self, request_id: RequestId) -> None:
        """The host has read the answer to this request."""
        if self.awaits_reading(request_id):
            self._receipts[request_id]["read"] = True
            self._transmit(dump(notification(handshake.RECEIPT, **self._receipts[request_id])))
            self._leave_receipts()

    def close(self, *, all_read: bool) -> None:
        """See that a daemon has noted what the host read, even if one must be started for it."""
        all_read &= not self.pending
        self.pending, self._deliver = {}, lambda message, frame: None
        try:
            for request_id in list(self._receipts) if all_read else ():
                self.confirm(request_id)
            self._await_noting()
            if self._owes_receipts():
                self._connect()
                self._await_noting()
            if self.link:
                self.link.socket.settimeout(_PARTING_SEC)
                if all_read:
                    self.link.send(dump(notification(handshake.GOODBYE)))
                self.link.socket.shutdown(socket.SHUT_WR)
                self.link.socket.recv(1)
        except (OSError, EvexError):
            pass  # then the next host is told the same news again

    def _owes_receipts(self) -> bool:
        return any(receipt["read"] for receipt in self._receipts.values())

    def _leave_receipts(self) -> None:
        """A daemon takes seconds to start, in which the host and we may be killed."""
        owed = [receipt for receipt in self._receipts.values() if receipt["read"]]
        if owed != self._left and (self._left or not self.link):
            self._dialer.leave_receipts(owed)
            self._left = owed

    def _await_noting(self) -> None:
        while self.link and self._owes_receipts():
            self.link.socket.settimeout(_PARTING_SEC)
            self.receive()

    def _request(self, request: Json, frame: bytes) -> None:
        if request["method"] == "initialize":
            # A host that tired of waiting for `server/discover` falls back to this, but a connection has one era.
            self._initialize = None
            self._disconnect(begun=list(self.pending))
        for _ in range(_ATTEMPTS):
            if not self.link:
                try:
                    self._connect()
                except EvexError as fault:
                    self._tell(reply := self._unreached(request, fault))
                    self._remember(request, reply)
                    return
            if self._transmit(frame):
                self.pending[request["id"]] = (request, frame)
                return
        self._refuse(request, LOST)

    def _connect(self) -> None:
        self.link = self._dialer.connect()
        if self._initialize:
            self._transmit(dump({**self._initialize, "id": _REPLAY_ID}))
            self._transmit(dump(notification("notifications/initialized")))
        for receipt in list(self._receipts.values()):
            self._transmit(dump(notification(handshake.RECEIPT, **receipt)))

    def _transmit(self, frame: bytes) -> bool:
        if not (link := self.link):
            return False
        try:
            link.send(frame)
        except OSError:
            while self.link is link:  # its last answers may still be waiting
                self.receive()
            return False
        return True

    def _dispatch(self, message: Json, frame: bytes) -> None:
        if "method" not in message:
            if message["id"] != _REPLAY_ID:
                self._deliver(message, frame)
            if answered := self.pending.pop(message["id"], None):
                self._remember(answered[0], message)
        elif message["method"] == handshake.CLOSING:
            self._disconnect(begun=message["params"]["begun"])
        elif message["method"] == handshake.RECEIPT:
            if message["params"]["request_id"] in self.pending:  # else the host has cancelled it
                self._receipts[message["params"]["request_id"]] = message["params"]
        elif message["method"] == handshake.NOTED:
            self._receipts.pop(message["params"]["request_id"], None)
            self._leave_receipts()
        elif "id" in message:
            self._asked += 1
            self._questions[self._asked] = message["id"]
            self._tell({**message, "id": self._asked})
        elif (withdrawn := cancelled_id(message)) is not None:
            self._withdraw([shown for shown, own in self._questions.items() if own == withdrawn])
        else:
            self._deliver(message, frame)

    def _remember(self, request: Json, reply: Json) -> None:
        if request["method"] == "initialize" and "result" in reply:
            self._initialize = request

    def _disconnect(self, *, begun: list[RequestId]) -> None:
        if self.link:
            self.link.socket.close()
        unanswered, self.pending, self.link = self.pending, {}, None
        self._receipts = {id: receipt for id, receipt in self._receipts.items() if id not in unanswered}
        self._leave_receipts()
        self._withdraw(list(self._questions))
        for request_id, (request, frame) in unanswered.items():
            if request_id in begun:
                self._refuse(request, LOST)
            else:
                self._request(request, frame)

    def _withdraw(self, questions: list[RequestId]) -> None:
        for question in questions:
            del self._questions[question]
            self._tell(notification("notifications/cancelled", requestId=question))

    def _refuse(self, request: Json, fault: EvexError) -> None:
        self._tell(refusal(request, fault))

    def _tell(self, message: Json) -> None:
        self._deliver(message, dump(message))
