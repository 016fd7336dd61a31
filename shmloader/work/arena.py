"""The memory that one task may write: its slot, and the homes of its wide rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from shmloader.arrays import Array, Bytes, Ints, round_up
from shmloader.columns.block import Layout
from shmloader.columns.capture import Misfit
from shmloader.columns.column import LARGE_ROW, Column, scatter
from shmloader.columns.table import Table
from shmloader.errors import LoaderError
from shmloader.plan.failure import Failure
from shmloader.plan.orders import Homes, Output, Packed, Span

_PIECE_BYTES = 1 << 20
_MAPPED_TOGETHER = 32 << 10
_WORTH_A_CALL = 4 << 10
"""Smaller rows go home faster all at once, although that takes another copy."""
_NO_HOMES = np.empty(0, np.int64)


class SlotTooSmall(Exception):
    """The task is to be done again with a larger slot."""


class _Field(NamedTuple):
    shape: tuple[int, ...]
    rows: Array
    """A row of that shape from each byte of the ring on, which is the cheapest thing to assign to."""
    homes: Iterator[int]


class Arena:
    def __init__(self, memory: Bytes, slot: Span, homes: Homes | None = None) -> None:
        self.memory, self._slot, self._all_homes = memory, slot, homes or {}
        self.may_ask_for_more = False
        self._mapped = _MAPPED_TOGETHER
        for (_, size), starts in self._all_homes.items():
            self._map(starts, size)
        self.rewind()

    @property
    def room(self) -> int:
        return self._slot.size - self.used

    def rewind(self) -> None:
        self.used = 0
        self._homes = dict(self._all_homes)
        """Those that are not yet written, nor with a field."""
        self._fields: dict[int, _Field] = {}

    def allocate(self, size: int) -> Bytes:
        """Bytes in the slot, or in private memory if it is full."""
        start = self._reserve(size)
        if start is None and self.may_ask_for_more:
            raise SlotTooSmall
        return np.empty(size, np.uint8) if start is None else self.memory[start : start + size]

    def takes(self, nbytes: int, leaf: int) -> bool:
        return nbytes >= LARGE_ROW or (nbytes >= _WORTH_A_CALL and (leaf, nbytes) in self._homes)

    def put(self, array: Array, leaf: int) -> int:
        """Copy a row to the next home for its field, or else into the slot."""
        shape, rows, homes = self._fields.get(leaf) or self._field_like(array, leaf)
        if (start := next(homes, None)) is not None and array.shape == shape:
            rows[start] = array
            return start
        if (start := self._reserve(array.nbytes)) is None:
            raise Misfit
        np.ndarray(array.shape, array.dtype, self.memory, start)[...] = array
        return start

    def place(self, table: Table, *, in_slot: bool = False) -> Table:
        """The table with its wide columns in their next homes. With `in_slot`, any without go there."""
        if not (self._homes or in_slot):
            return table
        columns, own = list(table.columns), {key: homes[: table.count] for key, homes in self._homes.items()}
        self._homes = {key: homes[table.count :] for key, homes in self._homes.items()}
        for leaf, size in table.wide_columns():
            column, starts = columns[leaf], own.get((leaf, size), _NO_HOMES)
            if column.data is self.memory or not (len(starts) or in_slot):
                continue
            if rest := size * (table.count - len(starts)):
                if (start := self._reserve(rest)) is None:
                    continue
                starts = np.concatenate([starts, np.arange(start, start + rest, size)])
            scatter(column.packed(), starts, self.memory)
            columns[leaf] = Column(column.dtype, column.count, column.shape, self.memory, starts)
        return Table(table.schema, table.count, columns, table.weights)

    def pack(
        self,
        tables: Iterable[Table],
        measure: Callable[[Table], Ints] | None,
        *,
        in_slot: bool = True,
        weigh: bool = True,
    ) -> list[Output]:
        """A block for each run of tables with one schema, and the same columns already in the ring.

        Without `weigh`, all samples get the size of their share of the block.
        """
        runs = groupby(tables, lambda table: (table.schema, [c.data is self.memory for c in table.columns]))
        return [self._pack(list(run), measure, in_slot, weigh) for _, run in runs]

    def pack_in_pieces(self, table: Table, measure: Callable[[Table], Ints] | None) -> list[Output]:
        """One block if the slot has room, and else small ones, which are easier to store or to send."""
        table = self.place(table)
        nbytes = sum(column.nbytes() for column in table.columns if column.data is not self.memory)
        if nbytes <= max(self.room, _PIECE_BYTES):
            return self.pack([table], measure)
        step = max(table.count * _PIECE_BYTES // nbytes, 1)
        table = replace(table, columns=[replace(c, starts=c.row_starts(), unit=1) for c in table.columns])
        return [
            self._pack([table.take(slice(at, at + step))], measure, True, True)
            for at in range(0, table.count, step)
        ]

    def _pack(
        self, tables: list[Table], measure: Callable[[Table], Ints] | None, in_slot: bool, weigh: bool
    ) -> Packed | Failure:
        try:
            lengths = np.concatenate(list(map(measure, tables))) if measure else None
        except LoaderError as error:
            return Failure.fatal(error)
        layout = Layout(tables, self._slot.address + self.used, self.memory)
        place: Span | bytes
        if in_slot and (start := self._reserve(layout.size)) is not None:
            place = Span(start, layout.size)
            layout.write(self.memory[start : start + layout.size])
        else:
            layout = Layout(tables, 0, self.memory)
            layout.write(private := np.zeros(layout.size, np.uint8))
            place = private.tobytes()
        count, wide = sum(table.count for table in tables), tables[-1].wide_columns()
        elsewhere = sum(each.row_bytes() or 0 for each in tables[-1].columns if each.data is self.memory)
        sizes = _sizes(tables) if weigh else layout.size // count + elsewhere
        return Packed(count, place, sizes, lengths, wide, inputs=len(tables))

    def _field_like(self, array: Array, leaf: int) -> _Field:
        homes, rows = self._homes.pop((leaf, array.nbytes), _NO_HOMES), self.memory
        if len(homes):
            strides = np.ndarray(array.shape, array.dtype, self.memory).strides
            shape = (len(self.memory) - array.nbytes + 1, *array.shape)
            rows = np.ndarray(shape, array.dtype, self.memory, 0, (1, *strides))
        return self._fields.setdefault(leaf, _Field(array.shape, rows, iter(homes.tolist())))

    def _reserve(self, size: int) -> int | None:
        (address, room), used = self._slot, self.used
        if used + size > room or not room:
            return None
        self.used = used + round_up(size)
        if self.used > self._mapped:
            end = min(self.used + _PIECE_BYTES, room)
            self._map(address + self._mapped, end - self._mapped)
            self._mapped = end
        return address + used

    def _map(self, starts: Ints | int, size: int) -> None:
        """Each worker faults on each page that is new to it. A read maps 16 at once, and a write only one."""
        self.memory.take(np.add.outer(starts, np.arange(0, size, _MAPPED_TOGETHER)))


def _sizes(tables: Sequence[Table]) -> Ints | int:
    if len(tables) == 1 and (size := tables[0].row_bytes()) is not None:
        return size
    sizes = np.concatenate([table.sizes() for table in tables])
    return int(sizes[0]) if (sizes == sizes[0]).all() else sizes
