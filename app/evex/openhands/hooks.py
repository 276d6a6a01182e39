"""The shell commands that OpenHands runs around a Child's tools and turns."""

from shlex import join, quote

from evex.core.model import Json
from evex.core.ports import Access
from evex.openhands.commands import python

_PYTHON_POST = (
    "import sys, urllib.request as r; r.build_opener(r.ProxyHandler({}))"
    ".open(r.Request(sys.argv[1], b'', {'Authorization': sys.argv[2]}), timeout=10)"
)


def hook_config(access: Access) -> Json:
    # Only exit code 2 blocks a tool.
    gate = f"test -f {quote(str(access.gate))} || {{ echo 'No tools until your Mission arrives.' >&2; exit 2; }}"
    return {
        "pre_tool_use": [{"matcher": "*", "hooks": [{"command": gate}]}],
        "stop": [{"matcher": "*", "hooks": [{"command": stop_command(access), "async": True, "timeout": 30}]}],
    }


def stop_command(access: Access) -> str:
    """Always exits 0, since a Stop hook that fails can send the agent back to work. Anyone may read its token."""
    url, bearer = f"{access.url}/completion-hook", f"Bearer {access.hook_token}"
    curl = ["curl", "-q", "-s", "-m", "10", "--noproxy", "*", "-d", "", "-H", f"Authorization: {bearer}", url]
    return f"{{ {join(curl)} || {join(python(_PYTHON_POST, url, bearer))}; }} </dev/null >/dev/null 2>&1; exit 0"
