"""OpenHands and the gateway, running side by side in a scratch folder."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, AsyncExitStack, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import httpx
import uvicorn

from evex.core.model import Json
from evex.demo.openhands import EmbeddedOpenHands, free_port, native_agent
from evex.http.app import build_app
from evex.http.dashboard.sign_in import SignIn
from evex.openhands.client import OpenHandsClient
from evex.settings import Settings
from evex.settings.secrets import Secrets
from evex.wiring.service import Service

# What the embedded server needs from our environment to reach a real model.
_NETWORK = ("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE")
_IDENTITY = {
    f"GIT_{who}_{part}": value
    for who in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", "EVEX Child"), ("EMAIL", "child@localhost"))
}


@dataclass(frozen=True, kw_only=True)
class Stage:
    service: Service
    openhands: OpenHandsClient
    sign_in: SignIn
    host_token: str
    llm: Json

    async def start_main(self, prompt: str) -> str:
        """What any trusted host does: mint a capability over HTTP, and give it to a new conversation."""
        main_id = str(uuid4())
        async with httpx.AsyncClient(trust_env=False, headers={"Authorization": f"Bearer {self.host_token}"}) as host:
            issued = (await host.post(f"{self.service.url}/capabilities", json={"main_id": main_id})).json()
        server = {"url": issued["mcp_url"], "headers": {"Authorization": f"Bearer {issued['capability']}"}}
        conversation = {
            "conversation_id": main_id,
            "agent": {"kind": "Agent", "llm": self.llm, "tools": [], "mcp_config": {"evex": server}},
            "workspace": {"working_dir": str(self.service.settings.workspace_root / "main")},
            "initial_message": {"content": [{"type": "text", "text": prompt}]},
            "autotitle": False,
        }
        await self.openhands.request("POST", "/api/conversations", conversation)
        return main_id


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # the demo stops as a whole


@asynccontextmanager
async def running_stage(python: Path, scratch: Path, llm: Json) -> AsyncIterator[Stage]:
    network = {name: value for name in _NETWORK if (value := os.environ.get(name))}
    network["NO_PROXY"] = ",".join(filter(None, ["127.0.0.1", network.get("NO_PROXY")]))
    openhands = EmbeddedOpenHands(python, scratch / "openhands", network | _IDENTITY)
    host_token, port = secrets.token_hex(16), free_port()
    keys = {"EVEX_MESSAGING_SECRET": secrets.token_hex(32), "EVEX_HOST_TOKEN": host_token}
    settings = Settings.model_validate(
        {
            "server": {"port": port},
            "workspace": {"root": scratch / "workspace"},
            "openhands": {"url": openhands.url, "agent": native_agent(llm, "file_editor")},
        }
    ).with_sources(secrets=Secrets.model_validate(keys | {"OPENHANDS_API_KEY": openhands.api_key}))
    async with AsyncExitStack() as stack:
        stack.push_async_callback(asyncio.to_thread, openhands.stop)
        await openhands.start()
        service = Service(settings)
        app = build_app(service)
        server = _Server(uvicorn.Config(app, port=port, log_config=None, timeout_graceful_shutdown=1))
        serving = asyncio.create_task(server.serve())
        stack.push_async_callback(asyncio.wait, [serving])
        stack.callback(setattr, server, "should_exit", True)
        while not (server.started or serving.done()):  # noqa: ASYNC110 (uvicorn offers no event)
            await asyncio.sleep(0.02)
        client = await stack.enter_async_context(aclosing(OpenHandsClient(openhands.url, openhands.api_key)))
        yield Stage(service=service, openhands=client, sign_in=app.state.sign_in, host_token=host_token, llm=llm)
