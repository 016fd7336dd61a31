"""Have large samples written straight to their place in a batch, which saves a copy.

A window's permutation is known before its samples exist, so each one's batch and row can be foreseen.
It is only a guess about where rows lie: if it proves wrong, because a shard ends or a sample fails,
the batch is gathered like any other.
"""

import weakref
from collections.abc import Callable, Sequence

import numpy as np

from shmloader.arrays import Ints, bounds_of, round_up
from shmloader.plan.orders import Homes
from shmloader.plan.slots import Slot, Slots


class Claim:
    """The places that one task may write to."""

    def __init__(self, homes: Homes, slots: Sequence[Slot], seats: list[tuple[set[int], int]]) -> None:
        self.homes, self.slots, self._seats = homes, slots, seats

    def keep(self, count: int) -> None:
        """Give up all but the first so many."""
        for claimed, row in self._seats[count:]:
            claimed.discard(row)


class Placement:
    def __init__(self, slots: Slots, batch_rows: int, rows_before: int) -> None:
        self.destination: Callable[[Ints], Ints | None] = lambda positions: positions
        """Where rows will be in the stream that is cut into batches."""
        self._slots, self._batch_rows, self._rows_before = slots, batch_rows, rows_before
        self._homes: weakref.WeakValueDictionary[tuple[int, tuple[int, ...]], Slot] = (
            weakref.WeakValueDictionary()
        )
        self._claimed: weakref.WeakKeyDictionary[Slot, set[int]] = weakref.WeakKeyDictionary()

    def claim(self, positions: Ints, row_bytes: tuple[int, ...]) -> Claim | None:
        destinations = self.destination(positions)
        if destinations is None:
            return None
        fields = bounds_of([round_up(size * self._batch_rows) for size in row_bytes])
        batches, rows = np.divmod(destinations + self._rows_before, self._batch_rows)
        homes: dict[int, tuple[Slot, set[int]]] = {}
        for batch in set(batches.tolist()):
            slot = self._homes.get((batch, row_bytes)) or self._slots.allocate(int(fields[-1]))
            if slot is None:
                return None
            self._homes[batch, row_bytes] = slot
            homes[batch] = slot, self._claimed.setdefault(slot, set())
        seats = [(homes[batch][1], row) for batch, row in zip(batches.tolist(), rows.tolist(), strict=True)]
        if any(row in claimed for claimed, row in seats):
            return None
        for claimed, row in seats:
            claimed.add(row)
        bases = np.array([homes[batch][0].address for batch in batches.tolist()])
        addresses = bases[:, None] + fields[:-1] + rows[:, None] * np.array(row_bytes)
        return Claim(Homes(row_bytes, addresses), [slot for slot, _ in homes.values()], seats)
