"""The plan's randomness. Each draw is a function of a key, so any part of a stream can be made again."""

import numpy as np
import xxhash

from shmloader.arrays import Array, Ints

_LARGEST_TABLE = 1 << 22
_IN_CACHE = 1 << 15


def key_of(*parts: int | str) -> int:
    return xxhash.xxh3_64_intdigest(" ".join(map(str, parts)).encode())


def random_words(key: int, count: int) -> Array:
    """Raw bits, which unlike NumPy's distributions are the same in every release."""
    words: Array = np.random.PCG64(key).random_raw(count)
    return words


def permutation(key: int, count: int) -> Ints:
    """Sorting random words that carry their index is faster than shuffling, once they outgrow the cache."""
    words = random_words(key, count)
    for start in range(0, count, _IN_CACHE):
        piece = words[start : start + _IN_CACHE]
        piece <<= np.uint64(count.bit_length())
        piece |= np.arange(start, start + len(piece), dtype=np.uint64)
    words.sort()
    words &= np.uint64((1 << count.bit_length()) - 1)
    return words.view(np.int64)


class Permutation:
    """A permutation of `range(count)` that takes no memory when it is large."""

    def __init__(self, key: int, count: int) -> None:
        self._count = count
        self._table = permutation(key, count) if count <= _LARGEST_TABLE else None
        self._round_keys = random_words(key, 6) if self._table is None else ()

    def __getitem__(self, positions: Ints) -> Ints:
        if self._table is not None:
            return self._table[positions]
        values = self._scramble(positions.astype(np.uint64))
        while len(outside := np.flatnonzero(values >= self._count)):
            values[outside] = self._scramble(values[outside])
        return values.view(np.int64)

    def _scramble(self, values: Array) -> Array:
        """A Feistel network, which permutes the integers of as many bits as the count has."""
        bits = (self._count - 1).bit_length()
        low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
        for key in self._round_keys:
            low = values & ((np.uint64(1) << low_bits) - np.uint64(1))
            noise = (low + key) * np.uint64(0x9E3779B97F4A7C15)
            noise = (noise ^ (noise >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            values = (low << high_bits) | ((values >> low_bits) ^ (noise >> (np.uint64(64) - high_bits)))
        return values
