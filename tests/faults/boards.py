"""A workboard in a fault run: two writers side by side, and a third that needs both."""

import json
from contextlib import suppress

from evex.demo.script import reply, script, shell
from tests.faults.work import PATIENCE_SEC, persist
from tests.rigs import until
from tests.rigs.boards import ACCEPTED, writer
from tests.rigs.repos import git


class Board:
    def __init__(self, main, name):
        self.main, self.name, self.id = main, name, None
        self.keys = [f"{name}-{part}" for part in ("left", "right", "join")]
        self.reviews = {key: script(reply(f"{ACCEPTED} {key}")) for key in self.keys}
        # The model follows the last script in its prompt, so a report carries its reviewer's.
        self.works = {
            key: script(shell(f"echo {key} > {key}.txt"), reply(f"## Summary\nDone.\n## Risks\n{review}"))
            for key, review in self.reviews.items()
        }

    async def news(self, kind):
        return [one for one in await self.main.received() if (one["id"], one["kind"]) == (self.id, f"WORKBOARD_{kind}")]

    async def drive(self):
        *sides, join = self.keys
        items = [
            writer(key, instructions=self.works[key], depends_on=sides if key == join else []) for key in self.keys
        ]
        plan = {"title": self.name, "objective": "Write three files.", "items": items, "idempotency_key": self.name}
        self.id = (await persist(lambda: self.main.call("create_workboard", **plan)))["workboard_id"]
        await persist(
            lambda: self.main.call("run_workboard", workboard_id=self.id, wait_sec=0, idempotency_key=self.name)
        )

        async def has_ended():
            return await self.news("FINISHED") or await self.news("NEEDS_DECISION")

        with suppress(AssertionError):  # the audit says what is missing
            await until(has_ended, timeout=PATIENCE_SEC)

    async def judge(self, model):
        """A turn that a crash cuts short is rightly repeated, but not one whose result has gone to review."""
        finished, found = await self.news("FINISHED"), {}
        branch = finished and finished[0]["integration"]["branch"]
        files = git(self.main.bridge.project, "ls-tree", "--name-only", branch).split() if branch else []
        prompts = [json.dumps(request.body) for request in model.requests]
        found["lost"] = [key for key in self.keys if f"{key}.txt" not in files]
        found["repeated"] = [self.name] if len(finished) > 1 else []
        found["run_twice"] = [key for key in self.keys if self.ran_after_its_review(key, prompts)]
        return found

    def ran_after_its_review(self, key, prompts):
        in_review = [self.reviews[key] in prompt for prompt in prompts if f"# The item: {key}" in prompt]
        return in_review != sorted(in_review)
