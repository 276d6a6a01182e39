"""What is wrong with an installation, and how to mend it. These checks start no process and make no request."""

import os
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from evex.core.missions import OPENHANDS
from evex.core.model import Json
from evex.settings import Settings

_PERSONAL_FOLDERS = ("Desktop", "Documents", "Downloads", "OneDrive/Documents")


@dataclass(frozen=True)
class Finding:
    """A `note` is a limit to know of. A `warning` or a `fault` names its fix in `detail`."""

    check: str
    status: Literal["ok", "note", "warning", "fault"]
    detail: str


def local_findings(settings: Settings) -> Iterator[Finding]:
    for root in settings.allowed_roots:
        yield _root(root)
    yield _state(settings.state_dir)
    if not shutil.which("git"):
        yield Finding("git", "warning", "git is not on PATH. Install it to use Missions and workboards.")


def agent_findings(probes: list[Json]) -> Iterator[Finding]:
    enabled = [probe for probe in probes if probe["enabled"] and probe["id"] != OPENHANDS]  # which has its own
    if not enabled:
        yield Finding("agents", "fault", "No agent is on. Install one, then run `evex setup --enable NAME`.")
    for probe in enabled:
        check = f"agent {probe['id']}"
        if probe["problem"]:
            yield Finding(check, "fault", probe["problem"])
        else:
            yield Finding(check, "ok", f"{probe['version']}; sandboxes: {', '.join(probe['sandboxes'])}")
        yield from (Finding(check, "note", limit) for limit in probe["limits"])


def board_findings(summaries: list[Json]) -> Iterator[Finding]:
    for board in summaries:
        if board["activity"] == "needs_decision":
            yield Finding(
                "workboard", "warning", f"Workboard {board['workboard_id']} needs a decision. Call get_workboard."
            )


def spending_findings(budget: Json, approvals: list[Json]) -> Iterator[Finding]:
    if error := budget.get("error"):
        yield Finding("ledger", "fault", error["message"])
    if budget.get("remaining_cents") == 0:
        yield Finding("budget", "warning", "The cap is used up. Raise policy.cumulativeRemoteCost.maxReservedCents.")
    if approvals:
        yield Finding(
            "approvals", "warning", f"Requests not yet decided or used: {len(approvals)}. See `evex approve`."
        )


def _root(root: Path) -> Finding:
    home = Path.home().resolve()
    if not root.is_dir():
        return Finding("root", "fault", f"{root} is not a directory. Create it, or take it out of allowedRoots.")
    if home.is_relative_to(root) or root in [home / name for name in _PERSONAL_FOLDERS]:
        return Finding("root", "warning", f"{root} holds more than code. Narrow allowedRoots to your projects.")
    return Finding("root", "ok", str(root))


def _state(folder: Path) -> Finding:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return Finding("state", "fault", f"{folder} cannot be written. Point stateDir at a folder of your own.")
    if os.name == "posix" and nearest == folder and stat.S_IMODE(folder.stat().st_mode) & 0o077:
        return Finding("state", "warning", f"Other users can look into {folder}. Run `chmod 700` on it.")
    return Finding("state", "ok", str(folder))
