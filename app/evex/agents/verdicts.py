"""What `evex doctor` found when it tried each CLI's sandbox on this machine. All of this blocks."""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from evex.core.errors import EvexError
from evex.core.model import Model
from evex.core.sandbox import Sandbox
from evex.system.files import write_durably


class TrialVerdict(Model):
    version: str = ""
    faults: dict[Sandbox, str] = Field(default_factory=dict)  # the cause and the fix, for each level that failed

    def refusal(self, agent: str, version: str, sandbox: Sandbox) -> EvexError | None:
        if version != self.version or sandbox not in self.faults:
            return None
        return EvexError(
            "SANDBOX_UNAVAILABLE",
            f"{agent} failed its trial as {sandbox} on this machine. {self.faults[sandbox]} Then run `evex doctor`.",
        )


def read_verdict(state_dir: Path, agent: str) -> TrialVerdict:
    with suppress(OSError, ValueError):
        return TrialVerdict.model_validate_json(_file(state_dir, agent).read_bytes())
    return TrialVerdict()


def keep_verdict(state_dir: Path, agent: str, verdict: TrialVerdict) -> None:
    _file(state_dir, agent).parent.mkdir(exist_ok=True)
    write_durably(_file(state_dir, agent), json.dumps(verdict.model_dump()).encode())


def _file(state_dir: Path, agent: str) -> Path:
    return state_dir / "verdicts" / f"{agent}.json"
