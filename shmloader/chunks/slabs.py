"""Cut a large map of arrays into chunks, so that it feeds all workers and need not fit in the ring.

An array's bytes lie in the file as they do in memory, so a range of rows is a range of the file.
"""

from dataclasses import replace
from typing import NamedTuple

from xxhash import xxh3_64

from shmloader.chunks.chunk import Extent
from shmloader.chunks.scanning import BLOCK
from shmloader.chunks.storage import File
from shmloader.columns.column import Column
from shmloader.columns.table import Schema, Table

LARGE_MAP = 4 * BLOCK

_PROBE = 256


class Strip(NamedTuple):
    """One column of a slab."""

    offset: int
    row_bytes: int
    hollow: Column


class Slab(NamedTuple):
    """A large map. In the extents of its chunks, `head_size` is the number of the first row."""

    schema: Schema
    strips: list[Strip]

    def read(self, file: File, extent: Extent) -> Table:
        columns, digest = [], xxh3_64()
        for offset, row_bytes, hollow in self.strips:
            data = file.array(offset + extent.head_size * row_bytes, extent.samples * row_bytes)
            digest.update(data.data)
            columns.append(replace(hollow, count=extent.samples, data=data))
        if digest.intdigest() != extent.checksum:
            raise file.mismatch(extent.offset, "what was here when the file was opened")
        return Table(self.schema, extent.samples, columns)


def cut_map(table: Table, packed: bytes, offset: int) -> tuple[Slab, list[Extent]] | None:
    """None unless every column of the table can be found in `packed`, which lies at `offset`."""
    strips = []
    for column in table.columns:
        row_bytes = column.row_bytes()
        if row_bytes is None or (start := _find(packed, column)) < 0:
            return None
        strips.append(Strip(offset + start, row_bytes, replace(column, data=column.data[:0].copy())))
    sample_bytes = sum(strip.row_bytes for strip in strips)
    step, extents = max(BLOCK // max(sample_bytes, 8), 1), []
    for first in range(0, table.count, step):
        count, digest = min(step, table.count - first), xxh3_64()
        for column, strip in zip(table.columns, strips, strict=True):
            digest.update(column.data[first * strip.row_bytes : (first + count) * strip.row_bytes].data)
        extents.append(Extent(offset, count * sample_bytes, first, count, digest.intdigest()))
    return Slab(table.schema, strips), extents


def _find(packed: bytes, column: Column) -> int:
    """Any place with the same bytes will do. Searching for their start alone is much quicker."""
    start = packed.find(column.data[:_PROBE].data)
    return start if start < 0 or packed.startswith(column.data.data, start) else packed.find(column.data.data)
