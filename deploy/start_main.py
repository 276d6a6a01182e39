#!/usr/bin/env python3
"""A trusted host in one page: mint a capability, start a Main with it, and print the Main's id.

Reads EVEX_HOST_TOKEN, OPENHANDS_API_KEY, LLM_MODEL, LLM_API_KEY and, if set, LLM_BASE_URL.
"""

import argparse
import json
import os
import sys
import uuid
from functools import partial
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener


def variable(name: str) -> str:
    return os.environ.get(name) or sys.exit(f"Set {name}.")


def call(base: str, headers: dict[str, str], path: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = Request(base.rstrip("/") + path, data, {"Content-Type": "application/json", **headers})
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)
    except HTTPError as error:  # its body may repeat the keys that were sent
        sys.exit(f"{request.full_url} answered {error.code} {error.reason}. Check the address and its key.")
    except (URLError, ConnectionError) as error:
        sys.exit(f"Cannot reach {base}: {error}. Wait until it has started.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task")
parser.add_argument("--evex", default="http://127.0.0.1:3102", help="the admin port")
parser.add_argument("--openhands", default="http://127.0.0.1:8000")
parser.add_argument("--workspace", default="/home/openhands/workspace")
options = parser.parse_args()
evex = partial(call, options.evex, {"Authorization": f"Bearer {variable('EVEX_HOST_TOKEN')}"})
openhands = partial(call, options.openhands, {"X-Session-API-Key": variable("OPENHANDS_API_KEY")})
llm = {"model": variable("LLM_MODEL"), "api_key": variable("LLM_API_KEY"), "base_url": os.getenv("LLM_BASE_URL")}

# Children run the server's active profile, which on a new server has no model yet.
if not openhands("/api/profiles")["profiles"]:
    openhands("/api/profiles/default", {"llm": llm})

# The capability is bound to the conversation's id, and travels in a header that the model never sees.
main_id = str(uuid.uuid4())
issued = evex("/capabilities", {"main_id": main_id})
server = {"url": issued["mcp_url"], "headers": {"Authorization": f"Bearer {issued['capability']}"}}
briefing = (
    "Get the task done with create_child, then end your turn: each Child's message starts a new one. "
    f"Find a head_sha with `git -C {options.workspace}/mirrors/OWNER--NAME.git for-each-ref`. The task:\n\n"
)
conversation = {
    "conversation_id": main_id,
    "agent": {"kind": "Agent", "llm": llm, "tools": [{"name": "terminal"}], "mcp_config": {"evex": server}},
    "workspace": {"working_dir": f"{options.workspace}/mains/{main_id}"},
    "initial_message": {"content": [{"type": "text", "text": briefing + options.task}]},
    "autotitle": False,
}
openhands("/api/conversations", conversation)
print(main_id)
