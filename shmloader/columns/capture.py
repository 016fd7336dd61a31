"""Copy samples into columns at the moment they are yielded.

This is the only Python work that is done for every sample, so the loop is compiled for the schema
at hand. A sample that does not fit widens the schema: what differs becomes `Objects`.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from shmloader.arrays import Array, Bytes
from shmloader.columns.column import LARGE_ROW
from shmloader.columns.leaves import Arrays, Leaf, Objects, leaf_of
from shmloader.columns.table import Schema, Table
from shmloader.columns.tree import Names, Node, Tree, describe, leaf_names, open_container, walk
from shmloader.errors import SampleError

_MOST_FIELDS = 1024
_DONE = object()


class Misfit(Exception):
    """A value turned out not to suit its column, or its column has no room for it."""


class Store(Protocol):
    """Memory that large arrays are written to directly, which saves them a copy."""

    memory: Bytes

    def put(self, array: Array, leaf: int) -> int:
        """Copy the array and return where it starts, or raise `Misfit`."""


class Capture:
    def __init__(self, objects: Objects | None = None, store: Store | None = None) -> None:
        self.stop: list[bool] = []
        """`add` returns after the sample in hand once this is not empty."""
        self.widened = False
        self._objects = objects or Objects()
        self._store = store
        self._schema: Schema | None = None
        self._direct: frozenset[int] = frozenset()
        self._grabbed: list[list[Any]] = [[]]
        self.lock = threading.RLock()  # another thread may flush while the samples' generator blocks

    def __len__(self) -> int:
        return min(map(len, self._grabbed))

    def add(self, samples: Iterable[Any]) -> None:
        """Capture the samples. If they raise, those before the error are kept."""
        samples = iter(samples)
        sample = next(samples, _DONE) if self._schema is None else self._run(samples)
        while sample is not _DONE:
            with self.lock:
                self._admit(sample)
            sample = _DONE if self.stop else self._run(samples)

    def flush(self) -> Table | None:
        """Take the samples captured so far, if any."""
        with self.lock:
            count = len(self)
            if not count:
                return None
            taken = [values[:count] for values in self._grabbed]
            for values in self._grabbed:
                del values[:count]
            return self._table(taken, count)

    def _run(self, samples: Iterator[Any]) -> Any:
        """Capture until a sample does not fit, and return that one."""
        assert self._schema is not None
        loop = _compile(self._schema, self._direct)
        return loop(
            samples, self.stop, self._store and self._store.put, *(values.append for values in self._grabbed)
        )

    def _admit(self, sample: Any) -> None:
        """Change the schema as little as it takes to capture this sample."""
        own, values = _schema_of(sample, self._objects)
        if self._schema is None:
            large = (i for i, leaf in enumerate(own.leaves) if isinstance(leaf, Arrays))
            self._reshape(own, frozenset(i for i in large if self._store and values[i].nbytes >= LARGE_ROW))
        elif (merged := _merge(self._schema, own, self._objects)) != self._schema:
            self._reshape(merged, frozenset())
        assert self._schema is not None
        # If it still does not fit, the store is full, or its type only looks like its column's.
        for fallback in (self._schema, Schema(None, (self._objects,))):
            if self._run(iter([sample])) is _DONE:
                return
            self._reshape(fallback, frozenset())
        if self._run(iter([sample])) is not _DONE:
            raise _unsendable(sample, self._objects)

    def _reshape(self, schema: Schema, direct: frozenset[int]) -> None:
        earlier = self.flush()
        self.widened |= self._schema not in (None, schema)
        self._schema, self._direct = schema, direct
        lists = sum(len(_grabs(leaf, i in direct)) for i, leaf in enumerate(schema.leaves))
        self._grabbed = [[] for _ in range(max(lists, 1))]
        if earlier is not None:
            stop, self.stop = self.stop, []
            self._run(iter(earlier.samples()))
            self.stop = stop

    def _table(self, grabbed: list[list[Any]], count: int) -> Table:
        assert self._schema is not None
        lists = iter(grabbed)
        leaves, columns, corrections = list(self._schema.leaves), [], []
        for i, leaf in enumerate(leaves):
            own = [next(lists) for _ in _grabs(leaf, i in self._direct)]
            if self._store and isinstance(leaf, Arrays) and i in self._direct:
                columns.append(leaf.placed(self._store.memory, *own))
                continue
            try:
                columns.append(leaf.column(*own))
            except OverflowError:  # a Python int past 64 bits, which is cheaper to find here than in the loop
                leaves[i] = self._objects
                own = [list(map(self._objects.dumps, own[0])), list(map(self._objects.weigh, own[0]))]
                columns.append(self._objects.column(*own))
            if isinstance(leaves[i], Objects):
                corrections.append(np.array(own[1]) - columns[-1].sizes())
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

    def tree_of(value: Any) -> Tree:
        opened = open_container(value)
        if opened is None or not _can_rebuild(value, *opened):
            values.append(value)
            return None
        return Node(type(value), tuple(opened[1]), tuple(map(tree_of, opened[1].values())))

    tree = tree_of(sample)
    return Schema(tree, tuple(_checked_leaf(value, objects) for value in values)), values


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


def _grabs(leaf: Leaf, direct: bool) -> Sequence[str]:
    if direct and isinstance(leaf, Arrays):
        return (f"put({leaf.array()}, {{i}})", "{v}.shape")
    return leaf.grab()


@lru_cache(maxsize=256)
def _compile(schema: Schema, direct: frozenset[int]) -> Callable[..., Any]:
    constants: dict[str, Any] = {"DONE": _DONE}
    checks: list[str] = []
    grabs: list[str] = []
    leaves = enumerate(schema.leaves)

    def require(condition: str) -> None:
        checks.append(f"if not ({condition}): return s")

    def visit(tree: Tree, v: str) -> None:
        if tree is None:
            i, leaf = next(leaves)
            constants.update({f"c{i}{name}": value for name, value in leaf.constants().items()})
            require(leaf.matches().format(v=v, c=f"c{i}"))
            grabs.extend(grab.format(v=v, c=f"c{i}", i=i) for grab in _grabs(leaf, i in direct))
            return
        size = len(tree.keys)
        children = [f"{v}_{i}" for i in range(size)]
        constants[f"{v}_type"] = tree.type
        constants.update({f"{child}_key": key for child, key in zip(children, tree.keys, strict=True)})
        require(f"type({v}) is {v}_type")
        if issubclass(tree.type, tuple):
            checks.append(f"[{', '.join(children)}] = {v}")
        elif issubclass(tree.type, dict):
            checks.append(f"[{', '.join(children)}] = {v}")  # the keys, whose order `map` must see too
            require(" and ".join(f"{child} == {child}_key" for child in children) or "True")
            checks.extend(f"{child} = {v}[{child}]" for child in children)
        else:
            require(f"len(getattr({v}, '__dict__', ())) <= {size}")
            checks.extend(f"{child} = getattr({v}, {child}_key)" for child in children)
        for child, name in zip(tree.children, children, strict=True):
            visit(child, name)

    visit(schema.tree, "s")
    lists = range(max(len(grabs), 1))
    # Nothing is appended until all is grabbed, so that a misfit leaves no half of a sample.
    body = [*checks, *(f"g{i} = {grab}" for i, grab in enumerate(grabs or ["None"]))]
    source = [
        f"def capture(samples, stop, put, {', '.join(f'append{i}' for i in lists)}):",
        "  for s in samples:",
        "    try:",
        *(f"      {line}" for line in body),
        "    except Exception: return s",
        *(f"    append{i}(g{i})" for i in lists),
        "    if stop: break",
        "  return DONE",
    ]
    exec(compile("\n".join(source), "<shmloader capture>", "exec"), constants)
    loop: Callable[..., Any] = constants["capture"]
    return loop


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
