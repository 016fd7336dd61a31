"""Bring one batch's values to a common structure and dtype, where capture could not."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shmloader.arrays import Array
from shmloader.columns import tensors
from shmloader.columns.column import Column
from shmloader.columns.tree import Names, Node, Tree, child_names, describe, open_container
from shmloader.errors import SampleError

Field = Column | list[Any]
"""Rows that stack into an array, or values that stay a list."""

_OR_COLLATE = "Make them alike in a `map`, or batch them yourself with `collate`."


def regularize(values: Sequence[Any], names: Names) -> tuple[Tree, list[Field]]:
    """The structure that the values share, and the field at each of its leaves."""
    opened = list(map(open_container, values))
    first = next(filter(None, opened), None)
    if first is None:
        return None, [_field(values, names)]
    container, keys = first[0], tuple(first[1])
    fields_of_each = []
    for value, this in zip(values, opened, strict=True):
        # Classes are compared by name: one defined inside a generator is made anew for each shard.
        if (
            this is None
            or this[0].__qualname__ != container.__qualname__
            or this[1].keys() != first[1].keys()
        ):
            other = f"a {type(value).__name__}" + (f" with the fields {list(this[1])}" if this else "")
            raise SampleError(
                f"{describe(names)} is a {container.__name__} with the fields {list(keys)} in one sample, "
                f"and {other} in another. {_OR_COLLATE}"
            )
        fields_of_each.append(this[1])
    branches = [
        regularize([fields[key] for fields in fields_of_each], child_names(names, container, key, position))
        for position, key in enumerate(keys)
    ]
    tree = Node(container, keys, tuple(branch for branch, _ in branches))
    return tree, [field for _, fields in branches for field in fields]


def shape_error(names: Names, one: Sequence[int], other: Sequence[int]) -> SampleError:
    pad = f"pad={{{names[0]!r}: 0}}" if names[0] else "pad=0"
    remedy = (
        f"Pass {pad} to pad it, or pad=Ragged for a list of arrays."
        if len(one) == len(other)
        else _OR_COLLATE
    )
    return SampleError(
        f"{describe(names)} has shape {tuple(one)} in one sample and {tuple(other)} in another. {remedy}"
    )


def _field(values: Sequence[Any], names: Names) -> Field:
    arrays = [_as_array(value, names) for value in values if not _is_empty_list(value)]
    filled = [array for array in arrays if array is not None]
    if len(filled) < len(arrays):
        if not filled or all(type(value) is list for value in values):
            return list(values)
        odd = next(value for value in values if _as_array(value, names) is None)
        raise SampleError(
            f"{describe(names)} is a number or an array in one sample, and {odd!r:.60} in another. "
            f"{_OR_COLLATE}"
        )
    if not filled:
        return Column.of_array(np.empty((len(values), 0), np.int64))
    dtype, model = _promoted(filled, names), filled[0]
    empty = np.empty((0, *model.shape[1:]), dtype)  # it takes its neighbours' dtype and trailing shape
    cast = (_exactly(array, dtype, names) for array in filled)
    rows = [empty if _is_empty_list(value) else next(cast) for value in values]
    for row in rows:
        if row.ndim != model.ndim:
            raise shape_error(names, model.shape, row.shape)
    return Column.of_rows(dtype, [row.tobytes() for row in rows], [row.shape for row in rows])


def _is_empty_list(value: Any) -> bool:
    return type(value) is list and not value


def _as_array(value: Any, names: Names) -> Array | None:
    if isinstance(value, str | bytes | np.ma.MaskedArray):
        return None
    if tensors.is_dense_tensor(value):
        return tensors.to_array(value)
    if isinstance(value, int | float | complex | list):
        return _python_array(value, names)
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__"):
        array = np.asarray(value)
        return None if array.dtype.hasobject else array
    return None


def _python_array(value: Any, names: Names) -> Array | None:
    """A Python number, or nested lists of numbers or arrays, with no value changed."""
    if isinstance(value, list) and value:
        kinds = set(map(type, value))
        if kinds == {float} or kinds == {bool}:
            return np.array(value)
        if kinds == {int} and (ints := np.array(value)).dtype.kind == "i":
            return ints
        arrays: list[Array] = []
        for item in value:
            row = _as_array(list(item) if type(item) is tuple else item, names)
            if row is None or (arrays and row.shape != arrays[0].shape):
                return None
            arrays.append(row)
        dtype = _promoted(arrays, names)
        return np.stack([_exactly(array, dtype, names) for array in arrays])
    array = np.array(value)
    if array.dtype.hasobject:
        raise SampleError(
            f"{describe(names)} holds {value}, which no 64-bit integer can. Yield it as a string."
        )
    return array


def _promoted(arrays: Sequence[Array], names: Names) -> np.dtype[Any]:
    # A dtype that was widened from torch's equals the plain one, but must not pass for it.
    dtypes = [dtype for dtype, _ in dict.fromkeys((a.dtype, tensors.widened_from(a.dtype)) for a in arrays)]
    if len(dtypes) == 1:
        return dtypes[0]
    kinds = {"number" if dtype.kind in "biufc" else dtype.kind for dtype in dtypes}
    if len(kinds) > 1 or kinds == {"V"}:
        raise SampleError(
            f"{describe(names)} is {dtypes[0]} in one sample and {dtypes[1]} in another. {_OR_COLLATE}"
        )
    dtype = np.dtype(np.result_type(*dtypes).str)
    only_integers = all(each.kind in "biu" for each in dtypes)
    if only_integers and dtype.kind == "f" and any((array > 1 << 53).any() for array in arrays):
        return np.dtype(np.int64 if any((array < 0).any() for array in arrays) else np.uint64)
    return dtype


def _exactly(array: Array, dtype: np.dtype[Any], names: Names) -> Array:
    if array.dtype == dtype:
        return array
    try:
        cast = array.astype(dtype)
    except OverflowError:  # a date that a finer unit cannot reach, which older NumPy wraps around
        cast = np.zeros(array.shape, dtype)
    if array.dtype.kind in "iu" and array.itemsize == 8:
        changed = cast.astype(object) != array.astype(object)  # Python compares ints with floats exactly
    elif array.dtype.kind in "mM":
        changed = cast.astype(array.dtype).view(np.int64) != array.view(np.int64)
    else:
        return cast
    if np.any(changed):
        raise SampleError(
            f"{describe(names)} holds {array[changed].flat[0]}, which would change in a batch of {dtype}, "
            f"the type that its neighbours need. {_OR_COLLATE}"
        )
    return cast
