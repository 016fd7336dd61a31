"""Tables of one schema, end to end."""

from collections.abc import Sequence

import numpy as np

from shmloader.arrays import Ints
from shmloader.columns.column import Column
from shmloader.columns.table import Table


def joined(tables: Sequence[Table]) -> Table:
    count = sum(table.count for table in tables)
    columns = [
        Column(parts[0].dtype, count, joined_shape(parts), np.concatenate([part.packed() for part in parts]))
        for parts in zip(*(table.columns for table in tables), strict=True)
    ]
    return Table(tables[0].schema, count, columns)


def joined_shape(columns: Sequence[Column]) -> tuple[int, ...] | Ints:
    first = columns[0].shape
    if all(isinstance(column.shape, tuple) for column in columns) and len({c.shape for c in columns}) == 1:
        return first
    shapes = np.concatenate([column.shapes() for column in columns])
    return tuple(shapes[0].tolist()) if (shapes == shapes[0]).all() else shapes
