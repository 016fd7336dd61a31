"""Ranges of bytes from a local file or a URL. Every failure is a `ChunkError`."""

import logging
import os
import posixpath
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Self

import numpy as np
from msgpack import UnpackException
from xxhash import xxh3_64, xxh3_64_intdigest

from shmloader.arrays import Bytes
from shmloader.errors import ChunkError, ConfigError, SampleError

log = logging.getLogger("shmloader")

checksum = xxh3_64_intdigest

MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    UnpackException,
    struct.error,
    SampleError,
)
"""What msgpack, NumPy and our own parsers raise for content that makes no sense."""

_URL = re.compile(r"([a-z][\w+.-]*::)*[a-z][\w+.-]*://", re.IGNORECASE)


def joint_checksum(parts: Iterable[Any]) -> int:
    """The `checksum` of the parts, end to end."""
    digest = xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.intdigest()


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def name_of(path: str) -> str:
    """The last part of a path. In a chain such as "zip://a/b::s3://bucket/c.zip", that is "b"."""
    return posixpath.basename(split_chain(path)[1] if is_url(path) else path)


def split_chain(url: str) -> list[str]:
    """What comes before the first full URL in one of fsspec's chains, that URL, and what comes after."""
    return re.split(r"([\w+.-]+://.*?)(?=::\w+://|$)", url, maxsplit=1)


def place(path: str, offset: int) -> str:
    return f"{path} at offset {offset}"


class File:
    path: str

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        pass

    def size(self) -> int:
        raise NotImplementedError

    def read(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes."""
        raise NotImplementedError

    def array(self, offset: int, size: int) -> Bytes:
        """Exactly `size` bytes, which may be read-only."""
        return np.frombuffer(self.read(offset, size), np.uint8)

    def error(self, offset: int, cause: str) -> ChunkError:
        return ChunkError(f"{place(self.path, offset)}: {cause}")

    def cut(self, offset: int) -> ChunkError:
        return self.error(offset, "the file ends too soon: it was cut or replaced after it was opened")

    def check(self, offset: int, data: Any, expected: int, what: str) -> None:
        if checksum(data) != expected:
            raise self.mismatch(offset, what)

    def mismatch(self, offset: int, what: str) -> ChunkError:
        return self.error(
            offset, f"{what} fails its checksum: the file is damaged or has changed. Restore or rewrite it."
        )

    def malformed(self, offset: int, what: str, error: Exception) -> ChunkError:
        return self.error(offset, f"{what} cannot be read: {str(error) or type(error).__name__}")


class LocalFile(File):
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise self._unreadable(0, error) from error

    def close(self) -> None:
        os.close(self.descriptor)

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def read(self, offset: int, size: int) -> bytes:
        try:
            data = os.pread(self.descriptor, size, offset)
        except OSError as error:
            raise self._unreadable(offset, error) from error
        return data if len(data) == size else self.array(offset, size).tobytes()

    def array(self, offset: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        self.read_into(offset, data.data)
        return data

    def read_into(self, offset: int, out: memoryview) -> None:
        try:
            while (count := os.preadv(self.descriptor, (out,), offset)) < len(out):
                if not count:
                    raise self.cut(offset)
                out, offset = out[count:], offset + count
        except OSError as error:
            raise self._unreadable(offset, error) from error

    def _unreadable(self, offset: int, error: OSError) -> ChunkError:
        return self.error(offset, f"the file cannot be read: {error.strerror}")


class RemoteFile(File):
    def __init__(self, url: str) -> None:
        self.path = url
        self._filesystem, self._name = filesystem_of(url)

    def size(self) -> int:
        with reaching(self.path):
            size: int | None = self._filesystem.size(self._name)
        if size is None:
            raise self.error(0, "the server does not tell the file's size. Download it first.")
        return size

    def read(self, offset: int, size: int) -> bytes:
        if not size:
            return b""
        with reaching(place(self.path, offset)):
            data: bytes = self._filesystem.cat_file(self._name, start=offset, end=offset + size)
        if len(data) > size:
            _warn_of_whole_reads(self.path.rpartition("/")[0])
            data = data[offset : offset + size]
        if len(data) < size:
            raise self.cut(offset + len(data))
        return data


def open_file(path: str) -> File:
    return RemoteFile(path) if is_url(path) else LocalFile(path)


def filesystem_of(url: str) -> tuple[Any, str]:
    """The fsspec file system, which fsspec keeps one of in each process, and the path in it."""
    try:
        import fsspec

        filesystem, name = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise ConfigError(
            f"{url} cannot be opened ({error}). URLs need `pip install 'shmloader[remote]'`, "
            "and the package for their protocol, such as s3fs or gcsfs."
        ) from error
    return filesystem, name


@contextmanager
def reaching(where: str) -> Iterator[None]:
    """What is left after fsspec's retries is an `OSError`, or an error of the protocol's own client."""
    try:
        yield
    except (ChunkError, ConfigError):
        raise
    except Exception as error:
        cause = error.__cause__ or error
        raise ChunkError(f"{where} cannot be read: {type(cause).__name__}: {cause}") from error


@cache
def _warn_of_whole_reads(folder: str) -> None:
    log.warning("%s ignores range requests, so every read fetches a whole file. Download the files.", folder)
