"""How a Child's MCP client reaches us without handing its capability to a proxy.

OpenHands and its ACP agents obey the server's `HTTP_PROXY`, and a conversation cannot set `NO_PROXY`. So where a proxy
would be used, the Child gets a small program in place of our address, which passes each message on directly.
"""

from urllib.parse import urlsplit

from evex.core.model import Json
from evex.core.ports import Access
from evex.openhands.client import OpenHandsClient
from evex.openhands.commands import program, python

# It prints no proxy's address, which may hold a password.
_ASK = (
    'echo "${HTTP_PROXY:+y}${http_proxy:+y}${HTTPS_PROXY:+y}${https_proxy:+y}${ALL_PROXY:+y}${all_proxy:+y}'
    '|${NO_PROXY-$no_proxy}|${no_proxy-$NO_PROXY}"'
)
_ASK_SEC = 20
_RELAY = program("relay")


async def our_server(client: OpenHandsClient, access: Access) -> Json:
    url, bearer = f"{access.url}/mcp", f"Bearer {access.token}"
    answer = await client.request("POST", "/api/bash/execute_bash_command", {"command": _ASK, "timeout": _ASK_SEC})
    has_proxy, *exempt = (answer.json()["stdout"] or "y||").replace(" ", "").strip().split("|")
    if not has_proxy or all(urlsplit(url).hostname in hosts.split(",") for hosts in exempt):
        return {"url": url, "headers": {"Authorization": bearer}}
    command, *arguments = python(_RELAY, url)
    return {"command": command, "args": arguments, "env": {"EVEX_AUTHORIZATION": bearer}}
