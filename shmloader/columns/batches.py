"""Read a value that holds many samples along axis 0."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shmloader.columns import tensors
from shmloader.columns.capture import table_of
from shmloader.columns.column import Column
from shmloader.columns.leaves import Arrays, Leaf, Numbers, Objects, Tensors
from shmloader.columns.table import Schema, Table
from shmloader.columns.tree import ROOT, Names, Node, Tree, child_names, describe, open_container
from shmloader.errors import SampleError


def table_of_batch(batch: Any, objects: Objects | None = None) -> Table | None:
    """The samples of an array, a list or a container of these, or None if there are none.

    C-contiguous arrays are not copied.
    """
    if not (count := batch_length(batch)):
        return None
    leaves: list[Leaf] = []
    columns: list[Column] = []
    return Table(Schema(_tree_of(batch, objects, leaves, columns), tuple(leaves)), count, columns)


def _tree_of(value: Any, objects: Objects | None, leaves: list[Leaf], columns: list[Column]) -> Tree:
    if (opened := open_container(value)) is not None:
        children = (_tree_of(child, objects, leaves, columns) for child in opened[1].values())
        return Node(opened[0], tuple(opened[1]), tuple(children))
    if (leaf := _row_leaf(value)) is not None:
        leaves.append(leaf)
        columns.append(Column.of_array(tensors.to_array(value) if tensors.is_tensor(value) else value))
        return None
    rows = table_of(value.tolist() if getattr(value, "ndim", 0) == 1 else value, objects)
    assert rows is not None
    leaves.extend(rows.schema.leaves)
    columns.extend(rows.columns)
    return rows.schema.tree


def batch_length(batch: Any) -> int:
    """The length of axis 0, which all fields must share."""
    lengths: dict[str, int] = {}

    def visit(value: Any, names: Names) -> None:
        if (opened := open_container(value)) is not None:
            for position, (key, child) in enumerate(opened[1].items()):
                visit(child, child_names(names, opened[0], key, position))
        elif getattr(value, "ndim", 0) or (
            isinstance(value, Sequence) and not isinstance(value, str | bytes)
        ):
            lengths[names[0]] = len(value)
        else:
            raise SampleError(
                f"{describe(names)} should hold many samples along axis 0, but is a single "
                f"{type(value).__name__}. Make it an array or a list with one entry for each sample."
            )

    visit(batch, ROOT)
    if len(set(lengths.values())) != 1:
        raise SampleError(
            f"the fields must hold equally many samples along axis 0, but have lengths {lengths}"
        )
    return next(iter(lengths.values()))


def _row_leaf(value: Any) -> Leaf | None:
    """The kind of `value[i]`, if the rows can be used as they lie."""
    if tensors.is_dense_tensor(value):
        return Tensors(tensors.to_array(value[:0]).dtype, value.ndim - 1, tensors.dtype_name(value))
    if type(value) not in (np.ndarray, np.memmap) or value.dtype.hasobject or not value.itemsize:
        return None
    if value.ndim > 1 or value.dtype.kind == "V":
        return Arrays(value.dtype, value.ndim - 1)
    return None if value.dtype.kind in "SU" else Numbers(value.dtype, numpy=True)
