"""Cut a window into batches by the lengths of its samples."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shmloader.arrays import Ints, bounds_of


class Cut(NamedTuple):
    order: Ints
    """The rows, batch after batch."""
    sizes: Ints

    def rearranged(self, batches: Ints) -> "Cut":
        sizes = self.sizes[batches]
        moves = bounds_of(self.sizes)[batches] - bounds_of(sizes)[:-1]
        return Cut(self.order[np.arange(sizes.sum()) + np.repeat(moves, sizes)], sizes)


def even_sizes(count: int, size: int) -> Ints:
    """Full batches, and then a short one if rows are left."""
    return np.diff(np.append(np.arange(0, count, size), count))


@dataclass(frozen=True)
class BucketRule:
    scheme: str = "sorted"
    count: int = 10
    edges: tuple[int, ...] | None = None
    ratio: float = 0.0
    max_tokens: int | None = None
    multiple: int = 1
    """What padded lengths are rounded up to, which a token budget must count."""

    @property
    def is_fixed(self) -> bool:
        return self.scheme != "sorted"

    def edges_for(self, lengths: Ints) -> list[int]:
        if self.edges is not None or not len(lengths):
            return list(self.edges or ())
        low, high, n = int(lengths.min()), int(lengths.max()), self.count
        steps = range(1, n + 1)
        if self.scheme == "constant":
            edges = [max(high - (j - 1) * max((high - low + 1) // n, 1), low) for j in steps]
        elif self.scheme == "linear":
            edges = [round(low + j + j * (j + 1) * (high - low - n) / (n * (n + 1))) for j in steps]
        else:
            edges = [round(low + (high - low) * (1.1**j - 1) / (1.1**n - 1)) for j in steps]
        edges = sorted(set(edges))
        counts = np.bincount(bucket_of(lengths, edges), minlength=len(edges))
        return [edge for edge, count in zip(edges, counts.tolist(), strict=False) if count]

    def batch_sizes(self, edges: list[int], batch_size: int) -> Ints:
        """For each bucket, the one past the last edge included."""
        enlarged = [
            max(int(edges[-1] / max(edge, 1) * self.ratio * batch_size), batch_size) for edge in edges
        ]
        return np.array([*enlarged, batch_size])

    def by_tokens(self, lengths: Ints, edges: list[int], batch_size: int | None) -> Cut:
        """The fewest batches of neighbouring lengths within the budget. No batch spans an edge."""
        assert self.max_tokens is not None
        order = by_length(lengths)
        ascending = lengths[order]
        padded = np.maximum(-(-ascending // self.multiple) * self.multiple, 1)
        most_rows = np.maximum(self.max_tokens // padded, 1)
        buckets = np.searchsorted(edges, ascending)
        if batch_size is not None:
            most_rows = np.minimum(most_rows, self.batch_sizes(edges, batch_size)[buckets])
        # For each row as a batch's last, the earliest row that the batch could begin with. It never falls.
        earliest = np.maximum(np.arange(1, len(order) + 1) - most_rows, np.searchsorted(buckets, buckets))
        bounds = [0]
        while bounds[-1] < len(order):
            bounds.append(int(earliest.searchsorted(bounds[-1], "right")))
        return Cut(order, np.diff(bounds))


def bucket_of(lengths: Ints, edges: list[int]) -> Ints:
    longest = int(lengths.max(initial=0))
    if longest < len(lengths):  # a table is then ten times as fast as a search for each
        return np.searchsorted(edges, np.arange(longest + 1)).take(lengths)
    return np.searchsorted(edges, lengths)


def by_length(keys: Ints) -> Ints:
    small = len(keys) and keys.max() < 1 << 16
    return np.argsort(keys.astype(np.uint16) if small else keys, kind="stable")  # 16 bits get a radix sort


def by_bucket(lengths: Ints, waited: int, edges: list[int], sizes: Ints) -> tuple[Cut, Cut]:
    """Full batches of each bucket, and each bucket's last rows, which are left to wait.

    The first `waited` rows are left from the window before and may not wait again. Where a bucket
    cannot make a batch of them, they go into mixed batches that the nearest buckets fill up.
    """
    buckets = bucket_of(lengths, edges)
    totals = np.bincount(buckets, minlength=len(sizes))
    old = np.bincount(buckets[:waited], minlength=len(sizes))
    mixed, base = np.zeros_like(totals), int(sizes[-1])
    while (stale := (totals - mixed < sizes) & (old > mixed)).any():
        mixed[stale] = totals[stale]
        distances = np.abs(np.arange(len(sizes))[:, None] - np.flatnonzero(stale)).min(axis=1)
        for bucket in np.argsort(distances, kind="stable").tolist():
            mixed[bucket] += min(-mixed.sum() % base, totals[bucket] - mixed[bucket])
    batches, left = np.divmod(totals - mixed, sizes)
    grouped, starts = by_length(buckets), bounds_of(totals)
    own = [grouped[a:b] for a, b in zip(starts[:-1] + mixed, starts[1:] - left, strict=True)]
    pooled = [grouped[a : a + count] for a, count in zip(starts, mixed, strict=False)]
    batch_sizes = np.concatenate([np.repeat(sizes, batches), even_sizes(int(mixed.sum()), base)])
    return Cut(np.concatenate(own + pooled), batch_sizes), Cut(_last_rows(grouped, starts[1:], left), left)


def waiting_rows(lengths: Ints, edges: list[int], left: Ints) -> Ints:
    """The last `left[i]` rows of each bucket i, bucket by bucket."""
    buckets = bucket_of(lengths, edges)
    grouped, ends = by_length(buckets), np.bincount(buckets, minlength=len(left)).cumsum()
    return _last_rows(grouped, ends, left)


def _last_rows(grouped: Ints, ends: Ints, left: Ints) -> Ints:
    return np.concatenate([grouped[end - count : end] for end, count in zip(ends, left, strict=True)])
