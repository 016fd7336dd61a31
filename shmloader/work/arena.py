"""The memory that one task may write: its slot, and the homes of its large rows."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from shmloader.arrays import Array, Bytes, Ints, address_of, round_up
from shmloader.columns.batches import large_leaves
from shmloader.columns.block import Layout
from shmloader.columns.capture import Misfit
from shmloader.columns.column import LARGE_ROW
from shmloader.columns.pickling import Pickler
from shmloader.columns.table import Table
from shmloader.errors import LoaderError
from shmloader.plan.failure import Failure
from shmloader.plan.orders import Homes, Output, Packed, Parcel, Span

_PIECE_BYTES = 1 << 20
_MAPPED_TOGETHER = 32 << 10


class SlotTooSmall(Exception):
    """The task is to be done again with a larger slot."""


class Arena:
    def __init__(self, memory: Bytes, slot: Span, homes: Homes | None = None) -> None:
        self.memory, self._slot, self._homes = memory, slot, homes
        self.may_ask_for_more = False
        self._mapped = _MAPPED_TOGETHER
        if homes:
            for starts, size in zip(homes.addresses.T, homes.row_bytes, strict=True):
                self._map(starts, size)
        self.rewind()

    @property
    def room(self) -> int:
        return self._slot.size - self.used

    def rewind(self) -> None:
        self.used = 0
        self._unused_homes: dict[int, tuple[int, Iterator[int]]] = {}

    def allocate(self, size: int) -> Bytes:
        """Bytes in the slot, or in private memory if it is full."""
        start = self._reserve(size)
        if start is None and self.may_ask_for_more:
            raise SlotTooSmall
        return np.empty(size, np.uint8) if start is None else self.memory[start : start + size]

    def put(self, array: Array, leaf: int) -> int:
        """Copy a large row to the next home for its field, or else into the slot."""
        size, homes = self._unused_homes.get(leaf) or self._homes_for(leaf)
        start = next(homes, None)
        if (start is None or size != array.nbytes) and (start := self._reserve(array.nbytes)) is None:
            raise Misfit
        np.ndarray(array.shape, array.dtype, self.memory, start)[...] = array
        return start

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
        large = tuple(tables[-1].columns[i].row_bytes() or 0 for i in large_leaves(tables[-1]))
        count = sum(table.count for table in tables)
        sizes = _sizes(tables) if weigh else layout.size // count
        return Packed(count, place, sizes, lengths, large, inputs=len(tables))

    def _homes_for(self, leaf: int) -> tuple[int, Iterator[int]]:
        field, size, addresses = len(self._unused_homes), 0, []
        if self._homes and field < len(self._homes.row_bytes):
            size, addresses = self._homes.row_bytes[field], self._homes.addresses[:, field].tolist()
        return self._unused_homes.setdefault(leaf, (size, iter(addresses)))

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


class ParcelWriter:
    """Pickles batches, one `add` after another, with the bytes of their arrays in the ring.

    Arrays that already lie there are not copied. Small ones share a part, and so a lease.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena, self._base = arena, address_of(arena.memory)
        self._pickles = io.BytesIO()
        self._parts: list[Span | bytes] = [b""]
        self._buffers: list[tuple[int, int, int]] = []
        self._small = bytearray()
        self._cells = (0, 0)

    def add(self, batches: Iterable[Any], cells: tuple[int, int]) -> None:
        size, buffers = self._pickles.tell(), len(self._buffers)
        try:
            Pickler(self._pickles, 5, self._add_buffer).dump(batches)
        except BaseException:
            self._pickles.seek(size)
            self._pickles.truncate()
            del self._buffers[buffers:]
            raise
        self._cells = (self._cells[0] + cells[0], self._cells[1] + cells[1])

    def finish(self) -> Parcel:
        self._arena.may_ask_for_more = False
        self._add_buffer(pickle.PickleBuffer(self._pickles.getvalue()))
        self._parts[0] = self._stored(np.frombuffer(self._small, np.uint8))
        return Parcel(self._parts, self._buffers, self._cells)

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        raw = buffer.raw()
        if len(raw) < LARGE_ROW:
            self._small += bytes(-len(self._small) % 64)
            self._buffers.append((0, len(self._small), len(raw)))
            self._small += raw
            return
        data = np.frombuffer(raw, np.uint8)
        address = address_of(data) - self._base
        self._buffers.append((len(self._parts), 0, len(data)))
        self._parts.append(
            Span(address, len(data)) if 0 <= address < len(self._arena.memory) else self._stored(data)
        )

    def _stored(self, data: Bytes) -> Span | bytes:
        copy = self._arena.allocate(len(data))
        if copy.base is None or not len(data):
            return data.tobytes()
        copy[:] = data
        return Span(address_of(copy) - self._base, len(data))
