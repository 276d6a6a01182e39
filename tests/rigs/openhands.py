"""The real OpenHands agent server, with a native agent and the real Codex ACP agent on a scripted model."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from evex.core.messages import read_message
from evex.demo.dialects import CLI_DIALECTS
from evex.demo.model import ChatCompletions, ScriptedModel
from evex.demo.openhands import EmbeddedOpenHands, native_agent, scripted_llm
from evex.openhands.log import is_prompt, text_of
from tests.rigs import TOOLS, until
from tests.rigs.clis import CLI_BIN, DUMMY_KEY, Clis
from tests.rigs.leaks import MARKER


class OpenHands(EmbeddedOpenHands):
    def __init__(self, home, model, **env):
        self.model = model
        self.clis = Clis(model, home).write_home()
        key = f"{MARKER}-of-openhands"
        env = {"CODEX_API_KEY": DUMMY_KEY, "OH_SESSION_API_KEYS_0": key, **env}
        super().__init__(TOOLS / "openhands/bin/python", home, env)
        self.api_key = key

    def native_agent(self, **fields):
        return native_agent(scripted_llm(self.model.url)) | fields

    def acp_agent(self, **fields):
        return {"kind": "ACPAgent", "acp_command": [str(CLI_BIN / "codex-acp")], **fields}

    async def api(self, method, path, body=None):
        # A client for each: in a shared pool, one thread can close the connection that another has just been given.
        options = {"headers": {"X-Session-API-Key": self.api_key}, "timeout": 120, "trust_env": False, "verify": False}
        response = await asyncio.to_thread(httpx.request, method, f"{self.url}/api{path}", json=body, **options)
        assert response.is_success, response.text
        return response.json()

    async def create(self, agent, conversation_id=None, **fields):
        conversation_id = conversation_id or str(uuid.uuid4())
        workspace = {"working_dir": str(self.home / "work" / conversation_id)}
        body = {"conversation_id": conversation_id, "agent": agent, "workspace": workspace, "autotitle": False}
        await self.api("POST", "/conversations", body | fields)
        return conversation_id

    async def say(self, conversation_id, text):
        body = {"content": [{"type": "text", "text": text}], "run": True}
        await self.api("POST", f"/conversations/{conversation_id}/events", body)

    async def conversation(self, conversation_id):
        return (await self.api("GET", f"/conversations?ids={conversation_id}"))[0]

    async def status(self, conversation_id):
        return (await self.conversation(conversation_id))["execution_status"]

    async def reaches(self, conversation_id, *statuses):
        async def reached():
            return await self.status(conversation_id) in statuses

        await until(reached)

    async def events(self, conversation_id, query=""):
        path = f"/conversations/{conversation_id}/events/search?{query}"
        pages = [await self.api("GET", path)]
        while pages[-1]["next_page_id"]:
            pages.append(await self.api("GET", f"{path}&page_id={pages[-1]['next_page_id']}"))
        return [event for page in pages for event in page["items"]]

    async def messages(self, conversation_id):
        """All that EVEX has put in the conversation's log, oldest first."""
        prompts = await self.events(conversation_id, "source=user&kind=MessageEvent")
        return [message for prompt in prompts if (message := read_message(text_of(prompt)))]

    async def readable_messages(self, conversation_id):
        """Those on the branch that the agent reads. A crash can leave a message in the log and off the branch."""
        head = (await self.conversation(conversation_id))["leaf_event_id"]
        events, branch = {event["id"]: event for event in await self.events(conversation_id)}, []
        while head in events:
            branch.append(events[head])
            head = events[head].get("parent_id")
        return [message for event in reversed(branch) if is_prompt(event) and (message := read_message(text_of(event)))]


@contextmanager
def running_openhands(home, **env):
    with ScriptedModel((ChatCompletions(), *CLI_DIALECTS)) as model:
        server = OpenHands(home, model, **env)
        try:
            # In a thread, since a fixture may be set up while a test's event loop runs.
            with ThreadPoolExecutor() as pool:
                pool.submit(asyncio.run, server.start()).result()
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def openhands(tmp_path_factory):
    """Shared by all tests, so a test that stops it or changes its settings must start its own."""
    with running_openhands(tmp_path_factory.mktemp("openhands")) as server:
        yield server
