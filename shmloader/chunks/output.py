"""A file of ours while it is being written."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from shmloader.chunks.chunk import Encoded
from shmloader.chunks.index import HEADER, IndexBuilder
from shmloader.chunks.storage import is_url
from shmloader.errors import ConfigError

_MOST_BUFFERS = os.sysconf("SC_IOV_MAX")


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

    def add(self, chunk: Encoded) -> None:
        self._write(chunk.parts)
        self.index.add(chunk)

    def finish(self) -> None:
        self._write(self.index.ending())
        self._file.close()

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        self.path.unlink(missing_ok=True)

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
