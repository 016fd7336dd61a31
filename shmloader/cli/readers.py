"""NumPy and JSON Lines files as tables, a block at a time."""

import io
import json
import math
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from shmloader.arrays import Array
from shmloader.chunks.dtypes import array_of, refuse_objects
from shmloader.chunks.fields import Fields, NoSuchField, pick
from shmloader.chunks.index import Edges
from shmloader.chunks.limits import MAX_RECORD
from shmloader.chunks.records import table_of_records
from shmloader.chunks.storage import MALFORMED, filesystem_of, is_url, open_file, place
from shmloader.chunks.values import OBJECTS
from shmloader.columns.batches import table_of_batch
from shmloader.columns.table import Table
from shmloader.errors import ChunkError, ConfigError

SUFFIXES = (".npy", ".npz", ".jsonl", ".ndjson")

Reader = Callable[[IO[bytes], Fields], Iterator[Table]]

_BLOCK = 1 << 20
_BAD_CONTENT = (*MALFORMED, EOFError, SyntaxError, TokenError, RuntimeError, zipfile.BadZipFile, zlib.error)


def reader_of(path: str) -> Reader | None:
    """None for MessagePack."""
    with open_file(path) as file:
        edges = Edges.of(file)
    if edges.is_ours():
        return None
    name = path.lower()
    if edges.first.startswith(np.lib.format.MAGIC_PREFIX) or name.endswith(".npy"):
        return _read_npy
    if edges.first.startswith(b"PK\x03\x04") or name.endswith(".npz"):
        return _read_npz
    if edges.first.startswith(b'{"') or name.endswith((".jsonl", ".ndjson", ".json")):
        return _read_json_lines
    return None


def read_tables(
    path: str, reader: Reader, fields: Fields, advance: Callable[[int], object]
) -> Iterator[Table]:
    """`advance` is told of the bytes as they are read."""
    with _open(path) as stream:
        done = 0
        try:
            for table in reader(stream, fields):
                yield pick(table, fields)
                advance(stream.tell() - done)
                done = stream.tell()
        except NoSuchField as error:
            raise ConfigError(f"{path}: {error}") from None
        except _BAD_CONTENT as error:
            # Text is read ahead, so its errors give the line instead.
            where = path if reader is _read_json_lines else place(path, stream.tell())
            raise ChunkError(f"{where}: {error}") from error


def _open(path: str) -> IO[bytes]:
    if not is_url(path):
        return open(path, "rb")
    filesystem, name = filesystem_of(path)
    stream: IO[bytes] = filesystem.open(name, "rb")
    return stream


def _read_json_lines(stream: IO[bytes], fields: Fields) -> Iterator[Table]:
    text = io.TextIOWrapper(stream, encoding="utf-8-sig")
    records: list[Any] = []
    size = values = 0
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD), ""), 1):
            if line.isspace():
                continue
            if size >= _BLOCK:
                yield table_of_records(records, arrays=False)
                records, size = [], 0
            try:
                records.append(json.loads(line))
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"line {number}, column {error.pos + 1} is not JSON ({error.msg}). "
                    "JSON Lines has one whole value on each line."
                ) from error
            size, values = size + len(line), values + 1
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 ({error.reason}). Save it as UTF-8.") from error
    finally:
        text.detach()
    if values == 1 and type(records[0]) is list and {dict}.issuperset(map(type, records[0])):
        records = records[0]  # a lone array of maps holds the samples, as in MessagePack
    if records:
        yield table_of_records(records, arrays=False)


class _Rows:
    """The rows of one array in a .npy stream, in order."""

    def __init__(self, stream: IO[bytes], cleanup: ExitStack) -> None:
        self._stream = stream
        version = np.lib.format.read_magic(stream)
        if version not in ((1, 0), (2, 0)):
            raise ValueError(f"version {version[0]} of .npy is not read. Give the fields ASCII names.")
        read = (
            np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        )
        self.shape, is_fortran, self._dtype = read(stream)
        if self._dtype.hasobject:
            raise refuse_objects()
        self.row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize
        if self.row_bytes > MAX_RECORD or min(self.shape, default=0) < 0:
            raise ValueError(f"rows of shape {self.shape[1:]} are past the limit of {MAX_RECORD >> 30} GiB")
        self._done = 0
        self._copy = None
        if is_fortran and len(self.shape) > 1 and self.row_bytes:  # a row is spread over the whole file
            self._copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            for left in range(self.shape[0] * self.row_bytes, 0, -_BLOCK):
                self._copy.write(self._read(min(left, _BLOCK)))

    def take(self, most: int) -> Array:
        start, count = self._done, min(most, self.shape[0] - self._done)
        self._done += count
        if self._copy is None:
            return array_of(self._read(count * self.row_bytes), self._dtype, (count, *self.shape[1:]))
        whole = np.memmap(self._copy, self._dtype, "r", shape=self.shape, order="F")
        return np.array(whole[start : start + count], order="C")

    def _read(self, size: int) -> bytes:
        if len(data := self._stream.read(size)) < size:
            raise ValueError(f"the file is cut short: its header promises the shape {self.shape}")
        return data


def _read_npy(stream: IO[bytes], fields: Fields) -> Iterator[Table]:
    while True:  # `np.save` can add arrays to an open file
        with ExitStack() as cleanup:
            yield from _tables({"": _Rows(stream, cleanup)}, lambda blocks: blocks[""])
        if not stream.read(1):
            return
        stream.seek(-1, io.SEEK_CUR)


def _read_npz(stream: IO[bytes], fields: Fields) -> Iterator[Table]:
    with zipfile.ZipFile(stream) as archive, ExitStack() as cleanup:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        if lacking := set(fields or ()) - members.keys():
            raise NoSuchField(min(lacking), ((name,) for name in members))
        arrays = {
            name: _Rows(cleanup.enter_context(archive.open(member)), cleanup)
            for name, member in members.items()
            if fields is None or name in fields
        }
        yield from _tables(arrays, dict)


def _tables(arrays: dict[str, _Rows], batch_of: Callable[[dict[str, Array]], Any]) -> Iterator[Table]:
    counts = {rows.shape[:1] for rows in arrays.values()}
    if len(counts) != 1 or () in counts:
        shapes = ", ".join(f"{name} {rows.shape}".strip() for name, rows in arrays.items())
        remedy = " Choose some with --fields." * (len(arrays) > 1)
        raise ValueError(
            f"arrays must hold equally many samples along axis 0, but have the shapes {shapes}.{remedy}"
        )
    step = max(_BLOCK // max(sum(rows.row_bytes for rows in arrays.values()), 8), 1)
    for _ in range(0, counts.pop()[0], step):
        table = table_of_batch(batch_of({name: rows.take(step) for name, rows in arrays.items()}), OBJECTS)
        assert table is not None
        yield table
