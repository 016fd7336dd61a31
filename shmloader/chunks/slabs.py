"""Cut a large map of columns into chunks, so that it feeds all workers and need not fit in the ring.

The rows of an array or a list lie end to end in the file, so a range of rows is a range of bytes.
Any place in the file that has a column's bytes will do, so they are searched for and not parsed.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgpack
import numpy as np

from shmloader.arrays import bytes_of, view_as
from shmloader.chunks.chunk import Extent
from shmloader.chunks.conventions import unpack_many
from shmloader.chunks.scanning import BLOCK
from shmloader.chunks.storage import File, joint_checksum
from shmloader.columns.tree import Node, Tree, builder

LARGE_MAP = 4 * BLOCK

_PROBE = 256


class Strip(NamedTuple):
    """One column of a slab."""

    bounds: list[int]
    """Where its part of each chunk starts in the file, and where the last one ends."""
    dtype: np.dtype[Any] | None = None
    """None for a list."""
    row_shape: tuple[int, ...] = ()


class Slab(NamedTuple):
    """A large map. In the extents of its chunks, `head_size` is the chunk's number within it."""

    tree: Tree
    strips: list[Strip]

    def read(self, file: File, extent: Extent) -> Any:
        """One chunk, as a batch."""
        spans = (strip.bounds[extent.head_size : extent.head_size + 2] for strip in self.strips)
        parts = [file.read(start, end - start) for start, end in spans]
        if joint_checksum(parts) != extent.checksum:
            raise file.mismatch(extent.offset, "what was here when the file was opened")
        count = extent.samples
        columns = (
            unpack_many(part, count) if dtype is None else view_as(part, dtype, (count, *row_shape))
            for part, (_, dtype, row_shape) in zip(parts, self.strips, strict=True)
        )
        return builder(self.tree)(*columns)


def cut_map(batch: Any, count: int, packed: bytes, offset: int) -> tuple[Slab, list[Extent]] | None:
    """None unless every column of the batch is found in `packed`, which lies at `offset`."""
    columns: list[Any] = []
    tree = _tree_of(batch, columns)
    rows = [*range(0, count, max(count * BLOCK // len(packed), 1)), count]
    strips = []
    for column in columns:
        if (strip := _strip_of(column, rows, packed)) is None:
            return None
        strips.append(strip)
    extents, view = [], memoryview(packed)
    for number, (first, last) in enumerate(pairwise(rows)):
        parts = [view[strip.bounds[number] : strip.bounds[number + 1]] for strip in strips]
        extents.append(Extent(offset, sum(map(len, parts)), number, last - first, joint_checksum(parts)))
    placed = [strip._replace(bounds=[offset + bound for bound in strip.bounds]) for strip in strips]
    return Slab(tree, placed), extents


def _tree_of(value: Any, columns: list[Any]) -> Tree:
    if type(value) is not dict:
        columns.append(value)
        return None
    return Node(dict, tuple(value), tuple(_tree_of(child, columns) for child in value.values()))


def _strip_of(column: Any, rows: Sequence[int], packed: bytes) -> Strip | None:
    if isinstance(column, np.ndarray):
        start, row_bytes = _find(packed, bytes_of(column).data), column.nbytes // len(column)
        bounds = [start + row * row_bytes for row in rows]
        return None if start < 0 else Strip(bounds, column.dtype, column.shape[1:])
    for single_floats in (False, True):
        packer = msgpack.Packer(use_single_float=single_floats)
        try:
            parts = [
                packer.pack(column[first:last]).removeprefix(packer.pack_array_header(last - first))
                for first, last in pairwise(rows)
            ]
        except (TypeError, OverflowError):  # it holds arrays, or doubles that no single can hold
            return None
        items = b"".join(parts)
        # Rounding to singles could make this list look like another one in the file.
        if (start := _find(packed, items)) >= 0 and (
            not single_floats or unpack_many(items, len(column)) == column
        ):
            return Strip(list(accumulate(map(len, parts), initial=start)))
    return None


def _find(packed: bytes, data: Any) -> int:
    """Searching for the start alone is much quicker, and nearly always enough."""
    start = packed.find(data[:_PROBE])
    return start if start < 0 or packed.startswith(data, start) else packed.find(data)
