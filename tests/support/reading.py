"""Short ways to read a loader, and to count calls made in any process."""

import os
import time

import numpy as np

import shmloader as sl


def inline(source, **options):
    return sl.Loader(source, **{"num_workers": 0, **options})


def batches(source, **options):
    """One epoch."""
    with inline(source, **options) as loader:
        return list(loader)


def only_batch(samples, **options):
    (batch,) = batches(lambda: iter(samples), batch_size=len(samples), **options)
    return batch


def lists(arrays):
    return [array.tolist() for array in arrays]


def flat(arrays):
    return [value for array in arrays for value in np.asarray(array).tolist()]


def count_to(n):
    return sl.from_generator(lambda: iter(range(n)))


def in_shards(*sizes, **options):
    """Shard i counts up from 100 * i."""
    return sl.from_generator(lambda i: iter(range(100 * i, 100 * i + sizes[i])), len(sizes), **options)


class Calls:
    """A log of numbers that every process appends to."""

    def __init__(self, path):
        self.path = str(path)
        self.clear()

    def __call__(self, number):
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, np.int64(number).tobytes())
        os.close(descriptor)
        return number

    def clear(self):
        open(self.path, "w").close()

    def read(self):
        return np.fromfile(self.path, np.int64).tolist()

    def settled(self, least):
        """The number of calls once there are at least so many, and no more come."""
        before, deadline = None, time.monotonic() + 20
        while ((count := len(self.read())) != before or count < least) and time.monotonic() < deadline:
            before = count
            time.sleep(0.25)
        return count
