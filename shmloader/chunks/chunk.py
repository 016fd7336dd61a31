"""One chunk of our own format: a head, then a `bin` of raw bytes for each column.

The index holds the checksum of the head, and the head those of the columns. A column of large rows
has one for each row, so that a row can be read by itself.
"""

import math
import struct
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import msgpack
import numpy as np

from shmloader.arrays import Bytes, Ints
from shmloader.chunks.fields import Fields, Selection, pick_from_samples, stored_selection
from shmloader.chunks.joining import joined_shape
from shmloader.chunks.limits import MAX_DECODED
from shmloader.chunks.storage import File, LocalFile, checksum, joint_checksum
from shmloader.columns.column import LARGE_ROW, Column
from shmloader.columns.filed import DeferredColumn, Filed
from shmloader.columns.leaves import Leaf
from shmloader.columns.table import Schema, Table

_BIN = struct.Struct(">BI")
_BIN_32 = 0xC6
_LONG_COLUMN = 64 << 10
"""From this size, a copy costs more than opening the file again."""


class Extent(NamedTuple):
    """Where a chunk lies. In another program's file, all of it counts as its head."""

    offset: int
    size: int
    head_size: int
    samples: int
    checksum: int


class Encoded(NamedTuple):
    schema: bytes
    samples: int
    parts: list[Any]
    """The head, then buffers that may be the caller's own memory."""
    size: int
    column_bytes: list[int]
    lengths: list[int | bytes | None]


def pack_ints(numbers: Ints) -> bytes:
    """Unsigned and little-endian, in the narrowest width that holds them all."""
    return numbers.astype(np.min_scalar_type(int(numbers.max())).newbyteorder("<")).tobytes()


def unpack_ints(packed: bytes, count: int) -> Ints:
    return np.frombuffer(packed, f"<u{len(packed) // count}").reshape(count).astype(np.int64)


def encode_chunk(schema: bytes, tables: Sequence[Table], compressor: Any) -> Encoded:
    """One chunk of the tables' samples. They all have the schema."""
    count = sum(table.count for table in tables)
    heads, parts, sizes = [], [], []
    lengths: list[int | bytes | None] = []
    for i, leaf in enumerate(tables[0].schema.leaves):
        columns = [table.columns[i] for table in tables]
        shape = joined_shape(columns)
        sizes.append(size := sum(column.nbytes() for column in columns))
        stored: list[Any]
        check: int | bytes
        if compressor is None and size >= LARGE_ROW * count:
            stored = [row for column in columns for row in _rows(column)]
            check = struct.pack(f"<{count}Q", *map(checksum, stored))
        else:
            stored = [column.packed() for column in columns]
            stored = stored if compressor is None else [compressor.compress(b"".join(stored))]
            check = joint_checksum(stored)
        stored_size = sum(map(len, stored))
        parts += [_BIN.pack(_BIN_32, stored_size), *stored]
        heads.append([shape if isinstance(shape, tuple) else pack_ints(shape), stored_size, check])
        if not (leaf.stacks and leaf.ndim):
            lengths.append(None)
        else:
            lengths.append(shape[0] if isinstance(shape, tuple) else pack_ints(shape[:, 0]))
    codec = None if compressor is None else "zstd"
    parts.insert(0, msgpack.packb({"samples": count, "schema": schema, "codec": codec, "columns": heads}))
    return Encoded(schema, count, parts, sum(map(len, parts)), sizes, lengths)


def _rows(column: Column) -> list[Bytes]:
    spans = zip(column.row_starts().tolist(), column.sizes().tolist(), strict=True)
    return [column.data[start : start + size] for start, size in spans]


def read_chunk(
    file: File, extent: Extent, fields: Fields, leave_in: int | None = None, defer: bool = False
) -> Table:
    """With `leave_in`, large rows stay in the file, and their locators give it that number.

    With `defer`, other long columns are read only as they are copied.
    """
    start, end = extent.offset, extent.offset + extent.size
    has_large_rows = leave_in is not None and extent.size >= LARGE_ROW * extent.samples
    in_parts = fields is not None or has_large_rows or (defer and extent.size >= 2 * _LONG_COLUMN)
    whole = None if in_parts else file.array(start, extent.size)
    packed_head = file.read(start, extent.head_size) if whole is None else whole[: extent.head_size].data
    file.check(start, packed_head, extent.checksum, "a chunk")
    head = msgpack.unpackb(packed_head, use_list=False)
    selection = stored_selection(head["schema"], fields)
    starts = list(accumulate((_BIN.size + c[1] for c in head["columns"]), initial=start + extent.head_size))
    if head["samples"] != extent.samples or starts[-1] != end or starts != sorted(starts):
        raise ValueError("its head and the index disagree")

    columns: list[Column] = []
    filed: list[int] = []
    room = MAX_DECODED
    for leaf, i in zip(selection.schema.leaves, selection.columns, strict=True):
        shape, stored_size, check = head["columns"][i]
        column, size = _hollow_column(leaf, extent.samples, shape)
        if (room := room - size) < 0:
            raise ValueError(f"it would expand past the limit of {MAX_DECODED >> 30} GiB")
        by_row = type(check) is bytes
        if (size != stored_size and not head["codec"]) or (by_row and head["codec"]):
            raise ValueError("a column's size does not fit its shapes")
        at = starts[i]
        if by_row and leave_in is not None and not selection.buried:
            filed.append(len(columns))
            columns.append(_locators(column, leaf.ndim, leave_in, at + _BIN.size, check))
            continue
        if defer and in_parts and size >= _LONG_COLUMN and not (by_row or selection.buried):
            read = partial(_read_column, file.path, at, stored_size, check, head["codec"])
            columns.append(DeferredColumn(column.dtype, column.count, column.shape, _NO_DATA, read=read))
            continue
        framed = (
            file.array(at, starts[i + 1] - at) if whole is None else whole[at - start : starts[i + 1] - start]
        )
        _check_frame(file, at, framed.data, stored_size)
        column.data = framed[_BIN.size :]
        if by_row:
            _check_rows(file, at + _BIN.size, column, check)
        else:
            file.check(at, column.data, check, "a column")
        if head["codec"]:
            column.data = _decompress(head["codec"], column.data, np.empty(size, np.uint8))
        columns.append(column)
    return _table(selection, extent.samples, columns, filed)


_NO_DATA = np.empty(0, np.uint8)


def _hollow_column(leaf: Leaf, count: int, shape: Any) -> tuple[Column, int]:
    """A column without its data, and how many bytes that must be."""
    if type(shape) is bytes:
        shape = unpack_ints(shape, count * leaf.ndim).reshape(count, leaf.ndim)
        # In floats, which are exact within the limit and cannot wrap around past it.
        items = int(shape.prod(axis=1, dtype=np.float64).sum()) if shape.min() >= 0 else -1
    else:
        is_shape = len(shape) == leaf.ndim and all(type(axis) is int and axis >= 0 for axis in shape)
        items = count * math.prod(shape) if is_shape and type(shape) is tuple else -1
    if items < 0:
        raise ValueError("a column has impossible shapes")
    return Column(leaf.dtype, count, shape, _NO_DATA), items * leaf.dtype.itemsize


def _read_column(path: str, offset: int, size: int, expected: int, codec: str | None, out: Bytes) -> None:
    stored = np.empty(size, np.uint8) if codec else out
    with LocalFile(path) as file:
        _check_frame(file, offset, file.read(offset, _BIN.size), size)
        file.read_into(offset + _BIN.size, stored.data)
        file.check(offset, stored, expected, "a column")
    if codec:
        _decompress(codec, stored, out)


def _check_frame(file: File, offset: int, framed: bytes | memoryview, size: int) -> None:
    if _BIN.unpack_from(framed) != (_BIN_32, size):
        raise file.mismatch(offset, "a column")


def _check_rows(file: File, offset: int, column: Column, checksums: bytes) -> None:
    for row, expected in zip(_rows(column), struct.unpack(f"<{column.count}Q", checksums), strict=True):
        file.check(offset, row, expected, "a row")
        offset += len(row)


def _locators(column: Column, ndim: int, file_number: int, offset: int, checksums: bytes) -> Column:
    """For each row: the file, the offset, the checksum, and then the shape."""
    records = np.empty((column.count, 3 + ndim), np.int64)
    records[:, 0] = file_number
    records[:, 1] = column.row_starts() + offset
    records[:, 2] = np.frombuffer(checksums, "<i8").reshape(column.count)
    records[:, 3:] = column.shape
    return Column.of_array(records)


def _decompress(codec: str, data: Bytes, out: Bytes) -> Bytes:
    """It never takes more memory than `out`, whatever the frame claims."""
    import zstandard

    if codec != "zstd":
        raise ValueError(f"the compression {codec!r} is unknown. Upgrade shmloader.")
    try:
        reader = zstandard.ZstdDecompressor().stream_reader(data.data)
        got = (reader.readinto(out.data) if len(out) else 0) + len(reader.read(1))
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error
    if got != len(out):
        raise ValueError("a column does not decompress to the size that its shapes give")
    return out


def _table(selection: Selection, count: int, columns: list[Column], filed: list[int]) -> Table:
    schema = selection.schema
    if filed:
        leaves = tuple(Filed(leaf) if i in filed else leaf for i, leaf in enumerate(schema.leaves))
        schema = Schema(schema.tree, leaves)
    table = Table(schema, count, columns)
    return pick_from_samples(table, selection.buried) if selection.buried else table
