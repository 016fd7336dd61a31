"""Columns that stay in their file until they are copied, which saves them a copy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from shmloader.arrays import Bytes, Ints, view_as
from shmloader.columns.column import Column
from shmloader.columns.leaves import Leaf
from shmloader.columns.table import Schema, Table

RowReader = Callable[[Ints, Ints, Bytes], None]
"""`read(locators, sizes, out)` writes the rows end to end. Each locator is one line of an array."""


@dataclass(frozen=True)
class Filed(Leaf):
    """Stands in for a column of `leaf`. Each row is int64s: a locator of any length, then the shape."""

    leaf: Leaf
    source: int = 0
    dtype = np.dtype(np.int64)
    ndim = 1


class Absent(Column):
    """Its `data` is empty."""

    def resident(self) -> Column:
        return self.copy()

    def packed(self) -> Bytes:
        return self.copy().data


@dataclass(slots=True)
class DeferredColumn(Absent):
    """Rows that are read all at once, straight into their block."""

    read: Callable[[Bytes], None] = field(kw_only=True)

    def take(self, rows: Ints | slice) -> Column:
        return self.copy().take(rows)

    def copy_to(self, out: Bytes) -> None:
        self.read(out)


@dataclass(slots=True)
class FiledColumn(Absent):
    """Large rows, each of which is read only for its batch."""

    locators: Ints = field(kw_only=True)
    read: RowReader = field(kw_only=True)

    def take(self, rows: Ints | slice) -> Column:
        locators, shape = (
            self.locators[rows],
            self.shape if isinstance(self.shape, tuple) else self.shape[rows],
        )
        return FiledColumn(self.dtype, len(locators), shape, self.data, locators=locators, read=self.read)

    def copy_to(self, out: Bytes) -> None:
        self.read(self.locators, self.sizes(), out)


def unfile(table: Table, reader_of: Callable[[int], RowReader]) -> Table:
    """The table with each stand-in replaced by a column that reads from the file when it is copied."""
    leaves: Sequence[Leaf] = table.schema.leaves
    if not any(isinstance(leaf, Filed) for leaf in leaves):
        return table
    columns = list(table.columns)
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Filed):
            records = view_as(columns[i].packed(), leaf.dtype, (table.count, int(columns[i].shapes()[0, 0])))
            locators, shapes = records[:, : (cut := records.shape[1] - leaf.leaf.ndim)], records[:, cut:]
            columns[i] = FiledColumn(
                leaf.leaf.dtype,
                table.count,
                tuple(shapes[0].tolist()) if (shapes == shapes[0]).all() else shapes,
                np.empty(0, np.uint8),
                locators=locators,
                read=reader_of(leaf.source),
            )
    real = tuple(leaf.leaf if isinstance(leaf, Filed) else leaf for leaf in leaves)
    return Table(Schema(table.schema.tree, real), table.count, columns)
