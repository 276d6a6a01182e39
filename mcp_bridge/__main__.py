"""The `agent-bridge` command."""

import os
import sys

USAGE = """\
usage: agent-bridge [--config FILE]                    serve MCP on stdin and stdout
       agent-bridge [--config FILE] --doctor [--json]  check the installation"""


def main() -> int:
    # Read by hand, because importing argparse would add a quarter to the start-up time.
    words = sys.argv[1:]
    if "--doctor" in words:
        words.remove("--doctor")
        os.execv(sys.executable, [sys.executable, "-P", "-m", "evex", "doctor", *words])
    match words:
        case []:
            config = None
        case ["--config", config]:
            pass
        case [word] if word.startswith("--config="):
            config = word.removeprefix("--config=")
        case _:
            print(USAGE, file=sys.stderr)
            return 0 if words in (["--help"], ["-h"]) else 2
    if sys.platform == "win32":
        sys.exit("agent-bridge needs Unix sockets. Register `evex serve --stdio` with the host instead.")

    from mcp_bridge.link import Dialer
    from mcp_bridge.relay import Relay

    return Relay(Dialer(config)).run()


if __name__ == "__main__":
    sys.exit(main())
