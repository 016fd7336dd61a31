"""One field of many samples: raw bytes, and where each row lies in them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from shmloader.arrays import Array, Bytes, Ints, bounds_of, bytes_of, ints_of, view_as

LARGE_ROW = 16 << 10
"""From this many bytes a row, copies matter more than Python calls."""
WIDE_ROW = 2 << 10
"""From this many, a copy of a row costs more than planning where it should lie."""
_IN_CACHE = 256 << 10


@dataclass(slots=True)
class Column:
    """Rows of one dtype and one number of axes, each C-contiguous.

    `shape` is one tuple if all rows are known to share it, and else an array with a line for each row.
    Without `starts`, the rows lie end to end and fill `data`.
    """

    dtype: np.dtype[Any]
    count: int
    shape: tuple[int, ...] | Ints
    data: Bytes
    starts: Ints | None = None
    unit: int = 1
    """The bytes that `starts` count in. Rows gather fastest if it is their size."""

    @classmethod
    def of_array(cls, array: Array) -> "Column":
        """The rows along axis 0. A C-contiguous array is not copied."""
        return Column(array.dtype, len(array), array.shape[1:], bytes_of(np.ascontiguousarray(array)))

    @classmethod
    def of_rows(cls, dtype: np.dtype[Any], rows: Sequence[bytes], shapes: Any = None) -> "Column":
        """Rows from their bytes. Without `shapes` they have one axis."""
        return cls.of_bytes(dtype, np.frombuffer(b"".join(rows), np.uint8), list(map(len, rows)), shapes)

    @classmethod
    def of_bytes(cls, dtype: np.dtype[Any], data: Bytes, sizes: list[int], shapes: Any = None) -> "Column":
        """The same, from the rows end to end and the bytes of each."""
        if shapes is not None:
            shape = shared_shape(shapes)
        elif sizes[0] * len(sizes) == len(data) and sizes.count(sizes[0]) == len(sizes):
            shape = (sizes[0] // dtype.itemsize,)
        else:
            shape = ints_of(sizes)[:, None] // dtype.itemsize
        return Column(dtype, len(sizes), shape, data)

    @property
    def ndim(self) -> int:
        return len(self.shape) if isinstance(self.shape, tuple) else self.shape.shape[1]

    def shapes(self) -> Ints:
        if isinstance(self.shape, tuple):
            return np.array([self.shape], np.int64).repeat(self.count, 0)
        return self.shape

    def row_bytes(self) -> int | None:
        """The size of every row, if they are known to be alike."""
        return math.prod(self.shape) * self.dtype.itemsize if isinstance(self.shape, tuple) else None

    def sizes(self) -> Ints:
        if isinstance(self.shape, tuple):
            return np.full(self.count, self.row_bytes(), np.int64)
        items = self.shape[:, 0] if self.shape.shape[1] == 1 else self.shape.prod(axis=1)
        sizes: Ints = items * self.dtype.itemsize
        return sizes

    def nbytes(self) -> int:
        if self.starts is None and len(self.data):
            return len(self.data)
        size = self.row_bytes()
        return int(self.sizes().sum()) if size is None else size * self.count

    def row_starts(self) -> Ints:
        if self.starts is not None:
            return self.starts if self.unit == 1 else self.starts * self.unit
        size = self.row_bytes()
        return bounds_of(self.sizes())[:-1] if size is None else np.arange(self.count) * size

    def take(self, rows: Ints | slice) -> "Column":
        """Some of the rows. No data is copied."""
        size, unit = self.row_bytes(), self.unit
        if self.starts is None and size is not None:
            starts, unit = np.arange(*rows.indices(self.count)) if isinstance(rows, slice) else rows, size
        else:
            starts = (self.row_starts() if self.starts is None else self.starts)[rows]
        shape = self.shape if isinstance(self.shape, tuple) else self.shape[rows]
        return Column(self.dtype, len(starts), shape, self.data, starts, unit)

    def resident(self) -> "Column":
        """The same rows, with their bytes in `data`. See `filed.py`."""
        return self

    def copy_to(self, out: Bytes) -> None:
        """Write the rows end to end."""
        size = self.row_bytes()
        if not len(out):
            return
        if self.starts is None:
            out[:] = self.data
        elif size is None:
            source, target, at = self.data.data, out.data, 0
            for start, length in zip(self.row_starts().tolist(), self.sizes().tolist(), strict=True):
                target[at : at + length] = source[start : start + length]
                at += length
        elif size == self.unit:
            # Several times as fast as the general way. "clip" spares `take` a buffered copy.
            lines = self.data[: len(self.data) // size * size].reshape(-1, size)
            if not np.may_share_memory(lines, out):
                lines.take(self.starts, 0, out.reshape(-1, size), "clip")
                return
            # Within the ring it buffers all the same, which costs little while the buffer is in the cache.
            for piece in _pieces(self.count, size):
                out.reshape(-1, size)[piece] = lines.take(self.starts[piece], 0, None, "clip")
        else:
            gather(self.data, self.row_starts(), out.reshape(-1, size))

    def copy(self) -> "Column":
        """The rows end to end, in writable memory of their own."""
        data = np.empty(self.nbytes(), np.uint8)
        self.copy_to(data)
        return Column(self.dtype, self.count, self.shape, data)

    def packed(self) -> Bytes:
        return self.data if self.starts is None else self.copy().data

    def arrays(self) -> list[Array]:
        """A view of each row."""
        if self.starts is None and isinstance(self.shape, tuple) and self.shape:
            return list(view_as(self.data, self.dtype, (self.count, *self.shape)))
        if self.starts is None and self.ndim == 1:
            items = self.data.view(self.dtype)
            return [items[start:end] for start, end in pairwise(bounds_of(self.shapes()[:, 0]).tolist())]
        rows = zip(self.shapes().tolist(), self.row_starts().tolist(), strict=True)
        return [np.ndarray(shape, self.dtype, self.data, start) for shape, start in rows]

    def buffers(self) -> Iterator[memoryview]:
        """The bytes of each row."""
        column = self.resident()
        data, starts = column.data.data, column.row_starts()
        ends = starts + column.sizes()
        return (data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True))


def shared_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...] | Ints:
    return shapes[0] if shapes.count(shapes[0]) == len(shapes) else np.array(shapes, np.int64)


def gather(data: Bytes, starts: Ints, out: Array) -> None:
    """Fill each row of `out`, which is C-contiguous, from its start in `data`."""
    if not out.size:
        return
    width = out.nbytes // len(starts)
    if width >= LARGE_ROW:
        source, target = data.data, bytes_of(out).data
        for at, start in zip(range(0, out.nbytes, width), starts.tolist(), strict=True):
            target[at : at + width] = source[start : start + width]
        return
    windows = windows_of(data, width)
    lines = np.ndarray(len(starts), windows.dtype, out)
    if out.nbytes <= _IN_CACHE:
        lines[...] = windows[starts]
        return
    for piece in _pieces(len(starts), width):
        lines[piece] = windows[starts[piece]]


def scatter(rows: Bytes, starts: Ints, data: Bytes) -> None:
    """The reverse of `gather`, for rows that lie end to end."""
    width = len(rows) // len(starts)
    if width >= LARGE_ROW:
        for row, start in zip(rows.reshape(-1, width), starts.tolist(), strict=True):
            data[start : start + width] = row
    else:
        windows_of(data, width)[starts] = rows.view(_line_of(width))


def windows_of(data: Bytes, width: int) -> Array:
    """An item of `width` bytes from each byte on, so that indexing it copies whole rows."""
    return np.ndarray(len(data) - width + 1, _line_of(width), data, 0, (1,))


@cache
def _line_of(width: int) -> np.dtype[np.void]:
    return np.dtype(f"V{width}")


def _pieces(count: int, row_bytes: int) -> list[slice]:
    step = max(_IN_CACHE // row_bytes, 1)
    return [slice(start, start + step) for start in range(0, count, step)]
