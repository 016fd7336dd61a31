"""Large rows that stay in their file until a batch needs them, and so are copied once."""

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


@dataclass(slots=True)
class FiledColumn(Column):
    """`starts` are lines of `locators`."""

    locators: Ints = field(kw_only=True)
    read: RowReader = field(kw_only=True)

    def resident(self) -> Column:
        return self.copy()

    def copy_to(self, out: Bytes) -> None:
        self.read(self.locators[self.row_starts()], self.sizes(), out)


def unfile(table: Table, reader_of: Callable[[int], RowReader]) -> Table:
    """The table with each stand-in replaced by a column that reads from the file when it is copied."""
    leaves: Sequence[Leaf] = table.schema.leaves
    if not any(isinstance(leaf, Filed) for leaf in leaves):
        return table
    columns = list(table.columns)
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, Filed):
            records = view_as(columns[i].packed(), leaf.dtype, (table.count, int(columns[i].shapes()[0, 0])))
            locators, shapes = np.hsplit(records, [records.shape[1] - leaf.leaf.ndim])
            columns[i] = FiledColumn(
                leaf.leaf.dtype,
                table.count,
                tuple(shapes[0].tolist()) if (shapes == shapes[0]).all() else shapes,
                np.empty(0, np.uint8),
                np.arange(table.count),
                locators=locators,
                read=reader_of(leaf.source),
            )
    real = tuple(leaf.leaf if isinstance(leaf, Filed) else leaf for leaf in leaves)
    return Table(Schema(table.schema.tree, real), table.count, columns)
