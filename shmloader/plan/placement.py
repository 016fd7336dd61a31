"""Have large samples written straight to their place in a batch, which saves a copy.

A window's permutation is known before its samples exist, so each one's batch and row can be foreseen.
It is only a guess about where rows lie: if it proves wrong, because a shard ends or a sample fails,
the batch is gathered like any other.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from shmloader.arrays import Ints, round_up
from shmloader.plan.orders import Homes
from shmloader.plan.slots import Slot, Slots

_MOST_CLAIMED = 1 << 17
"""An endless pass starts afresh now and then, at the price of one window that is gathered."""


@dataclass
class Claim:
    """The places that one task may write to, for its first so many samples."""

    homes: Homes
    slots: list[Slot]
    seats: list[int]
    claimed: set[int]

    def __len__(self) -> int:
        return len(self.seats)

    def keep(self, count: int) -> None:
        """Give up all but the first so many places."""
        self.claimed.difference_update(self.seats[count:])


class Placement:
    """A batch's *home* holds its large fields. It lasts as long as the rows and tasks that refer to it."""

    def __init__(self, slots: Slots, batch_rows: int, rows_before: int) -> None:
        self.destinations: Callable[[Ints], Ints] = lambda positions: positions
        """Where the first of some rows will be in the stream that is cut into batches."""
        self.horizon: Callable[[], int | None] = lambda: None
        """The end of the window that is filling. To write past it would take another window's memory."""
        self._slots, self._batch_rows, self._rows_before = slots, batch_rows, rows_before
        self._row_bytes: tuple[int, ...] = ()
        self._homes: dict[int, weakref.ref[Slot]] = {}
        self._claimed: set[int] = set()

    def claim(self, positions: Ints, row_bytes: tuple[int, ...]) -> Claim | None:
        if row_bytes != self._row_bytes or len(self._claimed) > _MOST_CLAIMED:
            self._row_bytes, self._homes, self._claimed = row_bytes, {}, set()
        destinations = self.destinations(positions) + self._rows_before
        seats = destinations.tolist()
        if not seats or not self._claimed.isdisjoint(seats):
            return None
        fields = [0, *accumulate(round_up(size * self._batch_rows) for size in row_bytes)]
        batches, rows = np.divmod(destinations, self._batch_rows)
        numbers, slots = sorted(set(batches.tolist())), []
        for batch in numbers:
            if (slot := self._homes[batch]() if batch in self._homes else None) is None:
                if (slot := self._slots.allocate(fields[-1])) is None:
                    return None
                self._homes[batch] = weakref.ref(slot)
            slots.append(slot)
        self._claimed.update(seats)
        bases = np.array([slot.address for slot in slots])[np.searchsorted(numbers, batches)]
        addresses = bases[:, None] + fields[:-1] + rows[:, None] * row_bytes
        return Claim(Homes(row_bytes, addresses), slots, seats, self._claimed)
