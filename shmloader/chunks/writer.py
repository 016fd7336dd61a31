"""Write one chunk file, or a folder of them."""

import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from shmloader.chunks.cutter import CHUNK_BYTES, Cutter
from shmloader.chunks.folder import FILE_BYTES, FolderWriter
from shmloader.chunks.output import Output, local_path, sync
from shmloader.errors import ConfigError


class ChunkWriter:
    """Writes samples to one file, which appears under its name only when it is complete.

    Leaving the `with` block completes it. An exception discards it, and an older file stays as it was.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        chunk_bytes: int | str = CHUNK_BYTES,
        compression: str | None = None,
    ) -> None:
        self.path = local_path(path)
        if self.path.is_dir():
            raise ConfigError(f"{self.path} is a folder. Name a file, or use write_chunks.")
        self._cutter = Cutter(chunk_bytes, compression)
        self._target = self.path.resolve()
        self._target.parent.mkdir(parents=True, exist_ok=True)
        self._output = Output(self._target.with_name(f".shmloader-{os.urandom(6).hex()}.partial"))
        self._cutter.emit = self._output.add
        self._discard = weakref.finalize(self, _discard, self._output, os.getpid())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._discard()

    def write(self, sample: Any) -> None:
        """Add one sample. It is captured now, so its arrays may be refilled."""
        self.cutter().write(sample)

    def write_batch(self, batch: Any) -> None:
        """Add the samples along axis 0 of an array, a list, or a container of these."""
        self.cutter().write_batch(batch)

    def close(self) -> None:
        if not self._discard.alive:
            return
        try:
            self._cutter.finish()
            self._output.finish()
            if self._target.exists():
                sync(self._output.path)
            os.replace(self._output.path, self._target)
        finally:
            self._discard()

    def cutter(self) -> Cutter:
        if not self._discard.alive:
            raise ConfigError(f"the writer of {self.path} is closed")
        return self._cutter


def _discard(output: Output, owner: int) -> None:
    if os.getpid() == owner:  # a forked child that exits must leave its parent's file alone
        output.discard()


def write_chunks(
    samples: Iterable[Any],
    folder: str | os.PathLike[str],
    *,
    file_bytes: int | str = FILE_BYTES,
    overwrite: bool = False,
    append: bool = False,
    chunk_bytes: int | str = CHUNK_BYTES,
    compression: str | None = None,
) -> list[Path]:
    """Write the samples to files of about `file_bytes` each, and return the paths of the new files.

    The folder changes in one step, when all are complete. One that already holds chunks is refused,
    unless `overwrite` replaces them or `append` adds to them.
    """
    if isinstance(samples, Mapping | str | bytes | os.PathLike):
        raise ConfigError(
            f"write_chunks takes an iterable of samples and then the folder, but got a "
            f"{type(samples).__name__} first. For arrays by field, use ChunkWriter.write_batch."
        )
    try:
        samples = iter(samples)
    except TypeError as error:
        raise ConfigError(
            f"write_chunks needs an iterable ({error}). For a source, pass a Loader of it."
        ) from error
    with FolderWriter(folder, file_bytes, chunk_bytes, compression, overwrite, append) as writer:
        writer.cutter().write_all(samples)
    return writer.paths
