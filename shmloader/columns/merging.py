"""One table of rows that lie in several places: in the ring, in files and in messages."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from shmloader.arrays import Bytes, Ints, bounds_of
from shmloader.columns.column import WIDE_ROW, Column
from shmloader.columns.filed import Absent
from shmloader.columns.table import Table


@dataclass(slots=True)
class _Merged(Absent):
    parts: Sequence[Column] = field(kw_only=True)
    rows: Ints = field(kw_only=True)
    """They count through all parts, end to end."""

    def take(self, rows: Ints | slice) -> Column:
        shape = self.shape if isinstance(self.shape, tuple) else self.shape[rows]
        return replace(self, count=len(self.rows[rows]), shape=shape, rows=self.rows[rows])

    def resident(self) -> Column:
        data, starts, at = np.empty(self.nbytes(), np.uint8), np.empty(self.count, np.int64), 0
        for part, first in zip(self.parts, bounds_of([part.count for part in self.parts]), strict=False):
            if len(own := np.flatnonzero((first <= self.rows) & (self.rows < first + part.count))):
                taken = part.take(self.rows[own] - first)
                starts[own] = at + bounds_of(taken.sizes())[:-1]
                taken.copy_to(data[at : (at := at + taken.nbytes())])
        return Column(self.dtype, self.count, self.shape, data, starts)

    def copy_to(self, out: Bytes) -> None:
        self.resident().copy_to(out)


def merged_alike(tables: Sequence[Table], rows: Ints) -> Table:
    """Some rows of tables with one schema, counted end to end. Wide ones stay where they are until needed."""
    columns = []
    for parts in zip(*(table.columns for table in tables), strict=True):
        shapes = np.concatenate([part.shapes() for part in parts])[rows]
        shape = tuple(shapes[0].tolist()) if (shapes == shapes[0]).all() else shapes
        column = _Merged(parts[0].dtype, len(rows), shape, np.empty(0, np.uint8), parts=parts, rows=rows)
        columns.append(column if column.nbytes() >= WIDE_ROW * len(rows) else column.resident())
    return Table(tables[0].schema, len(rows), columns)
