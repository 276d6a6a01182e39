"""A host's end of stdout: writes to it, and finds out how far the host has read."""

import os
import select
import stat
import sys

LAST_READ_SEC = 1  # how long a host that has closed stdin gets to read the rest


def pause_after(waited_sec: float) -> float:
    """No system call waits for a pipe to empty, so it is looked at: soon at first, and seldom if the host is stuck."""
    return min(max(waited_sec / 4, 0.002), 0.5)


class Outlet:
    def __init__(self, descriptor: int) -> None:
        self.written = 0
        self.abandoned = False  # the host will read no more
        self._descriptor = descriptor
        self._read = 0

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                count = os.write(self._descriptor, rest)
            except BlockingIOError:  # some hosts hand over a non-blocking pipe
                select.select([], [self._descriptor], [])
            except OSError:
                self.abandoned = True
                raise
            else:
                rest, self.written = rest[count:], self.written + count

    def read_so_far(self) -> int:
        """How many bytes the host has read, at least. Where the system cannot tell, all that it was there to take."""
        if not self.abandoned:
            unread, self.abandoned = _state_of(self._descriptor)
            if unread is not None:
                self._read = max(self._read, self.written - unread)
        return self._read


def _state_of(descriptor: int) -> tuple[int | None, bool]:
    """At most how many bytes are unread, or None if the evidence has gone, and whether the reader has left."""
    if sys.platform == "win32":
        return 0, False
    import fcntl  # here, because no shim needs these two to start
    import termios

    def ask(request: int) -> int:
        return int.from_bytes(fcntl.ioctl(descriptor, request, bytes(4)), sys.byteorder)

    def trouble() -> int:
        poll = select.poll()
        poll.register(descriptor, select.POLLOUT)
        return sum(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))

    file = os.fstat(descriptor)
    if sys.platform == "linux" and stat.S_ISFIFO(file.st_mode):
        left = bool(trouble())  # first: once it has left, the count is final
        return ask(termios.FIONREAD), left
    if sys.platform == "linux" and stat.S_ISSOCK(file.st_mode):
        # The count includes the kernel's overhead. A reader that leaves empties the queue, but sets an error first.
        unread, events = ask(termios.TIOCOUTQ), trouble()
        return None if events & select.POLLERR else unread, bool(events)
    # The size of a pipe is what it holds on macOS.
    unread = file.st_size if stat.S_ISFIFO(file.st_mode) else 0
    return (None, True) if trouble() else (unread, False)
