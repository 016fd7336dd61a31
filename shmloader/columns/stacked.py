"""Batches as they travel to the caller, who takes them apart by iterating."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise, repeat
from typing import Any

import numpy as np

from shmloader.arrays import Array, Bytes, Ints
from shmloader.columns.column import Column
from shmloader.columns.leaves import Leaf
from shmloader.columns.tree import Tree, builder


@dataclass
class Stacked:
    """Consecutive batches. Each leaf holds its values for all of them, so they are sent as a few buffers."""

    tree: Tree
    bounds: list[int]
    leaves: list[Iterable[Any]]
    lengths: dict[str, tuple[Ints, list[bool]]] = field(default_factory=dict)
    """By field: each row's length, and in which batches the field is padded."""
    cells: tuple[int, int] = (0, 0)
    """The real values in padded fields, and all values in them."""

    def __iter__(self) -> Iterator[Any]:
        build = builder(self.tree)
        return map(build, *self.leaves) if self.leaves else (build() for _ in self.bounds[1:])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def replacing(self, batch: int, value: Any) -> "Stacked":
        """A run of one batch, in which a value stands for this batch."""
        lengths = {name: (each, [True]) for name, each in self.lengths_of(batch).items()}
        rows = self.bounds[batch + 1] - self.bounds[batch]
        return Stacked(None, [0, rows], [[value]], lengths, (0, 0) if batch else self.cells)

    def lengths_of(self, batch: int) -> dict[str, Ints]:
        rows = slice(*self.bounds[batch : batch + 2])
        return {
            name: lengths[rows].copy() for name, (lengths, padded) in self.lengths.items() if padded[batch]
        }


@dataclass
class Pieces:
    """Arrays of several shapes, of which many share a buffer."""

    buffers: list[Bytes]
    dtype: np.dtype[Any]
    shapes: list[tuple[int, ...]]
    starts: list[int]

    def __iter__(self) -> Iterator[Array]:
        return map(np.ndarray, self.shapes, repeat(self.dtype), self.buffers, self.starts)


@dataclass
class RowLists:
    """Each batch's rows as a list of arrays, or as one array where it is not to be ragged."""

    column: Column
    bounds: list[int]
    ragged: list[bool]

    def __iter__(self) -> Iterator[Any]:
        rows = self.column.arrays()
        for (start, end), ragged in zip(pairwise(self.bounds), self.ragged, strict=True):
            yield rows[start:end] if ragged else np.stack(rows[start:end])


@dataclass
class LongTexts:
    """Long strings or bytes, which are made only in the caller. A pickle would copy them several times."""

    leaf: Leaf
    column: Column
    bounds: list[int]

    def __iter__(self) -> Iterator[list[Any]]:
        values = self.leaf.values(self.column)
        return (values[start:end] for start, end in pairwise(self.bounds))
