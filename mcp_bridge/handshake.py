"""The mutual proof that opens every connection. It does no I/O.

    shim:   hello      {protocol, config, nonce}
    daemon: challenge  {nonce, proof}
    shim:   answer     {proof, ...who it is}
    daemon: welcome    {}

The daemon may send {error} in place of either of its messages. It proves itself first, so a capability is never shown
to an impostor. These four stay the same in every protocol version, which lets an old daemon make way for a new one.
"""

import hmac
import os

from mcp_bridge import Json
from mcp_bridge.errors import EvexError
from mcp_bridge.framing import dump

PROTOCOL = 1
MAX_MESSAGE_BYTES = 2**18
HOLDER = "capability"  # stands for the config in a capability holder's hello: the service's own is not its business

# Notifications that are ours and not MCP's.
CLOSING = "evex/closing"  # from the daemon; of the requests without an answer, it began only those in `begun`
# From the daemon, just before an answer that holds news: {request_id, events, read}. The shim sends it back once its
# host has read the answer, and as it stands to each new daemon, until one says NOTED.
RECEIPT = "evex/receipt"
NOTED = "evex/noted"
LEFT_RECEIPTS = "receipts"  # a folder in stateDir, for those that come due while no daemon runs
GOODBYE = "evex/goodbye"  # from the shim; its host has read every answer. Release 0.1.0 has no other receipt

_NONCE_BYTES = 24


def hello(config: str) -> Json:
    return {"protocol": PROTOCOL, "config": config, "nonce": _nonce()}


def check_hello(message: Json) -> Json:
    if not (type(message.get("protocol")) is int and isinstance(message.get("config"), str) and _has_nonce(message)):
        raise EvexError("HANDSHAKE_INVALID", "This socket opens with a handshake. Connect through `agent-bridge`.")
    return message


def challenge(key: bytes, hello: Json) -> Json:
    nonce = _nonce()
    return {"nonce": nonce, "proof": _proof(key, "daemon", hello, nonce)}


def answer(key: bytes, hello: Json, challenge: Json) -> Json:
    if not (_has_nonce(challenge) and _proves(challenge, _proof(key, "daemon", hello, challenge["nonce"]))):
        raise EvexError("DAEMON_AUTH_FAILED", "What listens on the socket does not hold EVEX's key. Run `evex doctor`.")
    return {"proof": _proof(key, "shim", hello, challenge["nonce"])}


def check_answer(key: bytes, hello: Json, challenge: Json, answer: Json) -> None:
    if not _proves(answer, _proof(key, "shim", hello, challenge["nonce"])):
        raise EvexError("CLIENT_AUTH_FAILED", "The proof does not match EVEX's key. Connect through `agent-bridge`.")


def build() -> str:
    """Tells one installation from another. Upgrading, rolling back and reinstalling all change it."""
    file = os.stat(__file__)
    return f"{file.st_ino}:{file.st_mtime_ns}"


def _nonce() -> str:
    return os.urandom(_NONCE_BYTES).hex()


def _has_nonce(message: Json) -> bool:
    return isinstance(nonce := message.get("nonce"), str) and len(nonce) == 2 * _NONCE_BYTES


def _proof(key: bytes, speaker: str, hello: Json, nonce: str) -> str:
    bound = {"speaker": speaker, "hello": [hello["protocol"], hello["config"], hello["nonce"]], "nonce": nonce}
    return hmac.digest(key, dump(bound), "sha256").hex()


def _proves(message: Json, expected: str) -> bool:
    return isinstance(proof := message.get("proof"), str) and proof.isascii() and hmac.compare_digest(proof, expected)
