"""Have wide samples written straight to their place in a batch, which saves a copy.

A window's permutation is known before its samples exist, so each one's batch and row can be foreseen.
It is only a guess about where rows lie: if it proves wrong, because a shard ends or a sample fails,
the batch is gathered like any other.
"""

import weakref
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from shmloader.arrays import ALIGNMENT, Array, Ints, round_up
from shmloader.columns.column import LARGE_ROW
from shmloader.columns.stack import LEASE_BYTES
from shmloader.columns.table import Wide
from shmloader.plan.context import Context
from shmloader.plan.forecast import Forecast
from shmloader.plan.orders import Homes
from shmloader.plan.rows import Rows, Shelf
from shmloader.plan.settings import WINDOW_BYTES
from shmloader.plan.slots import Slot

_LEAST_WINDOW_BYTES = 1 << 20
_MOST_SEATS = 1 << 21
"""A long pass starts afresh now and then, at the price of one window that is gathered."""


@dataclass
class Claim:
    """The places that one task may write to, for its first so many samples."""

    homes: Homes
    slots: list[Slot]
    slot_of: Ints
    seats: Ints
    taken: Array
    in_window: int
    """How many of the samples are in the window of the first."""

    def __len__(self) -> int:
        return len(self.seats)

    def keep(self, count: int) -> None:
        """Give up all but the first so many places."""
        self.taken[self.seats[count:]] = False

    def by_window(self, rows: Rows, first: int) -> list[Rows]:
        """The rows of one block, from place `first` on, cut so that no window holds another's homes."""
        if self.in_window >= len(self):
            return [rows]
        block, cut, parts = rows.block(0), min(max(self.in_window - first, 0), len(rows)), []
        own = [slot for slot in block.slots if slot not in self.slots]
        for start, end in ((0, cut), (cut, len(rows))):
            homes = [self.slots[i] for i in np.unique(self.slot_of[first + start : first + end]).tolist()]
            parts.append(replace(rows[start:end], shelf=Shelf([replace(block, slots=own + homes)])))
        return parts


class Placement:
    """A *home* holds the wide fields of a few batches, for as long as rows or tasks refer to it."""

    def __init__(self, context: Context, rows_before: int) -> None:
        self.forecast: Forecast | None = None
        """That of the window which the rows pass on their way to their batches."""
        self._slots, self._batch_rows, self._rows_before = context.slots, context.shape.rows, rows_before
        # A sample that is handed out by itself has a lease of its own, which would pin all of its home.
        self._home_bytes = min(LEASE_BYTES, context.settings.memory // 256) * bool(context.shape.batch_size)
        self._memory = context.settings.memory
        self._wide: Wide = ()
        self._homes: dict[int, weakref.ref[Slot]] = {}
        self._first_seat, self._taken = 0, np.zeros(0, bool)

    def suits(self, wide: Wide) -> bool:
        """Not if a claim would span thousands of windows, or if a few of them fill the ring."""
        if not wide or self._home_rows(wide) * _row_bytes(wide) < LARGE_ROW:
            return False
        size = self.forecast and self.forecast.size
        return not size or _LEAST_WINDOW_BYTES <= size * _row_bytes(wide) <= self._memory / 3

    def horizon(self, wide: Wide, position: int | None = None) -> int | None:
        """The end of a position's window, or of the one that is filling, if windows are large.

        To write past it takes all of another window's memory.
        """
        forecast = self.forecast
        least = min(WINDOW_BYTES / 3, self._memory / 12)
        if not (forecast and forecast.size) or forecast.size * _row_bytes(wide) < least:
            return None
        return forecast.start_of(forecast.start if position is None else position) + forecast.size

    def claim(self, positions: Ints, wide: Wide, in_one_window: bool = True) -> Claim | None:
        """By default only in one large window: a block that spanned two would keep both in memory."""
        if not self.suits(wide):
            return None
        if wide != self._wide and any(home() for home in self._homes.values()):
            return None  # each form would take a window's memory
        horizon = self.horizon(wide, int(positions[0]))
        in_window = len(positions) if horizon is None else int(positions.searchsorted(horizon))
        positions = positions[:in_window] if in_one_window else positions
        positions = self.forecast.destinations(positions) if self.forecast else positions
        destinations = positions + self._rows_before
        if not len(destinations):
            return None
        first, last = int(destinations.min()), int(destinations.max())
        self._make_room_for(last, wide)
        if first < self._first_seat or self._taken[seats := destinations - self._first_seat].any():
            return None
        home_rows = self._home_rows(wide)
        # With a gap after each field, no run of rows goes on into another home, and so no lease.
        fields = [0, *accumulate(round_up(size * home_rows) + ALIGNMENT for _, size in wide)]
        numbers, rows = np.divmod(destinations, home_rows)
        lowest, slots = first // home_rows, []
        for number in range(lowest, last // home_rows + 1):
            if (slot := self._homes[number]() if number in self._homes else None) is None:
                if (slot := self._slots.allocate(fields[-1])) is None:
                    return None
                self._homes[number] = weakref.ref(slot)
            slots.append(slot)
        self._taken[seats] = True
        slot_of = numbers - lowest
        bases = np.array([slot.address for slot in slots])[slot_of]
        homes = {
            (leaf, size): bases + at + rows * size for (leaf, size), at in zip(wide, fields, strict=False)
        }
        return Claim(homes, slots, slot_of, seats, self._taken, in_window)

    def _home_rows(self, wide: Wide) -> int:
        return max(self._home_bytes // (self._batch_rows * _row_bytes(wide)), 1) * self._batch_rows

    def _make_room_for(self, last: int, wide: Wide) -> None:
        has_many_homes = len(self._homes) > _MOST_SEATS >> 4
        if wide != self._wide or last - self._first_seat >= _MOST_SEATS or has_many_homes:
            self._wide, self._homes = wide, {}
            self._first_seat, self._taken = max(last - _MOST_SEATS // 2, 0), np.zeros(_MOST_SEATS, bool)


def _row_bytes(wide: Wide) -> int:
    return sum(size for _, size in wide)
