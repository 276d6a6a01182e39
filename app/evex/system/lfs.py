"""Git LFS without the network: pointers, stores of objects, and a filter for git to run.

`git-lfs` obeys a repository's `.lfsconfig`, downloads from where that says, and fails where it cannot write. So git is
given this file in its place, as a long-running filter process (see gitattributes). It imports nothing of EVEX's.
"""

import errno
import hashlib
import io
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

PYTHON = os.path.realpath(sys.executable)  # outside any virtualenv, which a sandbox may not see
MAX_POINTER_BYTES = 1024
MISSING = "evex-lfs: no object for "  # starts a line on stderr, which ends with the path
_VERSION = "version https://git-lfs.github.com/spec/v1\n"
_POINTER = re.compile(rb"version https://\S+\r?\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\r?\nsize \d+\s*")
_MAX_PACKET_BYTES = 65516
_FLUSH = b"0000"


def command(stores: Sequence[Path]) -> list[str]:
    """The filter. It keeps new objects in the first store, and also brings there those that it finds in another."""
    return [PYTHON, "-I", "-S", __file__, *map(str, stores)]


def needed_files() -> list[Path]:
    """What a sandbox must be able to read to run the filter."""
    return [Path(sys.base_prefix), Path(__file__)] if not Path.home().is_relative_to(sys.base_prefix) else []


def object_id(content: bytes) -> str | None:
    """What the content points to, if it is a pointer."""
    pointer = _POINTER.fullmatch(content) if len(content) <= MAX_POINTER_BYTES else None
    return pointer[1].decode() if pointer else None


def copy_object(oid: str, origin: Path, target: Path) -> bool:
    """Whether the target store has the object now."""
    for store in (target, origin):
        if content := _open_object(store, oid):
            with content:
                if store != target:
                    _keep(content, target, oid)
            return True
    return False


def _place(store: Path, oid: str) -> Path:
    return store / oid[:2] / oid[2:4] / oid


def _open_object(store: Path, oid: str) -> IO[bytes] | None:
    """An agent may be able to write a store, so content counts only if it has the hash that it is filed under."""
    try:
        file = open(os.open(_place(store, oid), os.O_RDONLY | os.O_NONBLOCK), "rb")  # noqa: SIM115
    except OSError:
        return None
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and hashlib.file_digest(file, "sha256").hexdigest() == oid:
        file.seek(0)
        return file
    file.close()
    return None


def _keep(content: IO[bytes], store: Path, oid: str) -> None:
    place = _place(store, oid)
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=place.parent) as folder, Path(folder, oid).open("wb") as draft:
        shutil.copyfileobj(content, draft)
        draft.flush()
        os.fsync(draft.fileno())
        os.replace(draft.name, place)


def _clean(content: IO[bytes], stores: Sequence[Path]) -> IO[bytes]:
    digest = hashlib.sha256()
    while chunk := content.read(2**20):
        digest.update(chunk)
    oid, size = digest.hexdigest(), content.tell()
    content.seek(0)
    try:
        if stores and not _place(stores[0], oid).exists():
            _keep(content, stores[0], oid)
    except OSError as error:
        # A sandbox that cannot write here cannot commit either, and `git status` needs only the pointer.
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise
    return io.BytesIO(f"{_VERSION}oid sha256:{oid}\nsize {size}\n".encode())


def _smudge(oid: str, stores: Sequence[Path]) -> IO[bytes] | None:
    if stores and (content := _open_object(stores[0], oid)):
        return content
    if any(copy_object(oid, other, stores[0]) for other in stores[1:]):
        return _open_object(stores[0], oid)
    return None


def _filtered(request: dict[bytes, bytes], content: IO[bytes], stores: Sequence[Path]) -> IO[bytes]:
    content.seek(0)
    start = content.read(MAX_POINTER_BYTES + 1)
    content.seek(0)
    oid = object_id(start)
    if request[b"command"] == b"clean":
        return _clean(content, stores) if start and not oid else content
    if oid and (found := _smudge(oid, stores)):
        return found
    if oid:
        print(MISSING + request[b"pathname"].decode(errors="replace"), file=sys.stderr)
    return content


def _packets() -> Iterator[bytes]:
    """Up to the next flush packet."""
    while length := int(sys.stdin.buffer.read(4) or _FLUSH, 16):
        yield sys.stdin.buffer.read(length - 4)


def _send(packets: Iterator[bytes] | Sequence[bytes]) -> None:
    for packet in packets:
        sys.stdout.buffer.write(b"%04x%b" % (len(packet) + 4, packet))
    sys.stdout.buffer.write(_FLUSH)
    sys.stdout.buffer.flush()


def _serve(stores: Sequence[Path]) -> None:
    for answer in ([b"git-filter-server\n", b"version=2\n"], [b"capability=clean\n", b"capability=smudge\n"]):
        list(_packets())
        _send(answer)
    while request := dict(line.removesuffix(b"\n").partition(b"=")[::2] for line in _packets()):
        with tempfile.SpooledTemporaryFile(2**24) as content:
            for packet in _packets():
                content.write(packet)
            with _filtered(request, content, stores) as result:
                _send([b"status=success\n"])
                _send(iter(lambda: result.read(_MAX_PACKET_BYTES), b""))
                _send([])


if __name__ == "__main__":
    _serve([Path(store) for store in sys.argv[1:]])
