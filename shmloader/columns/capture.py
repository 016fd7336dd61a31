"""Copy samples into columns at the moment they are yielded.

A sample that does not fit widens the schema: what differs becomes `Objects`.
"""

import io
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from shmloader.arrays import Array, Bytes
from shmloader.columns.column import Column
from shmloader.columns.leaves import Arrays, Leaf, Objects, leaf_of
from shmloader.columns.loops import DONE, Style, compile_loop
from shmloader.columns.table import Schema, Table
from shmloader.columns.tree import Names, Node, Tree, describe, leaf_names, open_container, walk
from shmloader.errors import SampleError

_MOST_FIELDS = 1024


class Misfit(Exception):
    """A value turned out not to suit its column, or its column has no room for it."""


class Store(Protocol):
    """Memory that large arrays are written to directly, which saves them a copy."""

    memory: Bytes

    def takes(self, nbytes: int, leaf: int) -> bool:
        """Whether arrays of this size are worth a call each."""

    def put(self, array: Array, leaf: int) -> int:
        """Copy the array and return where it starts, or raise `Misfit`."""


class _Field:
    """What has been grabbed of one leaf. If it writes bytes, its first list has their sizes."""

    def __init__(self, grabs: Sequence[str]) -> None:
        self.lists: list[list[Any]] = [[] for _ in grabs]
        self.sink, self._start = io.BytesIO(), 0
        self._writes = "{write}" in grabs[0]

    def take(self, count: int, is_last: bool) -> tuple[Bytes, list[list[Any]]]:
        """The first samples' bytes and lists. Unless these are the last, the loop is still writing."""
        lists = [values[:count] for values in self.lists]
        for values in self.lists:
            del values[:count]
        data = np.frombuffer(self.sink.getvalue(), np.uint8)[self._start :]
        if self._writes and not is_last:
            self._start += len(data := data[: sum(lists[0])])
        elif self._writes:
            self.sink, self._start = io.BytesIO(), 0
        return data, lists

    def peek(self) -> tuple[Bytes, list[list[Any]]]:
        return np.frombuffer(self.sink.getvalue(), np.uint8)[self._start :], self.lists

    def drop_misfit(self) -> None:
        if self._writes:
            self.sink.truncate(self.sink.seek(self._start + sum(self.lists[0])))


class Capture:
    def __init__(self, objects: Objects | None = None, store: Store | None = None) -> None:
        self.stop: list[bool] = []
        """`add` returns after the sample in hand once this is not empty."""
        self.lock = threading.RLock()
        """Another thread may flush while the samples' generator blocks."""
        self.widened = False
        self._objects, self._store = objects or Objects(), store
        self._schema: Schema | None = None
        self._style = Style()
        self._fields = [_Field(["None"])]
        self._is_running = False

    def __len__(self) -> int:
        return len(self._fields[-1].lists[-1])  # the last to be appended to

    def add(self, samples: Iterable[Any]) -> None:
        """Capture the samples. If they raise, those before the error are kept."""
        samples = iter(samples)
        sample = next(samples, DONE) if self._schema is None else self._run(samples)
        while sample is not DONE:
            with self.lock:
                self._admit(sample)
            sample = DONE if self.stop else self._run(samples)

    def flush(self) -> Table | None:
        """Take the samples captured so far, if any."""
        with self.lock:
            count = len(self)
            taken = [field.take(count, not self._is_running) for field in self._fields] if count else None
            return self._table(taken, count) if taken else None

    def peek(self) -> Table:
        """The samples so far, of which there must be some, between two calls of `add`."""
        return self._table([field.peek() for field in self._fields], len(self))

    def _run(self, samples: Iterator[Any]) -> Any:
        """Capture until a sample does not fit, and return that one."""
        assert self._schema is not None
        with self.lock:
            self._is_running = True
            writes = [field.sink.write for field in self._fields if self._schema.leaves]
            appends = [values.append for field in self._fields for values in field.lists]
        misfit = None
        try:
            put = self._store.put if self._store else None
            misfit = compile_loop(self._schema, self._style)(samples, self.stop, put, *writes, *appends)
        finally:
            with self.lock:
                self._is_running = False
                for field in self._fields if misfit is not DONE else ():
                    field.drop_misfit()
        return misfit

    def _admit(self, sample: Any) -> None:
        """Change the schema as little as it takes to capture this sample."""
        own, values = _schema_of(sample, self._objects)
        if self._schema is None:
            arrays = (i for i, leaf in enumerate(own.leaves) if isinstance(leaf, Arrays))
            direct = (i for i in arrays if self._store and self._store.takes(values[i].nbytes, i))
            self._reshape(own, Style(frozenset(direct)))
        elif (merged := _merge(self._schema, own, self._objects)) != self._schema:
            self._reshape(merged, Style(strided=True))
        assert self._schema is not None
        # If it still does not fit, an array is strided, the store is full, or a type only looks right.
        styles = (self._style._replace(strided=True), Style(strided=True))
        for fallback in (
            *((self._schema, style) for style in styles),
            (Schema(None, (self._objects,)), Style()),
        ):
            if self._run(iter([sample])) is DONE:
                return
            self._reshape(*fallback)
        if self._run(iter([sample])) is not DONE:
            raise _unsendable(sample, self._objects)

    def _reshape(self, schema: Schema, style: Style) -> None:
        earlier = self.flush()
        self.widened |= self._schema not in (None, schema)
        self._schema, self._style = schema, style._replace(direct=frozenset()) if earlier else style
        grabs = [self._style.grabs(leaf, i) for i, leaf in enumerate(schema.leaves)]
        self._fields = list(map(_Field, grabs or [["None"]]))
        if earlier is not None:
            stop, self.stop = self.stop, []
            refused = self._run(iter(earlier.samples()))
            self.stop = stop
            if refused is not DONE:
                raise _unsendable(refused, self._objects)

    def _table(self, taken: list[tuple[Bytes, list[list[Any]]]], count: int) -> Table:
        assert self._schema is not None
        leaves, columns, corrections = list(self._schema.leaves), [], []
        for i, (leaf, (data, lists)) in enumerate(zip(leaves, taken, strict=False)):
            if self._store and isinstance(leaf, Arrays) and i in self._style.direct:
                columns.append(leaf.placed(self._store.memory, *lists))
                continue
            try:
                columns.append(leaf.column(data, *lists))
            except OverflowError:  # a Python int past 64 bits, which is cheaper to find here than in the loop
                leaves[i], blobs = self._objects, list(map(self._objects.dumps, lists[0]))
                columns.append(Column.of_rows(self._objects.dtype, blobs))
                lists = [[], [8] * count]
            if isinstance(leaves[i], Objects):
                corrections.append(np.array(lists[1]) - columns[-1].sizes())
        table = Table(Schema(self._schema.tree, tuple(leaves)), count, columns)
        if corrections:
            table.weights = sum(corrections, table.sizes())
        return table


def table_of(samples: Iterable[Any], objects: Objects | None = None) -> Table | None:
    capture = Capture(objects)
    capture.add(samples)
    return capture.flush()


def _schema_of(sample: Any, objects: Objects) -> tuple[Schema, list[Any]]:
    """The sample's own schema, and its leaf values."""
    values: list[Any] = []
    tree = _tree_of(sample, values)
    return Schema(tree, tuple(_checked_leaf(value, objects) for value in values)), values


def _tree_of(value: Any, values: list[Any]) -> Tree:
    """As a closure it would be part of a cycle, and keep the sample until the collector ran."""
    opened = open_container(value)
    if opened is None or not _can_rebuild(value, *opened):
        values.append(value)
        return None
    return Node(type(value), tuple(opened[1]), tuple(_tree_of(child, values) for child in opened[1].values()))


def _checked_leaf(value: Any, objects: Objects) -> Leaf:
    leaf = leaf_of(value, objects)
    is_int_list = type(value) is list and value and leaf.dtype.kind == "i"
    return objects if is_int_list and not -(1 << 63) <= min(value) <= max(value) < 1 << 63 else leaf


def _can_rebuild(value: Any, batch_type: type, fields: dict[Any, Any]) -> bool:
    """Whether the container's type and fields are all there is to it."""
    if len(fields) > _MOST_FIELDS:
        return False
    if batch_type is dict:
        return type(value) in (dict, OrderedDict) and all(type(key) in (str, int, bytes) for key in fields)
    extra_attributes = getattr(value, "__dict__", {}).keys() - fields.keys()
    return type(value) is batch_type and not extra_attributes


def _merge(old: Schema, new: Schema, objects: Objects) -> Schema:
    """The narrowest schema that fits the samples of both."""
    old_leaves, new_leaves = iter(old.leaves), iter(new.leaves)
    leaves: list[Leaf] = []

    def merge(a: Tree, b: Tree) -> Tree:
        if a is not None and b is not None and (a.type, a.keys) == (b.type, b.keys):
            return a._replace(children=tuple(map(merge, a.children, b.children)))
        these = [next(old_leaves) for _ in leaf_names(a)]
        those = [next(new_leaves) for _ in leaf_names(b)]
        leaves.append(these[0] if a is None and b is None and these == those else objects)
        return None

    tree = merge(old.tree, new.tree)
    return Schema(tree, tuple(leaves))


def _unsendable(sample: Any, objects: Objects) -> SampleError:
    """The error for a sample that could not be captured, naming the innermost field at fault."""
    fault: tuple[Names, Any, BaseException | None] = (("",), sample, None)
    for names, value, _ in walk(sample):
        try:
            objects.dumps(value)
        except Exception as error:
            if fault[2] is None or names[0].startswith(fault[0][0]):
                fault = names, value, error
    names, value, cause = fault
    return SampleError(
        f"{describe(names)} holds a {type(value).__name__} that cannot be sent or stored ({cause}). "
        "Yield its contents as arrays, numbers, strings or bytes."
    )
