"""Follows what a CLI prints during a turn."""

import json
import re
from abc import ABC, abstractmethod
from contextlib import suppress

from evex.agents.launch import Launch
from evex.core.backend import Counts, Job, Report
from evex.core.model import Json

_FIT_FOR_ARGV = re.compile(r"[A-Za-z0-9][ -~]{0,199}")
_SHORTEST_SECRET = 12  # local model servers take words such as `ollama` for a key


class Reader(ABC):
    """Follows the events of one turn."""

    def __init__(self, job: Job, report: Report, launch: Launch) -> None:
        self.job = job
        self.report = report
        self.launch = launch
        self.native_id: str | None = None
        self.succeeded = False
        self.error: str | None = None
        self.max_bytes = launch.program.settings.limits.max_output_bytes
        self._pieces: list[str] = []
        self._secrets = [job.native_id, *launch.secret_variables.values()]

    @abstractmethod
    def read(self, event: Json) -> None: ...

    async def confirm(self) -> None:  # noqa: B027
        """Once the CLI has ended: take back a success that its events gave no reason to doubt."""

    def read_line(self, line: bytes) -> None:
        # Warnings, banners and events of an unexpected shape are noise. Some of it has no line break of its own.
        if (start := line.find(b'{"')) >= 0:
            with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                self.read(json.loads(line[start:].decode(errors="replace")))

    def begin(self, native_id: str) -> None:
        if _FIT_FOR_ARGV.fullmatch(native_id) and native_id != self.native_id:
            self.native_id = native_id
            self._secrets.append(native_id)
            self.report.remember(native_id)

    def say(self, text: str, *, continued: bool = False) -> None:
        """The last thing that the agent says is its answer."""
        self.tell(text)
        if not continued:
            self._pieces.clear()
        self._pieces.append(text)

    def tell(self, activity: str) -> None:
        if line := " ".join(self.redact(activity)[:200].split()):
            self.report.progress(line)

    def count(self, usage: Json, *, cumulative: tuple[str, ...] = ()) -> None:
        known: Counts = {name: n for name, n in usage.items() if isinstance(n, int | float) and 0 <= n < 2**53}
        self.report.totals = {name: known[name] for name in cumulative if name in known}
        for name, total in self.report.totals.items():
            before = self.job.totals.get(name, 0)
            known[name] = round(total - before, 9) if total >= before else total
        self.report.usage = known

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            if secret and len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[hidden]")
        return text

    def close(self, stderr: bytearray) -> None:
        self.report.output = self.redact("".join(self._pieces))
        self.report.stderr = self.redact(stderr.decode(errors="replace"))


class GiveUp(Exception):
    """Raised by a reader when the CLI would go on retrying something that will not work."""
