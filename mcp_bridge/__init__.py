"""The stdio shim through which MCP hosts reach EVEX.

It uses only the standard library, and little of that: every host starts one and waits for it. The service imports
the parts that both ends must agree on: where the config and the socket are, the handshake and the framing.
"""

TYPE_CHECKING = False  # importing `typing` would add a fifth to the start-up time
if TYPE_CHECKING:
    from typing import Any

    Json = dict[str, Any]
else:
    Json = dict
