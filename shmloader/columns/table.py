"""Many samples, by column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shmloader.arrays import Ints
from shmloader.columns.column import LARGE_ROW, WIDE_ROW, Column
from shmloader.columns.leaves import Arrays, Leaf
from shmloader.columns.tree import Tree, builder, leaf_names, walk
from shmloader.errors import SampleError

Wide = tuple[tuple[int, int], ...]
"""The number and the row size of each column of wide arrays of one shape."""


class Schema(NamedTuple):
    tree: Tree
    leaves: tuple[Leaf, ...]


@dataclass(slots=True)
class Table:
    schema: Schema
    count: int
    columns: list[Column]
    """One for each leaf, in the order of a walk through the tree."""
    weights: Ints | None = None

    def take(self, rows: Ints | slice) -> "Table":
        """Some of the samples. No data is copied."""
        count = len(range(self.count)[rows]) if isinstance(rows, slice) else len(rows)
        weights = None if self.weights is None else self.weights[rows]
        return Table(self.schema, count, [column.take(rows) for column in self.columns], weights)

    def nbytes(self) -> int:
        return sum(column.nbytes() for column in self.columns)

    def row_bytes(self) -> int | None:
        """The bytes of every sample, if they are known to be alike."""
        sizes = [size for column in self.columns if (size := column.row_bytes()) is not None]
        return sum(sizes) if self.weights is None and len(sizes) == len(self.columns) else None

    def wide_columns(self) -> Wide:
        fields = enumerate(zip(self.schema.leaves, self.columns, strict=True))
        sizes = {i: column.row_bytes() or 0 for i, (leaf, column) in fields if isinstance(leaf, Arrays)}
        return tuple((i, size) for i, size in sizes.items() if size >= WIDE_ROW)

    def sizes(self) -> Ints:
        """The bytes of each sample."""
        if self.weights is not None:
            return self.weights
        fixed = sum(column.row_bytes() or 0 for column in self.columns)
        ragged = (column.sizes() for column in self.columns if column.row_bytes() is None)
        return sum(ragged, np.full(self.count, fixed, np.int64))

    def samples(self, *, borrow: bool = False) -> list[Any]:
        """The samples as they were captured. With `borrow`, large arrays are views and not copies."""
        build = builder(self.schema.tree)
        if not self.columns:
            return [build() for _ in range(self.count)]
        fields = [
            leaf.views(column.resident())
            if borrow and isinstance(leaf, Arrays) and column.nbytes() >= LARGE_ROW * self.count
            else leaf.values(column)
            for leaf, column in zip(self.schema.leaves, self.columns, strict=True)
        ]
        return list(map(build, *fields))

    def lengths(self, fields: Sequence[str]) -> Ints:
        """For each sample, the longest first axis among the fields."""
        by_name = {
            name: column.shapes()[:, 0]
            for names, leaf, column in zip(
                leaf_names(self.schema.tree), self.schema.leaves, self.columns, strict=True
            )
            for name in names
            if leaf.stacks and leaf.ndim
        }
        if all(field in by_name for field in fields):
            longest: Ints = np.maximum.reduce([by_name[field] for field in fields])
            return longest
        return np.array([length_of(sample, fields) for sample in self.samples()], np.int64)


def length_of(sample: Any, fields: Sequence[str]) -> int:
    values = {name: value for names, value, _ in walk(sample) for name in names}
    for field in fields:
        if field not in values:
            known = [names[0] for names, _, is_leaf in walk(sample) if is_leaf and names[0]]
            remedy = f"its fields are {known}" if known else "it has no fields, so use Buckets(len)"
            raise SampleError(f"Buckets names the field {field!r}, which a sample lacks: {remedy}")
        if not hasattr(values[field], "__len__") or getattr(values[field], "ndim", 1) == 0:
            raise SampleError(
                f"Buckets names the field {field!r}, which has no length: it is {values[field]!r}. "
                "Name an array or a list, or pass a function that returns a sample's length."
            )
    return max(len(values[field]) for field in fields)
