"""Ends every process that one Child started. Takes the mark in its environment and the folder where it starts.

OpenHands replaces neither a shell nor an ACP agent that has died, so those stay, with nothing left to do.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SERVER = os.getppid()
_ROUNDS, _ROUNDS_FOR_SHELLS = 10, 5
_ROUND_SEC, _STILL_SEC = 1.5, 0.2


class Process(NamedTuple):
    pid: int
    parent: int
    session: int
    state: str
    argv: list[str]
    environment: list[str]

    def link(self, name: str) -> str:
        with suppress(OSError):
            return os.readlink(f"/proc/{self.pid}/{name}")
        return ""

    @property
    def is_terminal(self) -> bool:
        return self.parent == SERVER and self.argv[1:] == ["-i"] and self.link("fd/0").startswith("/dev/pts/")

    @property
    def is_agent(self) -> bool:
        return self.parent == SERVER and self.link("fd/0").startswith(("pipe:", "socket:"))

    def is_tmux_in(self, folder: str) -> bool:
        """OpenHands gives each conversation a tmux server, which keeps the arguments that started it."""
        words = "\0".join(self.argv)
        return self.pid == self.session and "\0-sopenhands-" in words and f"\0-c\0{folder}\0" in words


def _words(path: Path) -> list[str]:
    with suppress(PermissionError):
        return os.fsdecode(path.read_bytes()).rstrip("\0").split("\0")
    return []


def everything() -> list[Process]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent, _, session = os.fsdecode((folder / "stat").read_bytes()).rpartition(")")[2].split()[:4]
            if state != "Z":
                argv, environment = _words(folder / "cmdline"), _words(folder / "environ")
                found.append(Process(int(folder.name), int(parent), int(session), state, argv, environment))
    return found


def shells_among(processes: list[Process], mark: str, folder: str) -> set[int]:
    tmux = {one.pid for one in processes if one.is_tmux_in(folder)}
    shells = {one.pid for one in processes if one.parent in tmux or (one.is_terminal and mark in one.environment)}
    if shells or any(one.is_agent and mark in one.environment for one in processes):
        return shells
    # A profile's terminal cannot be marked. Without tmux it can only be known as the one that stands in the folder.
    name = mark.partition("=")[0]
    unmarked = [one for one in processes if one.is_terminal and not any(v.startswith(name) for v in one.environment)]
    inside = {one.pid for one in unmarked if f"{one.link('cwd')}/".startswith(f"{os.path.realpath(folder)}/")}
    return inside if len(inside) == 1 else set()


def started_among(processes: list[Process], shells: set[int], mark: str, folder: str) -> set[int]:
    """A process can leave its parent, its session or its environment behind, but seldom all three."""
    tmux = [f",{one.pid}," for one in processes if one.is_tmux_in(folder)]
    marked = [
        one
        for one in processes
        if mark in one.environment or any(v.startswith("TMUX=") and pid in v for v in one.environment for pid in tmux)
    ]
    family, size = shells | {one.pid for one in marked}, 0
    while len(family) > size:
        size = len(family)
        sessions = {one.session for one in processes if one.pid in family} - {os.getsid(SERVER)}
        family |= {one.pid for one in processes if one.parent in family or one.session in sessions}
    # An ACP agent gives each command a session of its own. What shares the agent's is part of it.
    agents = {one.session for one in marked if one.is_agent}
    return family - shells - {one.pid for one in processes if one.session in agents}


def send(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def falls_still(shells: set[int], mark: str, folder: str) -> bool:
    """A shell runs a few programs to print its prompt, and those must be left to end."""
    began = busy_at = time.monotonic()
    while busy_at < began + _ROUND_SEC:
        processes, now = everything(), time.monotonic()
        if started_among(processes, shells, mark, folder) or any(o.pid in shells and o.state == "R" for o in processes):
            busy_at = now
        elif now > busy_at + _STILL_SEC:
            return True
        time.sleep(0.05)
    return False


def end_all(mark: str, folder: str) -> bool:
    shells = shells_among(everything(), mark, folder)
    for number in range(_ROUNDS):
        started = started_among(everything(), shells, mark, folder)
        # The shells first, or one would go on to the next command of its line.
        send(shells, signal.SIGINT if number < _ROUNDS_FOR_SHELLS else signal.SIGKILL)
        send(started | started_among(everything(), shells, mark, folder), signal.SIGKILL)
        if falls_still(shells, mark, folder):
            return True
    return False


if __name__ == "__main__" and not end_all(*sys.argv[1:]):
    sys.exit("some of them outlive SIGKILL, or belong to another user")
