"""The order of each window, which is known before its rows are."""

import numpy as np

from shmloader.arrays import Ints
from shmloader.plan.context import Pass
from shmloader.plan.draws import permutation

LARGE_WINDOW = 1 << 16


class Forecast:
    """Where rows will be after the shuffle, if the windows to come have the size that is expected."""

    def __init__(self, run: Pass, source: int, reuse: int, start: int, size: int | None) -> None:
        self.start, self.size = start, size or run.context.window_sizes.get(source)
        self._run, self._source, self._reuse = run, source, reuse
        self._orders: dict[int, Ints] = {}
        self._inverses: dict[tuple[int, int], Ints] = {}

    def order(self, start: int, count: int) -> Ints:
        """A longer order of as many bits holds the shorter one."""
        order = self._orders.get(start)
        if order is None or not count <= len(order) < 1 << count.bit_length():
            self._orders = {at: kept for at, kept in self._orders.items() if at >= self.start}
            key = self._run.order_key(self._source, "window", start)
            order = self._orders[start] = permutation(key, count)
        return order if len(order) == count else order[order < count]

    def prepare(self, ready: int, are_alike: bool) -> None:
        """Draw a large window's order while the workers are busy, and not once they wait for it."""
        count = self._count(self.start) if self.size else 0
        if 2 * ready > count > max(LARGE_WINDOW, ready) and self.start not in self._orders:
            spare = 0 if are_alike else count // 64  # rows of many sizes make windows of many counts
            self.order(self.start, (count + spare) * self._reuse)

    def start_of(self, position: int) -> int:
        assert self.size is not None
        return position - (position - self.start) % self.size

    def destinations(self, positions: Ints) -> Ints:
        """Of rising positions, as far as they can be foreseen."""
        parts = []
        while self.size and len(positions):
            start = self.start_of(int(positions[0]))
            if not (inside := int(positions.searchsorted(start + (count := self._count(start))))):
                break
            parts.append(self._inverse(start, count)[positions[:inside] - start])
            positions = positions[inside:]
        return parts[0] if len(parts) == 1 else np.concatenate([positions[:0], *parts])

    def _inverse(self, start: int, count: int) -> Ints:
        if (start, count) not in self._inverses:
            self._inverses = {key: inverse for key, inverse in self._inverses.items() if key[0] >= self.start}
            inverse = self._inverses[start, count] = np.empty(count, np.int64)
            inverse[self.order(start, count)] = np.arange(start, start + count)
        return self._inverses[start, count]

    def _count(self, start: int) -> int:
        assert self.size is not None
        total = self._run.context.pass_sizes.get(self._source, 0)  # a pass is likely as long as the last
        return min(self.size, total - start) if self.start <= total > 0 else self.size
