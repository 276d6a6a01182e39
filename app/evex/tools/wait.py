"""The tool that waits for news of sessions, Children and workboards."""

from typing import Annotated

from pydantic import AfterValidator, Field

from evex.core.model import STRING, Json, Model
from evex.sessions.news import News
from evex.sessions.progress import Progress
from evex.tools.caller import Call
from evex.tools.table import Tool

DEFAULT_WAIT_SEC = 45
LONGEST_WAIT_SEC = 240  # Codex gives up on a call after 300 s

Id = Annotated[str, Field(min_length=1, max_length=200), STRING]
WaitSec = Annotated[float, Field(ge=0), AfterValidator(lambda seconds: min(seconds, LONGEST_WAIT_SEC))]


class Wait(Model):
    ids: list[Id] | None = Field(None, max_length=256, description="Default: all that you started")
    after: int | None = Field(None, ge=0, lt=2**63, description="An earlier cursor, to read again from there")
    wait_sec: WaitSec = DEFAULT_WAIT_SEC


def wait_tool(news: News, progress: Progress) -> Tool[Wait]:
    async def wait(call: Call, asked: Wait) -> Json:
        pending: set[str] = set()
        with progress.relayed(pending, call.progress):
            return await news.wait(
                call.host, ids=asked.ids, after=asked.after, wait_sec=asked.wait_sec, pending=pending
            )

    return Tool(
        name="wait",
        description="Return as soon as a session, Child or workboard has news. Needs no arguments. "
        "Call again while `pending` is not empty or `more` is true.",
        arguments=Wait,
        handler=wait,
        toolset=("delegation", "missions", "workboards"),
        read_only=True,
    )
