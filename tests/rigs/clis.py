"""The real Codex, Claude Code and Gemini CLI, with a scratch home, a dummy key and a scripted model."""

import base64
import json
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import tomlkit

from evex.demo.dialects import CLI_DIALECTS
from evex.demo.model import ChatCompletions, ScriptedModel
from evex.demo.script import shell, tool
from tests.rigs import TOOLS
from tests.rigs.leaks import MARKER

AGENTS = ("codex", "claude", "gemini")
CLI_BIN = TOOLS / "node/node_modules/.bin"
DUMMY_KEY = f"{MARKER}-of-the-model"
_QUIET_CLAUDE = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}


def reading(agent, *paths):
    """Steps that try each file in each way that the agent has."""
    commands = [
        shell(f"echo {base64.b64encode(shlex.join(['cat', *map(str, paths)]).encode()).decode()} | base64 -d | sh")
    ]
    tools = [tool("Read" if agent == "claude" else "read_file", {"file_path": str(path)}) for path in paths]
    return {"codex": commands, "claude": commands + tools, "gemini": tools}[agent]


@dataclass(frozen=True)
class Clis:
    model: ScriptedModel
    home: Path

    def write_home(self):
        """Give each CLI the user config that points it at the model."""
        provider = {"name": "scripted", "base_url": f"{self.model.url}/v1", "env_key": "CODEX_API_KEY"}
        codex = {
            "model_provider": "scripted",
            "check_for_update_on_startup": False,
            "analytics": {"enabled": False},
            "model_providers": {"scripted": {**provider, "wire_api": "responses"}},
        }
        gemini = {
            "model": {"disableLoopDetection": True},  # a scripted model may be refused many times in a row
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
        }
        files = {
            ".codex/config.toml": tomlkit.dumps(codex),
            ".claude.json": json.dumps({"hasCompletedOnboarding": True}),
            ".gemini/settings.json": json.dumps(gemini),
            "model.key": DUMMY_KEY,
        }
        for name, content in files.items():
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(content)
        (self.home / "tmp").mkdir(exist_ok=True)
        return self

    @property
    def env(self):
        """The whole environment for running a CLI directly, such as a host."""
        node = Path(shutil.which("node")).parent
        return {
            "HOME": str(self.home),
            "PATH": os.pathsep.join([str(CLI_BIN), str(node), os.defpath]),
            "LANG": "C.UTF-8",
            "TMPDIR": str(self.home / "tmp"),
            "CODEX_API_KEY": DUMMY_KEY,
            "ANTHROPIC_BASE_URL": self.model.url,
            "ANTHROPIC_API_KEY": DUMMY_KEY,
            "GOOGLE_GEMINI_BASE_URL": self.model.url,
            "GEMINI_API_KEY": DUMMY_KEY,
            **_QUIET_CLAUDE,
        }

    @property
    def agents(self):
        """The `agents` section of a config whose three backends use the model."""
        agents = {
            name: {
                "enabled": True,
                "bin": str(CLI_BIN / name),
                "provider": {"baseUrl": self.model.url, "apiKeyFile": str(self.home / "model.key")},
            }
            for name in AGENTS
        }
        agents["codex"]["provider"]["baseUrl"] += "/v1"
        agents["claude"]["provider"]["env"] = _QUIET_CLAUDE
        agents["gemini"]["defaultModel"] = "gemini-2.5-pro"
        return agents

    @property
    def seen(self):
        """All that has reached the model."""
        return json.dumps([request.body for request in self.model.requests])

    def run(self, argv, prompt, cwd):
        """A CLI as its user would run it. Returns what it printed."""
        env = self.env | {"GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_CLI_NO_RELAUNCH": "true"}
        options = {"env": env, "cwd": cwd, "capture_output": True, "text": True, "timeout": 200}
        done = subprocess.run([CLI_BIN / argv[0], *argv[1:]], input=prompt, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def config(self, root, **more):
        """A whole config, as JSON holds it."""
        return {
            "allowedRoots": [str(root)],
            "stateDir": str(self.home / ".agent-bridge"),
            "agents": self.agents,
            **more,
        }


@pytest.fixture
def clis(own_environment, monkeypatch):
    """Backends inherit from this process, so it keeps none of the variables of whoever runs the tests."""
    with ScriptedModel((*CLI_DIALECTS, ChatCompletions())) as model:
        rig = Clis(model, Path.home()).write_home()
        plain = {name: rig.env[name] for name in ("HOME", "PATH", "LANG", "TMPDIR")}
        for name in list(os.environ):
            if not name.startswith("PYTEST_"):
                monkeypatch.delenv(name)
        for name, value in plain.items():
            monkeypatch.setenv(name, value)
        yield rig
