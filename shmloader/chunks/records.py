"""Other programs' records to a table.

It goes field by field, so that the loops run in C, and the maps that stand for arrays become a
column without an array being made for each.
"""

import math
import struct
from array import array
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from operator import getitem, itemgetter
from typing import Any

import numpy as np

from shmloader.arrays import Array, Ints, bounds_of
from shmloader.chunks.conventions import MARKERS, Keys, array_keys, revive
from shmloader.chunks.dtypes import dtype_named
from shmloader.chunks.limits import inside
from shmloader.chunks.values import OBJECTS
from shmloader.columns.capture import table_of
from shmloader.columns.column import Column
from shmloader.columns.leaves import Arrays, Lists
from shmloader.columns.table import Schema, Table
from shmloader.columns.tree import Node

_MOST_FIELDS = 1024


def table_of_records(values: list[Any], depth: int = 0, *, arrays: bool = True) -> Table:
    """Without `arrays`, no map stands for an array."""
    kinds = set(map(type, values))
    if kinds == {dict}:
        table = _table_of_maps(values, depth, arrays)
    elif kinds == {list}:
        table = _table_of_number_lists(values)
    else:
        table = _captured(values, len(values)) if kinds.isdisjoint((dict, list)) else None
    return table or _captured((revive(value, depth, arrays=arrays) for value in values), len(values))


def _captured(values: Iterable[Any], count: int) -> Table:
    table = table_of(values, OBJECTS)
    if table is None or table.count != count:
        raise ValueError("a record holds a value that cannot be kept")
    table.weights = None
    return table


def _table_of_number_lists(values: list[list[Any]]) -> Table | None:
    """None unless all items are ints, or all are floats."""
    kind = type(next(chain.from_iterable(values), 0))
    if kind is not int and kind is not float:
        return None
    try:
        items = _ints(values) if kind is int else np.frombuffer(_packed(values, "d"), np.float64)
    except (struct.error, TypeError):
        return None
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    # Packing takes a bool for an int and an int for a float, so the values that could be those are checked.
    with np.errstate(invalid="ignore"):
        suspects = np.flatnonzero(items.view(np.uint64) < 2 if kind is int else np.trunc(items) == items)
    if not {kind}.issuperset(map(type, _including(suspects, values, lengths))):
        return None
    shape = (len(values[0]),) if (lengths == lengths[0]).all() else lengths[:, None]
    column = Column(items.dtype, len(values), shape, items.view(np.uint8))
    return Table(Schema(None, (Lists(items.dtype),)), len(values), [column])


def _ints(rows: list[list[Any]]) -> Array:
    unsigned = array("Q")  # which Python fills much faster than anything signed
    with suppress(OverflowError):
        for row in rows:
            unsigned.fromlist(row)
        if (items := np.frombuffer(unsigned, np.int64)).min(initial=0) == 0:
            return items
    return np.frombuffer(_packed(rows, "q"), np.int64)


def _packed(rows: list[list[Any]], code: str) -> bytes:
    packers = {length: struct.Struct(f"{length}{code}").pack for length in set(map(len, rows))}
    return b"".join([packers[len(row)](*row) for row in rows])


def _including(positions: Ints, rows: list[list[Any]], lengths: Ints) -> Iterable[Any]:
    """At least the items at these positions, which count through all the rows."""
    bounds = bounds_of(lengths)
    if 8 * len(positions) > bounds[-1]:
        return chain.from_iterable(rows)
    numbers = bounds.searchsorted(positions, "right") - 1
    return map(getitem, map(rows.__getitem__, numbers.tolist()), (positions - bounds[numbers]).tolist())


def _table_of_maps(values: list[dict[Any, Any]], depth: int, arrays: bool) -> Table | None:
    first = values[0]
    if len(first) > _MOST_FIELDS or set(map(len, values)) != {len(first)}:
        return None
    if not {str, int, bytes}.issuperset(map(type, first)):
        return None
    try:
        fields = {key: list(map(itemgetter(key), values)) for key in first}
    except KeyError:
        return None
    if arrays and not MARKERS.isdisjoint(first):
        keys = array_keys(first)
        return None if keys is None else _table_of_arrays(fields, keys)
    tables = [table_of_records(field, inside(depth), arrays=arrays) for field in fields.values()]
    tree = Node(dict, tuple(first), tuple(table.schema.tree for table in tables))
    leaves = tuple(leaf for table in tables for leaf in table.schema.leaves)
    return Table(Schema(tree, leaves), len(values), [column for table in tables for column in table.columns])


def _table_of_arrays(fields: dict[Any, list[Any]], keys: Keys) -> Table | None:
    """None unless all are sound arrays of one plain dtype. The slow way then says what is wrong."""
    shapes, rows = fields.pop(keys.shape), fields.pop(keys.data)
    name, count = fields[keys.dtype][0], len(rows)
    if type(name) is not str or set(map(type, rows)) != {bytes} or set(map(type, shapes)) != {list}:
        return None
    if not all(
        {bool, str, bytes}.issuperset(map(type, f)) and f.count(f[0]) == count for f in fields.values()
    ):
        return None
    dtype, ndim = dtype_named(name), len(shapes[0])
    axes = list(chain.from_iterable(shapes))
    if (
        not dtype.itemsize
        or not 0 < ndim < 32
        or set(map(type, axes)) != {int}
        or not 0 <= min(axes) <= max(axes) < 1 << 31
    ):
        return None
    if shapes.count(shapes[0]) == count:
        fits = set(map(len, rows)) == {math.prod(shapes[0]) * dtype.itemsize}
        shape: Any = tuple(shapes[0])
    else:
        fits = set(map(len, shapes)) == {ndim}
        fits = fits and list(map(dtype.itemsize.__mul__, map(math.prod, shapes))) == list(map(len, rows))
        shape = np.array(axes, np.int64).reshape(count, ndim) if fits else None
    if not fits:
        return None
    column = Column(dtype, count, shape, np.frombuffer(b"".join(rows), np.uint8))
    return Table(Schema(None, (Arrays(dtype, ndim),)), count, [column])
