"""Write a set of files to a folder, all or nothing. `members` explains how."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Self

from shmloader import checks
from shmloader.chunks.chunk import Encoded
from shmloader.chunks.cutter import Cutter, checked_chunk_bytes
from shmloader.chunks.finding import data_files_in
from shmloader.chunks.index import Edges
from shmloader.chunks.members import MANIFEST, STAGING, Manifest, check_whole, is_member, member_name
from shmloader.chunks.output import Output, local_path, sync
from shmloader.chunks.storage import log, open_file
from shmloader.errors import ConfigError

FILE_BYTES = 256 << 20

_LOCK = "lock"


class FolderWriter:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        file_bytes: int | str,
        chunk_bytes: int | str,
        compression: str | None,
        overwrite: bool = False,
        append: bool = False,
    ) -> None:
        if checks.flag("overwrite", overwrite) & checks.flag("append", append):
            raise ConfigError("overwrite and append exclude each other: choose one")
        self.paths: list[Path] = []
        self._folder = local_path(folder)
        if self._folder.exists() and not self._folder.is_dir():
            raise ConfigError(f"{self._folder} is a file. Name a folder, or use ChunkWriter.")
        self.staging = self._folder / STAGING
        """Scratch files may go here. They are removed with it, or by the next writer after a kill."""
        self._overwrite, self._append = overwrite, append
        self._file_bytes = checks.byte_count("file_bytes", file_bytes)
        self._cutter = Cutter(min(checked_chunk_bytes(chunk_bytes), self._file_bytes), compression)
        self._cutter.emit = self._add
        self._output: Output | None = None
        self._files = 0

    def __enter__(self) -> Self:
        self._made_folder = not self._folder.exists()
        self._lock()
        try:
            self._settle()
            self._first, self._removed = self._survey()
        except BaseException:
            self._release()
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self.finish()
                self._commit()
        finally:
            self._release()

    def cutter(self) -> Cutter:
        return self._cutter

    def finish(self) -> None:
        """Complete the files, which are still hidden."""
        self._cutter.finish()
        if not self._files and not self._first:
            self._next_file()  # so that the folder reads as empty, and not as missing
        self._finish_file()

    def _add(self, chunk: Encoded) -> None:
        output = self._output
        if output is None or output.index.size + chunk.size > self._file_bytes:
            output = self._next_file()
        output.add(chunk)

    def _next_file(self) -> Output:
        self._finish_file()
        self._output = Output(self.staging / str(self._files))
        self._files += 1
        return self._output

    def _finish_file(self) -> None:
        if self._output is not None:
            self._output.finish()
            self._output = None

    def _lock(self) -> None:
        self.staging.mkdir(parents=True, exist_ok=True)
        self._lock_file = open(self.staging / _LOCK, "ab")  # noqa: SIM115
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(self._lock_file.fileno()).st_nlink:  # its holder has just removed it
                raise BlockingIOError
        except BlockingIOError:
            self._lock_file.close()
            raise ConfigError(
                f"another writer is at work in {self._folder}. Give each writer a subfolder of its own."
            ) from None

    def _survey(self) -> tuple[int, list[str]]:
        """The number of the first new file, and the files to remove."""
        present = data_files_in(self._folder)
        if self._append:
            manifest = self._manifest()
            return check_whole(str(self._folder), present, manifest.total if manifest else 0), []
        if present and not self._overwrite:
            raise ConfigError(
                f"{self._folder} already holds chunks, such as {present[0]}. "
                "Choose another folder, or say to overwrite or append."
            )
        ours = {name: is_member(name) or _is_ours(self._folder / name) for name in present}
        if others := [name for name in present if not ours[name]]:
            log.warning("%s keeps files of other programs, which are read with it: %s", self._folder, others)
        return 0, [name for name in present if ours[name]]

    def _commit(self) -> None:
        total = self._first + self._files
        names = [member_name(number, total) for number in range(self._first, total)]
        for number, name in enumerate(names):
            os.replace(self.staging / str(number), self.staging / name)
            if self._removed:
                sync(self.staging / name)
        self._write_manifest(Manifest(total, names, sorted(set(self._removed) - set(names))))
        self._settle()
        self.paths = [self._folder / name for name in names]

    def _settle(self) -> None:
        """Carry out the manifest, which a killed writer may have left, and drop what it does not name."""
        if (manifest := self._manifest()) is not None and (manifest.added or manifest.removed):
            for name in manifest.added:
                with suppress(FileNotFoundError):
                    os.replace(self.staging / name, self._folder / name)
            for name in manifest.removed:
                (self._folder / name).unlink(missing_ok=True)
            if len(manifest.added) < manifest.total:
                self._write_manifest(Manifest(manifest.total, [], []))
            else:
                (self._folder / MANIFEST).unlink()
        for path in self.staging.iterdir():
            if path.name != _LOCK:
                path.unlink()

    def _manifest(self) -> Manifest | None:
        path = self._folder / MANIFEST
        return Manifest.decode(str(path), path.read_bytes()) if path.exists() else None

    def _write_manifest(self, manifest: Manifest) -> None:
        (draft := self.staging / MANIFEST).write_bytes(manifest.encode())
        os.replace(draft, self._folder / MANIFEST)

    def _release(self) -> None:
        with self._lock_file:
            if self._output is not None:
                self._output.discard()
            manifest = self._manifest()
            if manifest is None or not manifest.added:  # else the hidden files are part of the set
                shutil.rmtree(self.staging, ignore_errors=True)
        if self._made_folder:
            with suppress(OSError):
                self._folder.rmdir()


def _is_ours(path: Path) -> bool:
    with open_file(str(path)) as file:
        return Edges.of(file).is_ours()
