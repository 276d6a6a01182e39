"""Uvicorn's HTTP, with the limits that it lacks: by itself it waits for ever for a request, and buffers any headers."""

import asyncio
import time
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from evex.core.errors import EvexError
from mcp_bridge.framing import dump

MAX_CONNECTIONS = 2048
MAX_HEADER_BYTES = 2**16
MAX_PIPELINED = 16
STALL_SEC = 30


class BoundedHttp(HttpToolsProtocol):
    _buffered = 0  # about how many bytes of headers or trailers the parser holds
    _reviewed: object = None  # the request that was current at the last review

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._moved_at = time.monotonic()
        if len(self.connections) > MAX_CONNECTIONS:
            self._refuse(503, "CONNECTION_LIMIT", f"{MAX_CONNECTIONS} connections are open already. Try again soon.")

    def data_received(self, data: bytes) -> None:
        self._buffered += len(data)
        super().data_received(data)
        if self._buffered > MAX_HEADER_BYTES:
            self._refuse(431, "HEADERS_TOO_LARGE", f"Send at most {MAX_HEADER_BYTES} bytes of address and headers.")

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("too many pipelined requests")  # uvicorn answers 400 and closes
        self._buffered = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._buffered = 0
        super().on_body(body)

    def review(self, now: float) -> None:
        """Drop a client that has kept us waiting for too long. Called now and then, so no request needs a timer."""
        cycle = self.cycle
        our_turn = cycle and not (cycle.more_body or cycle.response_complete or self.flow.write_paused)
        if our_turn or cycle is not self._reviewed:
            self._reviewed, self._moved_at = cycle, now
        elif now - self._moved_at > STALL_SEC:
            self._refuse(408, "REQUEST_TIMEOUT", f"The request did not arrive within {STALL_SEC} s. Send it again.")
            self.transport.abort()  # closing would wait for it to read

    def _refuse(self, status: int, code: str, message: str) -> None:
        answering = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if not (answering or self.transport.is_closing()):
            body = dump({"error": EvexError(code, message).as_json()})
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
            head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            self.transport.write(head.encode() + body)
        self.transport.close()
