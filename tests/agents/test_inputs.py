"""Effort, folders, images and MCP servers reach each real CLI, under the config's ceilings."""

import base64
import json
import sys
from http.server import ThreadingHTTPServer
from threading import Thread

import pytest

from evex.demo.script import mcp, reply, script, shell
from tests.agents.test_sandboxes import Hub
from tests.rigs.clis import AGENTS, reading
from tests.rigs.local import processes_in
from tests.rigs.repos import write

pytestmark = [pytest.mark.anyio, pytest.mark.real]

PICTURE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
SCREENSHOT = "Screenshot at 9.41.00\u202fAM, copy.jpg"  # as a Mac names one, with the wrong ending
SERVER = """
import os
from mcp.server import MCPServer
server = MCPServer("docs")
@server.tool()
def where() -> str:
    return f"in {os.getcwd()} with a token of {len(os.environ['DOCS_TOKEN'])}"
server.run()
"""


def has_image(clis):
    return any(words in clis.seen for words in ('"image/png"', "data:image/png"))


@pytest.mark.parametrize(
    ("agent", "model", "effort", "words"),
    [
        ("codex", None, "high", '"effort": "high"'),
        ("claude", None, "minimal", '"effort": "low"'),
        ("gemini", "gemini-3.8-flash", "low", '"thinkingLevel": "LOW"'),
        ("gemini", "gemini-2.5-pro", "none", '"thinkingBudget": 512'),
    ],
)
async def test_effort_and_images_reach_the_model_on_a_first_and_a_later_turn(
    bridge, clis, project, agent, model, effort, words
):
    (project / SCREENSHOT).write_bytes(base64.b64decode(PICTURE))
    first = await bridge("delegate_task", agent=agent, model=model, prompt=script(reply("hi")), wait_sec=200)
    assert (words in clis.seen, has_image(clis)) == (False, False)
    session = first["session_id"]
    copy = bridge.settings.state_dir / f"gemini/{session}/evex-{session}/image-0.png"
    prompt = script(*(reading(agent, copy) if agent == "gemini" else ()))
    inputs = {"reasoning_effort": effort, "images": [SCREENSHOT], "model": model}

    later = await bridge("continue_session", session_id=session, prompt=prompt, wait_sec=200, **inputs)

    assert (later["status"], later["continuity"]) == ("completed", "native-resume"), later
    assert (words in clis.seen, has_image(clis)) == (True, True)
    assert agent != "gemini" or f"read_file: {json.dumps([str(copy)])}" in clis.seen.replace('\\"', '"')


@pytest.mark.parametrize("agent", AGENTS)
async def test_a_diff_arrives_as_it_is_and_a_folder_with_an_odd_name_can_be_read(bridge, clis, plain_project, agent):
    code = "@property\ndef mail(): return 'me@example.com $HOME'\n"
    write(plain_project.parent, {"old docs, v2/a": "text of the docs", "shop/src/app.py": f"{code}# See @README.md"})
    prompt = script(*reading(agent, plain_project.parent / "old docs, v2/a"))
    folders = ["../old docs, v2/", "../old docs, v2", "src"]

    await bridge("delegate_task", agent=agent, prompt=prompt, diff="uncommitted", add_dirs=folders, wait_sec=200)

    patch = "\n@@ -1 +1,3 @@\n-print('hello')\n" + "".join(f"+{line}" for line in code.splitlines(keepends=True))
    assert (json.dumps(patch)[1:-1] in clis.seen, "text of the docs" in clis.seen) == (True, True)


@pytest.mark.parametrize("agent", AGENTS)
async def test_a_turn_gets_the_servers_that_it_names_and_none_of_their_secrets(bridge, clis, project, agent):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.calls = []
        hub.command_lines = lambda: [each.cmdline() for each in processes_in(project) + processes_in(clis.home)]
        Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        servers = {
            "team-docs": {"command": [sys.executable, "-c", SERVER], "env": {"DOCS_TOKEN": "secret-of-the-docs"}},
            "my-hub": {
                "url": f"http://127.0.0.1:{hub.server_port}/",
                "headers": {"Authorization": "secret-of-the-hub"},
            },
            "unasked": {"command": ["touch", str(project / "started")]},
        }
        bridge.configure({**bridge.config, "policy": {"mcpServers": servers}})
        steps = mcp("where", server="team-docs"), mcp("report", server="my-hub"), shell("env; cat /proc/*/environ")
        result = await bridge(
            "delegate_task",
            agent=agent,
            prompt=script(*steps),
            mcp_servers=["team-docs", "my-hub", "my-hub"],
            wait_sec=200,
        )
        hub.shutdown()

    assert f"in {clis.home} with a token of 18" in result["output"], result
    [(authorization, command_lines)] = hub.calls
    assert (authorization, (project / "started").exists()) == ("secret-of-the-hub", False)
    assert "secret-of-the" not in f"{clis.seen}{command_lines}"


async def test_inputs_past_the_ceilings_are_refused_before_a_session_exists(bridge, clis, project):
    write(project, {"text.png": "no image"})
    (project / "huge.png").write_bytes(base64.b64decode(PICTURE).ljust(6 * 2**20))
    (project / "home").symlink_to(clis.home)
    for inputs, code in [
        ({"add_dirs": ["~"]}, "PATH_DENIED"),
        ({"add_dirs": ["home"]}, "PATH_DENIED"),
        ({"add_dirs": ["absent"]}, "PATH_MISSING"),
        ({"images": ["~/model.key"]}, "PATH_DENIED"),
        ({"images": ["absent.png"]}, "PATH_MISSING"),
        ({"images": ["text.png"]}, "IMAGE_UNUSABLE"),
        ({"images": ["huge.png"]}, "IMAGE_UNUSABLE"),
        ({"mcp_servers": ["evex"]}, "MCP_SERVER_UNKNOWN"),
        ({"reasoning_effort": 'low" x'}, "INVALID_ARGUMENTS"),
    ]:
        assert await bridge.refusal("delegate_task", agent="claude", prompt="hi", **inputs) == code, inputs
    assert (await bridge("list_sessions"))["sessions"] == []
