"""Wrap batches for the caller."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np

from shmloader.arrays import Bytes, address_of
from shmloader.columns.column import LARGE_ROW
from shmloader.columns.pickling import Pickler
from shmloader.plan.orders import Parcel, Span
from shmloader.work.arena import Arena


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
