"""The tool that waits for news of sessions, Children and workboards."""

from typing import Annotated

from pydantic import AfterValidator, Field, WithJsonSchema

from evex.core.model import STRING, Json, Model
from evex.core.operations import Call, Operation
from evex.inbox.hosts import HostInbox
from evex.inbox.progress import Progress

DEFAULT_WAIT_SEC = 45
LONGEST_WAIT_SEC = 240  # Codex gives up on a call after 300 s

Id = Annotated[str, Field(min_length=1, max_length=200), STRING]
WaitSec = Annotated[float, Field(ge=0), AfterValidator(lambda seconds: min(seconds, LONGEST_WAIT_SEC))]
WaitNumber = Annotated[WaitSec, WithJsonSchema({"type": "number"})]


class Wait(Model):
    ids: list[Id] | None = Field(None, max_length=256, description="Default: all that you started")
    after: int | None = Field(None, ge=0, lt=2**63, description="An earlier cursor, to read again from there")
    wait_sec: WaitSec = DEFAULT_WAIT_SEC


def wait_tool(inbox: HostInbox, progress: Progress) -> Operation[Wait]:
    async def wait(call: Call, asked: Wait) -> Json:
        pending: set[str] = set()
        with progress.relayed(pending, call.progress):
            return await inbox.wait(
                call.host, ids=asked.ids, after=asked.after, wait_sec=asked.wait_sec, pending=pending
            )

    return Operation(
        name="wait",
        description="Return as soon as a session, Child or workboard has news. Needs no arguments. "
        "Call again while `pending` is not empty or `more` is true.",
        arguments=Wait,
        handler=wait,
        toolsets=("delegation", "missions", "workboards"),
        read_only=True,
    )
