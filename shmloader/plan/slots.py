"""Who holds which bytes of the ring.

A slot is free once nothing refers to it. Tasks, blocks, rows and leases simply keep references, so
dropping a stream, at a `break` for instance, frees exactly what no one else needs.
"""

import weakref
from bisect import bisect_left, bisect_right, insort
from functools import partial

from shmloader.arrays import round_up
from shmloader.finalizing import Finalized
from shmloader.plan.orders import Span


class Slot(Finalized):
    def __init__(self, address: int, size: int, dropped: list[tuple[int, int]]) -> None:
        self.address, self._dropped = address, dropped
        self.resize(size)

    def resize(self, size: int) -> None:
        self.size = size
        self.on_drop = partial(self._dropped.append, (self.address, size))  # it can run at any moment


class Slots:
    def __init__(self, limit: int) -> None:
        self.peak = 0
        """The end of the highest slot so far. No memory above it has been touched."""
        self._free = [(0, limit)]
        self._dropped: list[tuple[int, int]] = []
        self._starts: list[int] = []
        self._live: dict[int, weakref.ref[Slot]] = {}

    def allocate(self, size: int) -> Slot | None:
        """The lowest fit, so that the pages in use stay few and warm."""
        self._collect()
        size = round_up(max(size, 1))
        for i, (address, room) in enumerate(self._free):
            if room >= size:
                self._free[i : i + 1] = [(address + size, room - size)] if room > size else []
                self.peak = max(self.peak, address + size)
                return self._register(address, size)
        return None

    def split(self, slot: Slot, at: int) -> Slot | None:
        """Shorten the slot to end at an address, and return the rest if there is any."""
        rest = slot.address + slot.size - at
        if rest <= 0 or at <= slot.address:
            return None
        slot.resize(slot.size - rest)
        return self._register(at, rest)

    def holding(self, span: Span) -> list[Slot]:
        self._collect()
        first = bisect_right(self._starts, span.address) - 1
        starts = self._starts[first : bisect_left(self._starts, span.address + span.size)]
        return [slot for start in starts if (slot := self._live[start]()) is not None]

    def free_spans(self) -> list[Span]:
        self._collect()
        return [Span(*span) for span in self._free]

    def _register(self, address: int, size: int) -> Slot:
        slot = Slot(address, size, self._dropped)
        insort(self._starts, address)
        self._live[address] = weakref.ref(slot)
        return slot

    def _collect(self) -> None:
        while self._dropped:
            address, size = self._dropped.pop()
            del self._starts[bisect_left(self._starts, address)], self._live[address]
            first = last = bisect_left(self._free, (address, 0))
            if last < len(self._free) and self._free[last][0] == address + size:
                size += self._free[last][1]
                last += 1
            if first and sum(self._free[first - 1]) == address:
                first -= 1
                address, size = self._free[first][0], self._free[first][1] + size
            self._free[first:last] = [(address, size)]
