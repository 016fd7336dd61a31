"""A file of ours while it is being written."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from shmloader.chunks.chunk import Encoded
from shmloader.chunks.index import HEADER, IndexBuilder
from shmloader.chunks.storage import is_url
from shmloader.errors import ConfigError

_MOST_BUFFERS = os.sysconf("SC_IOV_MAX")
_LEAST_RESERVED, _MOST_AHEAD = 4 << 20, 32 << 20
# Not `os.posix_fallocate`, which writes to every block where the file system cannot allocate.
_fallocate = getattr(ctypes.CDLL(None), "fallocate64", None)


def local_path(path: str | os.PathLike[str]) -> Path:
    if is_url(name := os.fsdecode(path)):
        raise ConfigError(f"{name} is a URL, and chunk files are written locally. Write, then upload them.")
    return Path(name).expanduser().absolute()


def sync(path: Path) -> None:
    """Wait until it is on the disk, before an older copy is given up."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Output:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.index = IndexBuilder()
        self._file = open(path, "xb", buffering=0)  # noqa: SIM115
        self._unwritten = [HEADER]
        self._reserved = 0

    def add(self, chunk: Encoded) -> None:
        self._reserve(self.index.size + chunk.size)
        self._write(chunk.parts)
        self.index.add(chunk)

    def finish(self) -> None:
        self._write(self.index.ending())
        if self._reserved:
            self._file.truncate()
        self._file.close()

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        self.path.unlink(missing_ok=True)

    def _reserve(self, size: int) -> None:
        """Writing to blocks that are already allocated is half as fast again. It may fail, and do no harm."""
        if _fallocate is not None and size > max(self._reserved, _LEAST_RESERVED):
            start, self._reserved = max(self._reserved, self.index.size), size + min(size, _MOST_AHEAD)
            _fallocate(self._file.fileno(), 0, ctypes.c_int64(start), ctypes.c_int64(self._reserved - start))

    def _write(self, parts: list[Any]) -> None:
        parts, self._unwritten = self._unwritten + parts, []
        done = 0
        while done < len(parts):
            written = os.writev(self._file.fileno(), parts[done : done + _MOST_BUFFERS])
            while done < len(parts) and written >= len(parts[done]):
                written -= len(parts[done])
                done += 1
            if written:
                parts[done] = memoryview(parts[done])[written:]
