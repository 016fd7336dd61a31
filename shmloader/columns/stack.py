"""Turn runs of a table's rows into batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, groupby, pairwise
from math import prod
from operator import add, mul, sub
from typing import Any

import numpy as np

from shmloader.arrays import ALIGNMENT, Array, Ints, bounds_of, bytes_of, view_as
from shmloader.columns.column import LARGE_ROW, WIDE_ROW, Column
from shmloader.columns.leaves import Blobs, Lists, Objects, Texts
from shmloader.columns.padding import Allocate, Padder, Padding, covers, fill_value, padded_shape
from shmloader.columns.regular import Field, regularize
from shmloader.columns.spans import Span, add_extras, choose_rules
from shmloader.columns.stacked import LongTexts, Pieces, RowLists, Stacked
from shmloader.columns.table import Table
from shmloader.columns.tree import Tree, graft, leaf_names
from shmloader.errors import SampleError
from shmloader.options import Pad, Ragged

LEASE_BYTES = 4 << 20
"""Batches of wide rows share a lease up to this size."""
_LONG_TEXT = 1 << 10


_Field = Field | LongTexts


@dataclass
class Stacker:
    padding: Padding
    allocate: Allocate
    borrow: bool = False
    """Whether a batch may be a view of wide rows that already lie side by side."""

    def stack(self, table: Table, bounds: list[int]) -> list[Stacked]:
        """The batches whose rows lie between `bounds`, which run from 0 to the table's end."""
        leaves = table.schema.leaves
        if len(bounds) > 2 and any(map(_needs_a_look, leaves, table.columns)):
            return [
                each for a, b in pairwise(bounds) for each in self.stack(table.take(slice(a, b)), [0, b - a])
            ]
        branches: list[Tree] = []
        fields: list[_Field] = []
        for names, leaf, column in zip(leaf_names(table.schema.tree), leaves, table.columns, strict=True):
            below: Sequence[_Field]
            if _needs_a_look(leaf, column):
                branch, below = regularize(leaf.values(column), names)
            elif type(leaf) in (Blobs, Texts) and column.nbytes() >= _LONG_TEXT * table.count:
                branch, below = None, [LongTexts(leaf, self._copied(column), bounds)]
            else:
                branch, below = None, [column if leaf.stacks else leaf.values(column)]
            branches.append(branch)
            fields += map(_in_native_order, below)
        return [self._stack(graft(table.schema.tree, iter(branches)), fields, bounds)]

    def _stack(self, tree: Tree, fields: list[_Field], bounds: list[int]) -> Stacked:
        names = list(leaf_names(tree))
        for key in self.padding.named:
            if not any(covers(key, each) for each in names):
                known = [each[0] for each in names]
                raise SampleError(
                    f"`pad` names the field {key!r}, which the samples lack: their fields are {known}"
                )
        spans = {i: Span(f, names[i], bounds) for i, f in enumerate(fields) if isinstance(f, Column)}
        choose_rules(self.padding, {i: span for i, span in spans.items() if span.low[0]})
        stacked = Stacked(tree, bounds, [])
        extras: dict[str, list[Array]] = {}
        for i, values in enumerate(fields):
            if isinstance(values, list):
                stacked.leaves.append([values[a:b] for a, b in pairwise(bounds)])
            else:
                stacked.leaves.append(
                    values if isinstance(values, LongTexts) else self._series(spans[i], stacked, extras)
                )
        if extras:
            if tree is None or not issubclass(tree.type, dict) or extras.keys() & set(tree.keys):
                raise SampleError(
                    f"Pad cannot add the keys {list(extras)}: the sample must be a "
                    "dict that does not have them"
                )
            stacked.tree = tree._replace(
                keys=(*tree.keys, *extras), children=tree.children + (None,) * len(extras)
            )
            stacked.leaves += extras.values()
        if tree is not None:
            stacked.tree = _as_dicts(stacked.tree)
        return stacked

    def _series(self, span: Span, stacked: Stacked, extras: dict[str, list[Array]]) -> Iterable[Any]:
        """One field's value in each batch."""
        column, bounds = span.column, stacked.bounds
        span.require_a_rule()
        rule = next(filter(None, span.rules), None)
        padded = [each is not None for each in span.rules]
        if isinstance(rule, Ragged):
            return RowLists(self._copied(column), bounds, padded)
        shapes = list(map(tuple, span.high))
        if rule and (rule.to is not None or rule.multiple != 1):
            for batch in compress(range(len(shapes)), padded):
                shapes[batch] = padded_shape(rule, span.names, span.low[batch], span.high[batch])
        counts = list(map(sub, bounds[1:], bounds))
        if rule:
            stacked.lengths[span.names[0]] = (np.ascontiguousarray(column.shapes()[:, 0]), padded)
            cells = sum(map(mul, map(prod, shapes), counts))
            stacked.cells = (
                stacked.cells[0] + column.nbytes() // column.dtype.itemsize,
                stacked.cells[1] + cells,
            )
            add_extras(rule, span, shapes, self.allocate, extras)
        if isinstance(column.shape, tuple) and shapes.count(column.shape) == len(shapes):
            if rule:
                fill_value(rule, column.dtype, span.names)  # a wrong value should fail at once, not one day
            return self._gathered(column, bounds, counts)
        return self._padded(span, rule or Pad(), shapes, counts)

    def _copied(self, column: Column) -> Column:
        column.copy_to(data := self.allocate(column.nbytes()))
        return Column(column.dtype, column.count, column.shape, data)

    def _gathered(self, column: Column, bounds: list[int], counts: list[int]) -> Iterable[Array]:
        assert isinstance(column.shape, tuple)
        size = column.row_bytes() or 0
        shapes = [(count, *column.shape) for count in counts]
        if size >= WIDE_ROW:
            return self._wide(column, size, bounds, shapes)
        data = self._copied(column).data
        if counts.count(counts[0]) == len(counts):
            return view_as(data, column.dtype, (len(counts), counts[0], *column.shape))
        return Pieces([data] * len(counts), column.dtype, shapes, [a * size for a in bounds[:-1]])

    def _wide(self, column: Column, size: int, bounds: list[int], shapes: list[tuple[int, ...]]) -> Pieces:
        """A few batches at a time have a buffer of their own, and so a lease."""
        starts = column.row_starts() if self.borrow and len(column.data) else None
        stretches = [None] * len(shapes) if starts is None else _stretches(starts, size, bounds)
        together = max(LEASE_BYTES // (size * max(shape[0] for shape in shapes)), 1)
        keys = [(at, batch // together if at is None else 0) for batch, at in enumerate(stretches)]
        pieces = Pieces([], column.dtype, shapes, [])
        for (stretch, _), run in groupby(keys):
            first, count = len(pieces.starts), len(list(run))
            a, b = bounds[first], bounds[first + count]
            if starts is not None and stretch is not None:
                data = column.data[starts[a] : starts[a] + (b - a) * size]
            else:
                column.take(slice(a, b)).copy_to(data := self.allocate((b - a) * size))
            pieces.buffers += [data] * count
            pieces.starts += [(bound - a) * size for bound in bounds[first : first + count]]
        return pieces

    def _padded(self, span: Span, pad: Pad, shapes: Sequence[tuple[int, ...]], counts: list[int]) -> Pieces:
        column = span.column.resident()
        value = fill_value(pad, column.dtype, span.names)
        full = list(map(add, zip(counts), shapes))
        sizes = np.fromiter(map(prod, full), np.int64) * column.dtype.itemsize
        starts = bounds_of(sizes + -sizes % ALIGNMENT).tolist()
        pieces = Pieces([self.allocate(starts.pop())] * len(full), column.dtype, full, starts)
        padder = Padder(column, value, pad.side == "left")
        for out, low, start in zip(pieces, span.low, span.bounds, strict=False):
            padder.fill(out, start, low)
        return pieces


def _stretches(starts: Ints, size: int, bounds: list[int]) -> Sequence[int | None]:
    """For each batch, the number of the stretch of adjacent rows that holds it, if that is worth a lease."""
    edges = np.concatenate([[0], np.flatnonzero(np.diff(starts) != size) + 1, [len(starts)]])
    numbers = edges.searchsorted(bounds[:-1], "right") - 1
    is_held = (edges[numbers + 1] >= bounds[1:]) & (np.diff(edges)[numbers] * size >= LARGE_ROW)
    return [number if held else None for number, held in zip(numbers.tolist(), is_held.tolist(), strict=True)]


def _needs_a_look(leaf: Any, column: Column) -> bool:
    """Whether a batch's type depends on which of these values it gets."""
    return isinstance(leaf, Objects) or (
        isinstance(leaf, Lists) and leaf.dtype.kind == "f" and not column.sizes().all()
    )


def _in_native_order(values: _Field) -> _Field:
    if not isinstance(values, Column) or values.dtype.isnative:
        return values
    items = values.packed().view(values.dtype).astype(values.dtype.newbyteorder("="))
    return Column(items.dtype, values.count, values.shape, bytes_of(items))


def _as_dicts(tree: Tree) -> Tree:
    if tree is None:
        return None
    container = dict if issubclass(tree.type, dict) else tree.type
    return tree._replace(type=container, children=tuple(map(_as_dicts, tree.children)))
