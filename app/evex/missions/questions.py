"""The question that a Child last asked. Its Main and a person can both answer it, and the first answer wins."""

import asyncio

from evex.core.errors import EvexError
from evex.core.messages import Message
from evex.core.missions import Child
from evex.core.model import Json, Model
from evex.core.sizes import fitting_start, to_json
from evex.missions.control import Control

PERSON = "a person"


class Asked(Model):
    message_id: str
    answered_by: str | None = None
    answer: Json | None = None
    refused: dict[str, str] = {}  # noqa: RUF012 (for each who came too late, the key of that answer)

    def refusal(self) -> EvexError:
        who = "A person" if self.answered_by == PERSON else "Its Main"
        return EvexError(
            "ALREADY_ANSWERED",
            f"{who} answered first, and the Child goes on with that answer: "
            f"{fitting_start(to_json(self.answer), 2000)}. Yours was not sent. "
            "If you have more to tell it, send that under a new message_key.",
        )


class Questions:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def ask(self, child: Child, question: Message) -> None:
        await self._write(child, Asked(message_id=question.id))

    async def of(self, child_id: str) -> Asked | None:
        return await asyncio.to_thread(self._control.read, f"asking/{child_id}", Asked)

    async def is_open(self, child_id: str) -> bool:
        asked = await self.of(child_id)
        return asked is not None and asked.answered_by is None

    async def open_ids(self) -> set[str]:
        return {one for one in await asyncio.to_thread(self._control.names, "asking") if await self.is_open(one)}

    async def forget(self, child: Child) -> None:
        await asyncio.to_thread(self._control.remove, f"asking/{child.id}")

    async def claim(self, child: Child, resume: Message, *, by: str, is_up_to_date: bool) -> Asked | None:
        """Take a resume for the answer, and return its question, if one is open. Refuse a second answer.

        `is_up_to_date` says that its sender has heard what came of any earlier answer, so this one is no rival.
        """
        asked = await self.of(child.id)
        if asked is None:
            return None
        if asked.answered_by is None:
            await self._write(child, asked.model_copy(update={"answered_by": by, "answer": resume.fields["context"]}))
            return asked
        if by in asked.refused and asked.refused[by] == resume.message_key:
            raise asked.refusal()
        if is_up_to_date:
            await self.forget(child)
        elif by != asked.answered_by and by not in asked.refused:
            await self._write(child, asked.model_copy(update={"refused": asked.refused | {by: resume.message_key}}))
            raise asked.refusal()
        return None

    async def _write(self, child: Child, asked: Asked) -> None:
        await asyncio.to_thread(self._control.write, f"asking/{child.id}", asked)
