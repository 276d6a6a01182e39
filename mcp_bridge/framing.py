"""Cuts a stream of bytes into JSON-RPC messages. It does no I/O."""

import json
import re

from mcp_bridge import Json
from mcp_bridge.errors import EvexError

MAX_FRAME_BYTES = 16 * 2**20  # the longest prompt still fits when every character is escaped
MAX_VALUES = 500_000  # parsed, a value as short as `{}` takes hundreds of bytes
READ_BYTES = 2**16

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
SERVER_ERROR = -32000

_BOM = b"\xef\xbb\xbf"
_EDGE_BYTES = 256
_ID = rb'"id"\s*:\s*(0|[1-9]\d{0,17}|"[\w.:-]*")\s*'

RequestId = int | str


class BadFrame(EvexError):
    """One frame was refused. Those after it are still read."""

    def __init__(self, code: str, message: str, request_id: RequestId | None = None) -> None:
        super().__init__(code, message)
        self.request_id = request_id

    def reply(self) -> Json:
        return error_reply(self.request_id, self, PARSE_ERROR if self.request_id is None else INVALID_REQUEST)


class Framing:
    """One message a line or, if `detect` is set and the peer opens with a header, `Content-Length` framing."""

    def __init__(self, *, detect: bool = False, limit: int = MAX_FRAME_BYTES) -> None:
        self.limit = limit
        self._counted: bool | None = None if detect else False
        self._buffer = bytearray()
        self._searched = 0  # how much of the buffer is known to hold no newline
        self._length: int | None = None  # what the headers so far have announced
        self._missing: int | None = None  # how much of a counted body is still to come
        self._head: bytes | None = None  # the start of a frame that is too large and is being skipped

    def encode(self, frame: bytes) -> bytes:
        return b"Content-Length: %d\r\n\r\n%b" % (len(frame), frame) if self._counted else frame + b"\n"

    def feed(self, data: bytes) -> list[bytes | BadFrame]:
        self._buffer += data
        frames: list[bytes | BadFrame] = []
        while (piece := self._line() if self._missing is None else self._body(self._missing)) is not None:
            if self._counted is None and isinstance(piece, bytes):
                piece = piece.removeprefix(_BOM)
                self._counted = piece.lower().startswith(b"content-") if piece.strip() else None
            if isinstance(piece, BadFrame) or self._missing is not None:
                self._missing = None
                frames.append(piece)
            elif self._counted:
                frames += self._header(piece.strip())
            elif piece.strip():
                frames.append(piece)
        return frames

    def _line(self) -> bytes | BadFrame | None:
        end = self._buffer.find(b"\n", self._searched)
        if end < 0:
            self._shed()
            self._searched = len(self._buffer)
            return None
        self._searched = 0
        return self._take(end, end + 1)

    def _body(self, missing: int) -> bytes | BadFrame | None:
        if len(self._buffer) < missing:
            self._missing = missing - self._shed()
            return None
        return self._take(missing, missing)

    def _header(self, line: bytes) -> list[BadFrame]:
        name, colon, value = line.partition(b":")
        if not line:
            self._missing, self._length = self._length, None
        elif name.lower() == b"content-length" and value.strip().isdigit() and len(value) < 20:
            self._length = int(value)
        elif name.lower() == b"content-length" or not (colon and name[:1].isalpha()):
            return [BadFrame("FRAME_MALFORMED", "A header is malformed. Send `Content-Length: N` and an empty line.")]
        return []

    def _shed(self) -> int:
        """Keep only the edges of a frame that has passed the limit. Return how many bytes went."""
        if self._head is None and len(self._buffer) > self.limit:
            self._head = bytes(self._buffer[:_EDGE_BYTES])
        dropped = 0 if self._head is None else max(0, len(self._buffer) - _EDGE_BYTES)
        del self._buffer[:dropped]
        return dropped

    def _take(self, size: int, consumed: int) -> bytes | BadFrame:
        frame, head, self._head = bytes(memoryview(self._buffer)[:size]), self._head, None
        del self._buffer[:consumed]
        if head is None and size <= self.limit:
            return frame
        advice = f"A message may have at most {self.limit:,} bytes. Put long text in a file and send its path."
        return BadFrame("FRAME_TOO_LARGE", advice, _id_at_edges(head or frame, frame))


def _id_at_edges(head: bytes, tail: bytes) -> RequestId | None:
    """Without the id the caller would wait for its time-out. Libraries write it first or last."""
    first = re.match(rb'\{\s*(?:"\w+"\s*:\s*"[^"\\]*"\s*,\s*)*' + _ID + b",", head[:_EDGE_BYTES])
    found = first or re.search(b"[,{]\\s*" + _ID + rb"\}\s*\Z", tail[-_EDGE_BYTES:])
    return json.loads(found[1]) if found else None


def intact(frame: bytes | BadFrame) -> bytes:
    if isinstance(frame, BadFrame):
        raise frame
    return frame


def refuse_crowded(frame: bytes) -> None:
    """Counts the values without parsing them: each but the first comes after one of these marks."""

    def crowded(text: bytes) -> bool:
        return sum(map(text.count, b"[{,:")) > MAX_VALUES

    if len(frame) <= MAX_VALUES or not crowded(frame):
        return
    structure, strings = re.subn(rb'(?s)"(?:[^"\\]++|\\.)*+"?', b"", frame, count=MAX_VALUES)
    if strings == MAX_VALUES or crowded(structure):
        advice = f"A message may hold at most {MAX_VALUES:,} keys and values. Put the data in a file and send its path."
        raise BadFrame("FRAME_TOO_LARGE", advice, _id_at_edges(frame, frame))


def parse(frame: bytes) -> Json:
    refuse_crowded(frame)
    try:
        message = json.loads(frame.decode())
    except (ValueError, RecursionError) as error:
        raise BadFrame("FRAME_MALFORMED", f"The message is not JSON in UTF-8: {error}. Correct it.") from None
    if not isinstance(message, dict):
        raise BadFrame("FRAME_MALFORMED", "A message is one JSON object. Send the parts of a batch one by one.")
    if "method" in message and "id" in message and not is_id(message["id"]):
        raise BadFrame("FRAME_MALFORMED", "A request's id is a string or an integer. Send one of those.")
    return message


def is_id(value: object) -> bool:
    return type(value) in (int, str)


def cancelled_id(message: Json) -> RequestId | None:
    """The request that `message` withdraws, if it is such a notification."""
    if message.get("method") != "notifications/cancelled" or not isinstance(params := message.get("params"), dict):
        return None
    return params["requestId"] if is_id(params.get("requestId")) else None


def dump(message: Json) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def notification(method: str, **params: object) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def error_reply(request_id: RequestId | None, fault: EvexError, code: int = SERVER_ERROR) -> Json:
    error = {"code": code, "message": str(fault), "data": fault.as_json()}
    return {"jsonrpc": "2.0", "id": request_id, "error": error}


def refusal(request: Json, fault: EvexError) -> Json:
    """A tool call fails as a result, which hosts show to their model, and anything else as an error."""
    if request["method"] != "tools/call":
        return error_reply(request["id"], fault)
    content = {"error": fault.as_json()}
    text = {"type": "text", "text": json.dumps(content, ensure_ascii=False)}
    result = {"resultType": "complete", "isError": True, "content": [text], "structuredContent": content}
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}
