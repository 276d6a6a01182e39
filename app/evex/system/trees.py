"""Finds and ends everything that a program started.

Parent ids, groups and sessions all fail at this: a process sheds them with `setsid` and a second fork. So each program
gets a mark, a random number that its descendants inherit and that no reused pid has. On Linux the mark is the soft
limit on file locks, which the kernel ignores and which survives `env -i`. Elsewhere it is a variable.
"""

import asyncio
import os
import secrets
import sys
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

_SPAN = 2**48
_TURN_MARKS = range(0x3E7E * _SPAN, 0x3E7F * _SPAN)
_VARIABLE = "EVEX_PROCESS_MARK"
_RLIMIT_LOCKS = 10
_GONE = (psutil.Error, OSError, ValueError)

if sys.platform == "linux":
    import resource

    _lending = threading.Lock()  # held while this process carries the mark of its next child

    @contextmanager
    def marking(mark: int, env: Mapping[str, str]) -> Iterator[Mapping[str, str]]:
        """A process started in this block, with the environment that it gives, has the mark from its first moment."""
        with _lending:
            ours = resource.getrlimit(_RLIMIT_LOCKS)
            resource.setrlimit(_RLIMIT_LOCKS, (mark, ours[1]))
            try:
                yield env
            finally:
                resource.setrlimit(_RLIMIT_LOCKS, ours)

    def _mark_of(pid: int) -> int:
        return 0 if pid == os.getpid() else resource.prlimit(pid, _RLIMIT_LOCKS)[0]

else:

    @contextmanager
    def marking(mark: int, env: Mapping[str, str]) -> Iterator[Mapping[str, str]]:
        yield {**env, _VARIABLE: str(mark)}

    def _mark_of(pid: int) -> int:
        return int(psutil.Process(pid).environ().get(_VARIABLE, 0))


def new_mark(*, turn: bool = False) -> int:
    return (_TURN_MARKS.start if turn else _TURN_MARKS.stop) + secrets.randbelow(_SPAN)


def descends_from_turn(pid: int) -> bool:
    """True for the turns of any daemon, so an agent gains nothing by starting one of its own."""
    try:
        process: psutil.Process | None = psutil.Process(pid)
        while process:
            with suppress(*_GONE):
                if _mark_of(process.pid) in _TURN_MARKS:
                    return True
            process = process.parent()
    except psutil.NoSuchProcess:
        return pid > 0  # it has gone, and may have left its connection to a child; 0 is a peer in a container
    except psutil.Error:
        pass  # an ancestor that we may not inspect is not one of ours
    return False


def was_running_at(pid: int, moment: float) -> bool:
    """Whether a live process has this pid and already had it then."""
    with suppress(*_GONE):
        process = psutil.Process(pid)
        return _is_alive(process) and process.create_time() <= moment + 1  # start times are this coarse
    return False


async def end_marked(marks: Collection[int], grace_sec: float) -> None:
    """Ask the marked processes and their descendants to stop, then kill what is left."""
    # It mostly sleeps, so in the shared pool a few of these would hold up all work on the disk.
    thread = ThreadPoolExecutor(1, "stopping")
    ending = thread.submit(_end, marks, grace_sec)
    thread.shutdown(wait=False)
    await asyncio.shield(asyncio.wrap_future(ending))


def _end(marks: Collection[int], grace_sec: float) -> None:
    doomed = _find(marks)
    for process in _parents_first(doomed):
        with suppress(*_GONE):
            process.terminate()
    if doomed:
        _wait_gone(doomed, grace_sec)
        for _ in range(50):  # one may fork while it is being killed
            if not (doomed := _find(marks) | set(filter(_is_alive, doomed))):
                break
            for process in doomed:
                with suppress(*_GONE):
                    process.kill()
            _wait_gone(doomed, 0.1)


def _find(marks: Collection[int]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for pid in psutil.pids():
        try:
            if pid and _mark_of(pid) in marks and (process := psutil.Process(pid)) not in found:
                found.update([process, *process.children(recursive=True)])
        except _GONE:
            continue
    return {process for process in found if process.pid != os.getpid() and _is_alive(process)}


def _parents_first(processes: Collection[psutil.Process]) -> list[psutil.Process]:
    """A shell that outlived its command, however briefly, would report that or go on to its next one."""
    parents: dict[int, int] = {}
    for process in processes:
        with suppress(*_GONE):
            parents[process.pid] = process.ppid()

    def depth(pid: int) -> int:
        steps = 0
        while pid in parents and steps < len(parents):
            pid, steps = parents[pid], steps + 1
        return steps

    return sorted(processes, key=lambda process: depth(process.pid))


def _is_alive(process: psutil.Process) -> bool:
    with suppress(*_GONE):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _wait_gone(processes: Collection[psutil.Process], seconds: float) -> None:
    # Not `psutil.wait_procs`, which would reap our own child behind the event loop's back.
    deadline = time.monotonic() + seconds
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
