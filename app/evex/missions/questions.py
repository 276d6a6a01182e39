"""The question that a Child last asked. Its Main and a person can both answer it, and the first answer wins."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from evex.core.errors import EvexError
from evex.core.messages import Message
from evex.core.missions import Child
from evex.core.model import Json, Model
from evex.core.sizes import fitting_start, to_json
from evex.missions.signed_files import SignedFiles

PERSON = "a person"


class Asked(Model):
    message_id: str
    answered_by: str | None = None
    answer: Json | None = None
    refused: dict[str, str] = {}  # noqa: RUF012 (for each who came too late, the key of that answer)

    def notice_of(self, child: Child, resume: Message) -> Message:
        """What the Main is told when a person answers in its place."""
        return child.message("ANSWERED", self.message_id, question_id=self.message_id, answer=resume.fields["context"])

    def refusal(self) -> EvexError:
        who = "A person" if self.answered_by == PERSON else "Its Main"
        return EvexError(
            "ALREADY_ANSWERED",
            f"{who} answered first, and the Child goes on with that answer: "
            f"{fitting_start(to_json(self.answer), 2000)}. Yours was not sent. "
            "If you have more to tell it, send that under a new message_key.",
        )


class Questions:
    def __init__(self, files: SignedFiles) -> None:
        self._files = files

    async def ask(self, child: Child, question: Message) -> None:
        await self._write(child, Asked(message_id=question.id))

    async def of(self, child_id: str) -> Asked | None:
        return await asyncio.to_thread(self._files.read, f"asking/{child_id}", Asked)

    async def is_open(self, child_id: str) -> bool:
        asked = await self.of(child_id)
        return asked is not None and asked.answered_by is None

    async def open_ids(self) -> set[str]:
        return {one for one in await asyncio.to_thread(self._files.names, "asking") if await self.is_open(one)}

    async def forget(self, child: Child) -> None:
        await asyncio.to_thread(self._files.remove, f"asking/{child.id}")

    @asynccontextmanager
    async def answering(self, child: Child, asked: Asked, resume: Message, *, by: str) -> AsyncIterator[None]:
        """Take a resume for the answer to an open question, unless the block fails to store it."""
        await self._write(child, asked.model_copy(update={"answered_by": by, "answer": resume.fields["context"]}))
        try:
            yield
        except Exception:
            await self._write(child, asked)
            raise

    async def refuse_second_answer(
        self, child: Child, asked: Asked, resume: Message, *, by: str, is_up_to_date: bool
    ) -> None:
        """`is_up_to_date` says that its sender has heard what came of the first answer, so this one is no rival."""
        if by in asked.refused and asked.refused[by] == resume.message_key:
            raise asked.refusal()
        if is_up_to_date:
            await self.forget(child)
        elif by != asked.answered_by and by not in asked.refused:
            await self._write(child, asked.model_copy(update={"refused": asked.refused | {by: resume.message_key}}))
            raise asked.refusal()

    async def _write(self, child: Child, asked: Asked) -> None:
        await asyncio.to_thread(self._files.write, f"asking/{child.id}", asked)
