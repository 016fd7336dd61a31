"""Have large samples written straight to their place in a batch, which saves a copy.

A window's permutation is known before its samples exist, so each one's batch and row can be foreseen.
It is only a guess about where rows lie: if it proves wrong, because a shard ends or a sample fails,
the batch is gathered like any other.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from shmloader.arrays import Ints, bounds_of, round_up
from shmloader.plan.orders import Homes
from shmloader.plan.slots import Slot, Slots


@dataclass(slots=True)
class _Home:
    """The large fields of one batch."""

    slot: Slot
    claimed: set[int]


@dataclass
class _Part:
    """The rows of a claim that are in one window."""

    seats: list[tuple[set[int], int]]
    slots: list[Slot]


@dataclass
class Claim:
    """The places that one task may write to, for its first so many samples."""

    homes: Homes
    parts: list[_Part]

    def __len__(self) -> int:
        return len(self.homes.addresses)

    def slots(self) -> list[Slot]:
        return [slot for part in self.parts for slot in part.slots]

    def slots_by_row(self, start: int, count: int) -> Iterator[tuple[int, list[Slot]]]:
        """Runs of these rows and their homes. Rows of the next window must not hold all of this one's."""
        for part in self.parts:
            if (inside := min(len(part.seats) - start, count)) > 0:
                yield inside, part.slots
                count -= inside
            start = max(start - len(part.seats), 0)
        if count:
            yield count, []

    def keep(self, count: int) -> None:
        """Give up all but the first so many places."""
        for part in self.parts:
            for claimed, row in part.seats[max(count, 0) :]:
                claimed.discard(row)
            count -= len(part.seats)


class Placement:
    def __init__(self, slots: Slots, batch_rows: int, rows_before: int) -> None:
        self.destinations: Callable[[Ints], list[Ints]] = lambda positions: [positions]
        """Where rows will be in the stream that is cut into batches, window by window, as far as is known."""
        self._slots, self._batch_rows, self._rows_before = slots, batch_rows, rows_before
        self._homes: dict[tuple[int, tuple[int, ...]], tuple[weakref.ref[Slot], set[int]]] = {}

    def claim(self, positions: Ints, row_bytes: tuple[int, ...]) -> Claim | None:
        fields = bounds_of([round_up(size * self._batch_rows) for size in row_bytes])
        parts, addresses = [], []
        for destinations in self.destinations(positions):
            batches, rows = np.divmod(destinations + self._rows_before, self._batch_rows)
            found = {batch: self._home(batch, row_bytes, int(fields[-1])) for batch in set(batches.tolist())}
            homes = [home for batch in batches.tolist() if (home := found[batch])]
            seats = [(home.claimed, row) for home, row in zip(homes, rows.tolist(), strict=False)]
            if len(homes) < len(batches) or any(row in claimed for claimed, row in seats):
                return None
            parts.append(_Part(seats, [home.slot for home in found.values() if home]))
            addresses.append(
                np.array([home.slot.address for home in homes])[:, None] + rows[:, None] * row_bytes
            )
        for part in parts:
            for claimed, row in part.seats:
                claimed.add(row)
        return Claim(Homes(row_bytes, np.concatenate(addresses) + fields[:-1]), parts) if parts else None

    def _home(self, batch: int, row_bytes: tuple[int, ...], size: int) -> _Home | None:
        """A home lasts as long as the rows in it and the tasks that may write there."""
        known = self._homes.get((batch, row_bytes))
        if known and (slot := known[0]()):
            return _Home(slot, known[1])
        if (slot := self._slots.allocate(size)) is None:
            return None
        if len(self._homes) % 1024 == 1023:
            self._homes = {key: home for key, home in self._homes.items() if home[0]()}
        home = _Home(slot, set())
        self._homes[batch, row_bytes] = weakref.ref(slot), home.claimed
        return home
