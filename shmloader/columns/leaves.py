"""The kinds of value that a column can hold, each of which comes back with the type it had.

A leaf speaks for the capture loop in source text, because that loop is compiled: `matches` is the
test that a value is of this kind, and `grab` the expressions that copy it. In both, `{v}` is the
value, `{c}` the prefix of the names that `constants` defines, and `{write}` takes the column's bytes.
"""

import marshal
import pickle
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmloader.arrays import Bytes, ints_of, view_as
from shmloader.columns import pickling, tensors
from shmloader.columns.column import Column, shared_shape
from shmloader.columns.tree import open_container

PYTHON_DTYPES: Mapping[type, np.dtype[Any]] = {kind: np.dtype(kind) for kind in (bool, int, float, complex)}


class Leaf:
    dtype: np.dtype[Any]
    ndim: int
    stacks = False
    """Whether a batch of these is an array, and not a list."""

    def constants(self) -> dict[str, Any]:
        return {}

    def matches(self) -> str:
        raise NotImplementedError

    def grab(self) -> tuple[str, ...]:
        return ("{write}({v})",)

    def column(self, data: Bytes, *grabbed: list[Any]) -> Column:
        """The column of what `grab` wrote and gave for some samples, a list for each expression."""
        return Column.of_bytes(self.dtype, data, grabbed[0])

    def values(self, column: Column) -> list[Any]:
        """Copies of the values, as they were captured."""
        raise NotImplementedError


@dataclass(frozen=True)
class Arrays(Leaf):
    dtype: np.dtype[Any]
    ndim: int
    stacks = True

    def constants(self) -> dict[str, Any]:
        return {"array": np.ndarray, "memmap": np.memmap, "dtype": self.dtype}

    def matches(self) -> str:
        return (
            "(type({v}) is {c}array or type({v}) is {c}memmap)"
            " and ({v}.dtype is {c}dtype or {v}.dtype == {c}dtype)"
            f" and {{v}}.ndim == {self.ndim}"
        )

    def array(self) -> str:
        return "{v}"

    def grab(self, strided: bool = False) -> tuple[str, ...]:
        data = "{write}(" + self.array() + ".tobytes()" * strided + ")"
        return (data,) if self.ndim == 1 else (data, "{v}.shape")

    def column(self, data: Bytes, *grabbed: list[Any]) -> Column:
        return Column.of_bytes(self.dtype, data, *grabbed)

    def values(self, column: Column) -> list[Any]:
        return self.views(column.copy())

    def views(self, column: Column) -> list[Any]:
        return column.arrays()

    def placed(self, memory: Any, starts: list[int], shapes: list[Any]) -> Column:
        """The column of rows that were written straight to `memory`."""
        return Column(self.dtype, len(starts), shared_shape(shapes), memory, np.array(starts, np.int64))


@dataclass(frozen=True)
class Tensors(Arrays):
    torch_dtype: str

    def constants(self) -> dict[str, Any]:
        import torch

        return {
            "plain": tensors.is_plain_tensor,
            "array": tensors.to_array,
            "dtype": getattr(torch, self.torch_dtype),
        }

    def matches(self) -> str:
        return f"{{c}}plain({{v}}) and {{v}}.dtype is {{c}}dtype and {{v}}.ndim == {self.ndim}"

    def array(self) -> str:
        return "{c}array({v})"

    def views(self, column: Column) -> list[Any]:
        return list(map(tensors.to_tensor, column.arrays()))


@dataclass(frozen=True)
class Numbers(Leaf):
    """Python numbers, or with `numpy`, NumPy scalars."""

    dtype: np.dtype[Any]
    numpy: bool = False
    ndim = 0
    stacks = True

    def constants(self) -> dict[str, Any]:
        kind = self.dtype.type if self.numpy else type(self.dtype.type(0).item())
        return {"type": kind, "dtype": self.dtype}

    def matches(self) -> str:
        has_unit = self.dtype.kind in "mM"
        return "type({v}) is {c}type" + " and {v}.dtype == {c}dtype" * has_unit

    def grab(self) -> tuple[str, ...]:
        return ("{v}",)

    def column(self, data: Bytes, *grabbed: list[Any]) -> Column:
        if self.dtype.kind == "i" and not self.numpy:
            return Column.of_array(ints_of(grabbed[0]))
        return Column.of_array(np.fromiter(grabbed[0], self.dtype, len(grabbed[0])))

    def values(self, column: Column) -> list[Any]:
        numbers = view_as(column.packed(), self.dtype, column.count)
        return list(numbers) if self.numpy else numbers.tolist()


@dataclass(frozen=True)
class Lists(Leaf):
    """Lists of Python ints, or of Python floats."""

    dtype: np.dtype[Any]
    ndim = 1
    stacks = True

    def constants(self) -> dict[str, Any]:
        return {
            "pack": struct.pack,
            "marshal": marshal.dumps,
            "only": {int if self.dtype.kind == "i" else float}.issuperset,
        }

    def matches(self) -> str:
        # marshal writes an exact 32-bit int as "i" and four bytes, which makes a check thrice as fast.
        small_ints = "{c}marshal({v}, 2)[5::5].count(105) == len({v}) or " * (self.dtype.kind == "i")
        return "type({v}) is list and (" + small_ints + "{c}only(map(type, {v})))"

    def grab(self) -> tuple[str, ...]:
        code = "q" if self.dtype.kind == "i" else "d"
        return (f"{{write}}({{c}}pack('%d{code}' % len({{v}}), *{{v}}))",)

    def values(self, column: Column) -> list[Any]:
        return [row.tolist() for row in column.resident().arrays()]


@dataclass(frozen=True)
class Blobs(Leaf):
    dtype = np.dtype(np.uint8)
    ndim = 1

    def matches(self) -> str:
        return "type({v}) is bytes"

    def values(self, column: Column) -> list[Any]:
        return list(map(memoryview.tobytes, column.buffers()))


@dataclass(frozen=True)
class Texts(Blobs):
    def matches(self) -> str:
        return "type({v}) is str"

    def grab(self) -> tuple[str, ...]:
        return ("{write}({v}.encode('utf-8', 'surrogatepass'))",)

    def values(self, column: Column) -> list[Any]:
        return [str(row, "utf-8", "surrogatepass") for row in column.buffers()]


@dataclass(frozen=True)
class Nones(Blobs):
    def matches(self) -> str:
        return "{v} is None"

    def grab(self) -> tuple[str, ...]:
        return ("{write}(b'')",)

    def values(self, column: Column) -> list[Any]:
        return [None] * column.count


@dataclass(frozen=True)
class Objects(Blobs):
    """Anything else, and any field whose kind differs between samples."""

    dumps: Callable[[Any], bytes] = pickling.dumps
    loads: Callable[[bytes], Any] = pickle.loads

    def __repr__(self) -> str:
        return f"Objects({self.loads.__module__})"  # without addresses, to be the same in every process

    def constants(self) -> dict[str, Any]:
        return {"dumps": self.dumps, "weigh": self.weigh}

    def matches(self) -> str:
        return "True"

    def grab(self) -> tuple[str, ...]:
        return ("{write}({c}blob := {c}dumps({v}))", "{c}weigh({v}, {c}blob)")

    def values(self, column: Column) -> list[Any]:
        return list(map(self.loads, super().values(column)))

    def weigh(self, value: Any, blob: bytes | None = None) -> int:
        """The bytes that the value would take in a column of its own kind.

        Windows are cut by weight, so it must not depend on which samples happen to share a block.
        """
        kind = type(value)
        if kind is str:
            return len(value.encode("utf-8", "surrogatepass"))
        if kind is bytes:
            return len(value)
        if kind in PYTHON_DTYPES:
            return PYTHON_DTYPES[kind].itemsize
        if kind is list:
            return 8 * len(value) if value and type(value[0]) in (int, float) else sum(map(self.weigh, value))
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return int(value.nbytes)
        if tensors.is_dense_tensor(value):
            return tensors.to_array(value).nbytes
        if (opened := open_container(value)) is not None:
            return sum(map(self.weigh, opened[1].values()))
        # A pickle's length varies by a few bytes with what its objects share, so it is rounded coarsely.
        return 0 if value is None else 1 << max(len(blob or self.dumps(value)), 256).bit_length()


def leaf_of(value: Any, objects: Objects) -> Leaf:
    kind = type(value)
    if kind is np.ndarray or kind is np.memmap:
        return objects if value.dtype.hasobject or not value.itemsize else Arrays(value.dtype, value.ndim)
    if kind in PYTHON_DTYPES:
        return Numbers(PYTHON_DTYPES[kind])
    if isinstance(value, np.generic) and value.dtype.kind in "biufcmM":
        return Numbers(value.dtype, numpy=True)
    if kind is list:
        first = type(value[0]) if value else int
        if first in (int, float) and set(map(type, value)) <= {first}:
            return Lists(PYTHON_DTYPES[first])
    if tensors.is_plain_tensor(value):
        return Tensors(tensors.to_array(value).dtype, value.ndim, tensors.dtype_name(value))
    plain: dict[type, Leaf] = {str: Texts(), bytes: Blobs(), type(None): Nones()}
    return plain.get(kind, objects)
