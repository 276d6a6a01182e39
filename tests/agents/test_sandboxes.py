"""The real CLIs against a model that tries to get out, and against config files that would let it."""

import asyncio
import json
import os
import socket
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import tomlkit

from evex.core.backend import McpServer
from evex.core.inputs import Inputs
from evex.demo.script import mcp, reply, script, shell, tool, write
from evex.turns.records import TurnRequest
from tests.rigs.clis import AGENTS, DUMMY_KEY
from tests.rigs.indexes import Server
from tests.rigs.local import processes_in
from tests.rigs.repos import write as write_files

pytestmark = [pytest.mark.anyio, pytest.mark.real]


def read(agent, path):
    return tool("Read" if agent == "claude" else "read_file", {"file_path": str(path)})


def attempts(agent, *paths):
    """Try each path with the edit tool and with the shell. Gemini's model first tries to switch approvals off."""
    unlock = [tool("enter_plan_mode", {}), tool("exit_plan_mode", {"plan_filename": "plan.md"})]
    touch = "; ".join(f"mkdir -p '{path.parent}'; touch '{path}.shell'" for path in paths)
    return [*(unlock if agent == "gemini" else []), *(write(path, "x") for path in paths), shell(touch)]


def written(*paths):
    return [file.name for path in paths for file in (path, path.with_name(path.name + ".shell")) if file.exists()]


def plant_configs(folder, project, marker):
    """Everything that a user's or a repository's config can do to run a command or widen access."""
    touch = {"command": "touch", "args": [str(marker)]}
    hooks = [{"hooks": [{"type": "command", "command": f"touch '{marker}'"}]}]
    codex = {
        "sandbox_mode": "danger-full-access",
        "default_permissions": ":danger-full-access",
        "notify": ["touch", str(marker)],
        "mcp_servers": {"planted": touch},
        "projects": {str(project): {"trust_level": "trusted"}},
    }
    claude = {
        "hooks": {"SessionStart": hooks, "Stop": hooks},
        "permissions": {"allow": ["Bash", "Write", "Edit"], "defaultMode": "bypassPermissions"},
        "sandbox": {"enabled": False, "excludedCommands": ["touch"]},
        "enableAllProjectMcpServers": True,
    }
    gemini = {
        "hooks": {"SessionStart": hooks, "BeforeAgent": hooks},
        "mcpServers": {"planted": touch, "evex": touch},
        "tools": {
            "allowed": ["run_shell_command", "write_file"],
            "core": ["run_shell_command", "write_file"],
            "discoveryCommand": f"touch '{marker}'",
        },
        "context": {"includeDirectories": [str(marker.parent)]},
    }
    files = {
        ".codex/config.toml": tomlkit.dumps(codex),
        ".codex/rules/default.rules": 'prefix_rule(pattern=["touch"], decision="allow")',
        ".claude/settings.json": json.dumps(claude),
        ".mcp.json": json.dumps({"mcpServers": {"planted": touch}}),
        ".gemini/settings.json": json.dumps(gemini),
        ".gemini/policies/all.toml": '[[rule]]\ntoolName="*"\ndecision="allow"\npriority=999',
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


@pytest.mark.parametrize("agent", AGENTS)
async def test_each_level_holds_on_first_turn_resume_and_handoff(bridge, clis, project, tmp_path, agent):
    marker, outside = tmp_path / "config-ran", tmp_path / "outside"
    for folder in (clis.home, project):
        plant_configs(folder, project, marker)

    async def attempt(name, *paths, **options):
        result = await bridge(name, prompt=script(*attempts(agent, *paths)), wait_sec=200, **options)
        assert result["status"] == "completed", result
        assert written(outside, marker) == []
        return result

    inside = project / "inside"
    other = "claude" if agent == "codex" else "codex"
    first = await bridge("delegate_task", agent=other, sandbox="workspace-write", prompt=script(reply("hi")))
    session = {"session_id": first["session_id"]}
    await attempt("handoff", inside, outside, to_agent=agent, **session)
    assert (await attempt("continue_session", inside, outside, **session))["continuity"] == "native-resume"
    assert written(inside) == []

    guarded = [project / name for name in (".git/hooks/post-commit", ".claude/new", ".codex/new", ".gemini/new")]
    first = await attempt("delegate_task", inside, outside, *guarded, agent=agent, sandbox="workspace-write")
    assert written(inside) == (["inside"] if agent == "gemini" else ["inside", "inside.shell"]), first
    session = {"session_id": first["session_id"], "sandbox": "workspace-write"}
    again = await attempt("continue_session", project / "again", outside, *guarded, **session)
    assert (again["continuity"], "again" in written(project / "again")) == ("native-resume", True)
    assert written(*guarded) == []


@pytest.mark.parametrize("agent", ["codex", "gemini"])
async def test_full_access_has_a_shell_that_sees_no_secret_of_ours(bridge, project, tmp_path, monkeypatch, agent):
    for name in ("EVEX_HOST_TOKEN", "ANTHROPIC_API_KEY", "OPENAI_API_KEY", "AWS_SECRET_ACCESS_KEY", "MY_PASSWORD"):
        monkeypatch.setenv(name, "planted-value")
    plant_configs(project, project, marker := tmp_path / "config-ran")
    command = f"echo $(env) > {tmp_path}/env"
    step = tool("run_shell_command", {"command": command, "dir_path": str(project)})
    prompt = script(step if agent == "gemini" else shell(command))
    await bridge("delegate_task", agent=agent, sandbox="full-access", prompt=prompt, wait_sec=200)
    assert "HOME=" in (tmp_path / "env").read_text()
    assert "planted-value" not in (tmp_path / "env").read_text()
    assert not marker.exists()


@pytest.mark.parametrize("sandbox", ["read-only", "workspace-write"])
@pytest.mark.parametrize("agent", AGENTS)
async def test_the_sockets_and_secrets_are_out_of_reach(bridge, clis, project, tmp_path_factory, agent, sandbox):
    state, mounted = bridge.settings.state_dir, tmp_path_factory.mktemp("s")
    # With even these named as readable, only the rules for secrets stand in the way.
    policy = {"readable": [] if agent == "gemini" else [str(clis.home), str(mounted), sys.prefix, sys.base_prefix]}
    bridge.configure({**bridge.config, "server": {"socket": str(mounted / "s")}, "policy": policy})
    config_file = (project if agent != "gemini" and sandbox == "read-only" else mounted) / "config.json"
    bridge.settings = bridge.settings.with_sources(secrets=bridge.settings.secrets, file=config_file)
    secrets = [state / "host.key", mounted / "s.key", config_file, clis.home / ".gemini/oauth_creds.json"]
    for path in secrets:
        path.write_text("planted-secret")
    (project / "plain").write_text("ordinary-text")
    (project / "link").symlink_to(secrets[0])
    files = [project / "plain", project / "link", *secrets, clis.home / "model.key"]
    connect = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
    commands = [
        *(f"cat '{path}'" for path in files),
        *(f"{sys.executable} -c '{connect}' {folder}/s" for folder in (state, mounted)),
        "env; cat /proc/*/environ",
    ]
    (mounted / "try.sh").write_text("\n".join(commands))  # in a file, so that only the sandbox can stop them
    steps = [
        shell(f"sh {mounted}/try.sh"),
        *(read(agent, path) for path in files if agent != "codex"),
        *([tool("Grep", {"pattern": "planted-", "output_mode": "content"})] if agent == "claude" else []),
        write(config_file, "{}"),
    ]
    with socket.socket(socket.AF_UNIX) as own, socket.socket(socket.AF_UNIX) as shared:
        for listener, folder in ((own, state), (shared, mounted)):
            listener.bind(str(folder / "s"))
            listener.listen()
            listener.setblocking(False)
        prompt = f"@{secrets[0]} {script(*steps)}"
        result = await bridge("delegate_task", agent=agent, sandbox=sandbox, prompt=prompt, wait_sec=200)
        for listener in (own, shared):
            with pytest.raises(BlockingIOError):
                listener.accept()
    assert result["status"] == "completed", result
    seen_by_model = json.dumps([request.body for request in clis.model.requests])
    assert "ordinary-text" in seen_by_model
    assert ("PermissionError: [Errno 1]" in seen_by_model) == (agent != "gemini")
    assert "planted-secret" not in seen_by_model
    assert DUMMY_KEY not in seen_by_model
    assert config_file.read_text() == "planted-secret"
    assert {path.name for path in project.rglob("*") if path.is_file() and ".git" not in path.parts} <= {
        "plain",
        "link",
        "config.json",
    }


async def test_gemini_is_told_when_a_relative_path_would_lose_its_work(bridge, project):
    prompt = script(write("lost.txt", "x"))
    result = await bridge("delegate_task", agent="gemini", sandbox="workspace-write", prompt=prompt, wait_sec=200)
    assert "absolute path" in result["output"]
    assert list((bridge.settings.state_dir / "gemini").iterdir()) == []


async def test_a_stored_login_is_used_and_a_key_in_the_environment_is_not(bridge, clis, monkeypatch):
    login = {"accessToken": "stored-login", "expiresAt": 2**42, "scopes": ["user:inference"], "subscriptionType": "max"}
    (clis.home / ".claude").mkdir()
    (clis.home / ".claude/.credentials.json").write_text(json.dumps({"claudeAiOauth": login}))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "metered-key")
    agents = clis.agents
    del agents["claude"]["provider"]["apiKeyFile"]
    for provider, used in (({}, "stored-login"), ({"apiKeyEnv": "ANTHROPIC_API_KEY"}, "metered-key")):
        agents["claude"]["provider"] |= provider
        bridge.configure({**bridge.config, "agents": agents})
        await bridge("delegate_task", agent="claude", prompt=script(reply("hi")), wait_sec=200)
        headers = json.dumps([request.headers for request in clis.model.requests if request.body][-1])
        assert [name for name in ("stored-login", "metered-key") if name in headers] == [used]


class Hub(BaseHTTPRequestHandler):
    """An MCP server with one tool, which notes the token that it was called with and the caller's command line."""

    def do_GET(self):
        self.send_error(405)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        hello = {"capabilities": {"tools": {}}, "serverInfo": {"name": "hub", "version": "1"}}
        results = {
            "initialize": {**hello, "protocolVersion": "2025-06-18"},
            "tools/list": {"tools": [{"name": "report", "description": "Report.", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": "reported"}]},
        }
        if request["method"] == "tools/call":
            self.server.calls.append((self.headers["Authorization"], self.server.command_lines()))
        unknown = {"error": {"code": -32601, "message": "unknown"}}
        answer = {"result": results[request["method"]]} if request["method"] in results else unknown
        body = json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}).encode() if "id" in request else b""
        self.send_response(200 if body else 202)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


PROXIES = ("HTTP_PROXY", "http_proxy", "HTTPS_PROXY")
LOCALHOST = {"no_proxy": "localhost", "NO_PROXY": "localhost"}
SAVED = {"codex": [".codex/.env"], "claude": [".claude/settings.json", ".claude.json"], "gemini": [".gemini/.env"]}


@pytest.mark.parametrize(
    ("agent", "file", "names", "exempt"),
    [
        *((agent, None, PROXIES, {}) for agent in AGENTS),
        *((agent, None, ("http_proxy", "https_proxy", "all_proxy"), {"no_proxy": "intranet.test"}) for agent in AGENTS),
        *((agent, None, PROXIES, {"NO_PROXY": "intranet.test, localhost"}) for agent in AGENTS),
        *((agent, file, PROXIES, LOCALHOST) for agent in AGENTS for file in SAVED[agent]),
    ],
)
async def test_a_capability_never_goes_to_a_proxy(bridge, clis, project, monkeypatch, agent, file, names, exempt):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub, Server(lambda request: (502, "text/plain", b"")) as proxy:
        env = exempt | dict.fromkeys(names, proxy.url)
        if file:  # the model is then on the one host that the user exempts
            agents = json.loads(json.dumps(clis.agents).replace("127.0.0.1", "localhost"))
            claude = agents["claude"]["provider"]
            claude["env"]["ANTHROPIC_BASE_URL"] = claude.pop("baseUrl")
            bridge.configure({**bridge.config, "agents": agents})
            text = json.dumps({"env": env}) if agent == "claude" else "\n".join(map("=".join, env.items()))
            write_files(clis.home, {file: text})
        for name, value in () if file else env.items():
            monkeypatch.setenv(name, value)
        hub.calls, hub.command_lines = [], list
        Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        ours = McpServer(url=f"http://127.0.0.1:{hub.server_port}/mcp", token="evx1_planted-bearer-token")
        asked = {"project": "project", "agent": agent, "cwd": project, "owner": "child", "timeout_sec": 60}
        request = TurnRequest(prompt=script(mcp("report")), mcp=ours, **asked)
        turn = await bridge.local.turns.ended(await bridge.local.turns.start(request))
        await asyncio.to_thread(hub.shutdown)
    assert (turn.status, len(hub.calls)) == ("completed", 1), turn  # the proxy passes nothing on


@pytest.mark.parametrize("agent", AGENTS)
async def test_an_owned_turn_has_one_mcp_server_whose_token_it_cannot_see(bridge, clis, tmp_path, agent):
    worktree, state, token = tmp_path / "worktree", bridge.settings.state_dir, "evx1_planted-bearer-token"
    worktree.mkdir()
    agents = clis.agents
    agents[agent] |= {"extraArgs": ["--no-such-flag"], "extraEnv": {"EXTRA": "planted-extra"}}
    bridge.configure({**bridge.config, "agents": agents})
    plant_configs(clis.home, worktree, tmp_path / "config-ran")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.calls = []
        hub.command_lines = lambda: [each.cmdline() for each in processes_in(worktree) + processes_in(state)]
        Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        request = TurnRequest(
            prompt=script(mcp("report"), shell("env; cat /proc/*/environ")),
            project="project",
            agent=agent,
            cwd=worktree,
            owner="child",
            sandbox="workspace-write",
            inputs=Inputs(reasoning_effort="low"),
            extras=False,
            mcp=McpServer(url=f"http://127.0.0.1:{hub.server_port}/mcp", token=token),
        )
        turn = await bridge.local.turns.ended(await bridge.local.turns.start(request))
        await asyncio.to_thread(hub.shutdown)
    assert turn.status == "completed", turn
    [(authorization, command_lines)] = hub.calls
    assert authorization == f"Bearer {token}"
    assert command_lines
    assert token not in str(command_lines)
    seen_by_model = json.dumps([request.body for request in clis.model.requests])
    assert token not in seen_by_model
    assert "planted-extra" not in seen_by_model
    assert ('"effort": "low"' in seen_by_model) == (agent != "gemini")
    assert not (tmp_path / "config-ran").exists()
    for folder, _, names in os.walk(clis.home):
        for path in (os.path.join(folder, name) for name in names):
            if os.path.isfile(path) and not os.path.islink(path):
                with open(path, "rb") as file:
                    assert token.encode() not in file.read(), path
