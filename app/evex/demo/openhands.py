"""A real OpenHands agent server in a scratch folder, on loopback, with a cleared environment."""

import asyncio
import os
import secrets
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from evex.core.errors import EvexError
from evex.core.model import Json

# Each tool that runs takes a thread or two from a pool that is sized by the number of cores, and no setting changes
# that. On a small machine five agents inside tools would stall the whole server.
_LAUNCH = "import os, runpy; os.cpu_count = lambda: 64; runpy.run_module('openhands.agent_server', run_name='__main__')"
_OFFLINE = {
    "OH_ENABLE_VSCODE": "0",
    "OH_ENABLE_BROWSER": "0",
    "OH_PRELOAD_TOOLS": "0",
    "OH_LEASE_TTL_SECONDS": "0",
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
_START_SEC = 180


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def native_agent(llm: Json, *tools: str) -> Json:
    terminal = {"name": "terminal", "params": {"terminal_type": "subprocess"}}  # tmux would outlive the server
    return {"kind": "Agent", "llm": llm, "tools": [terminal, *({"name": name} for name in tools)]}


def scripted_llm(model_url: str) -> Json:
    return {"model": "openai/scripted", "base_url": f"{model_url}/v1", "api_key": "dummy", "num_retries": 0}


class EmbeddedOpenHands:
    """After `stop`, `start` brings it back on the same port with the same data."""

    def __init__(self, python: Path, home: Path, env: Mapping[str, str] | None = None) -> None:
        self._port = free_port()
        self._python = python
        self._process: subprocess.Popen[bytes] | None = None
        self.home = home
        self.log = home / "server.log"
        self.url = f"http://127.0.0.1:{self._port}"
        self.api_key, self.cipher_key = secrets.token_hex(16), secrets.token_hex(16)
        self._env = {
            **_OFFLINE,
            "PATH": os.environ.get("PATH", os.defpath),
            "LANG": "C.UTF-8",
            "HOME": str(home),
            "TMPDIR": str(home),
            "EXTENSIONS_PATH": str(home / "no-extensions"),
            "OH_SESSION_API_KEYS_0": self.api_key,
            "OH_SECRET_KEY": self.cipher_key,
            "OH_MAX_CONCURRENT_RUNS": "32",
            **(env or {}),
        }

    async def start(self) -> None:
        process = self._process = await asyncio.to_thread(self._spawn)
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_SEC), httpx.AsyncClient(trust_env=False) as client:
                while process.poll() is None:
                    with suppress(httpx.TransportError):
                        if (await client.get(f"{self.url}/ready")).is_success:
                            return
                    await asyncio.sleep(0.1)
        self.stop()
        raise EvexError("OPENHANDS_FAILED", f"OpenHands did not start:\n{self.log.read_text()[-3000:]}")

    def stop(self, grace_sec: float = 0) -> None:
        """With no grace this is a crash. Its agents and their shells end with it either way."""
        if self._process is None or self._process.poll() is not None:
            return
        descendants = psutil.Process(self._process.pid).children(recursive=True)
        if grace_sec:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(grace_sec)
        self._process.kill()
        self._process.wait()
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _spawn(self) -> subprocess.Popen[bytes]:
        self.home.mkdir(parents=True, exist_ok=True)
        argv = [str(self._python), "-c", _LAUNCH, "--host", "127.0.0.1", "--port", str(self._port)]
        with self.log.open("ab") as log:
            return subprocess.Popen(
                argv,
                cwd=self.home,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
