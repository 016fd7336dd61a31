"""One job, described once for every contender."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

WORKERS = 2
SHARDS = 16
WINDOW_BYTES = 256 << 20
GENERATOR_WINDOW = 16_384
BLOCK = 100  # Samples in each item of a batched generator.


@dataclass(frozen=True)
class Workload:
    name: str
    sample: Callable
    storage: str = "generator"  # Or "mix", "batched", "sequence", "arrays", "chunks" or "zstd".
    windows: float = 3  # The epoch's length in default shuffle windows,
    samples: int | None = None  # unless it is given in samples.
    batch_size: int | None = 128
    shuffle: bool = True
    block: Callable | None = None  # `sample` for an array of ids, behind a batched generator.
    map: Callable | None = None
    filter: Callable | None = None
    collate: Callable | None = None
    map_batch: Callable | None = None
    pad: str | None = None  # How the ragged field "x" is batched: "zeros", "mask" or "list".
    bucketed: bool = False
    edges: tuple | None = None
    max_tokens: int | None = None
    reuse: int = 1
    sampler: bool = False
    ordered: bool = True
    ranks: int = 1
    epochs_per_pass: int = 1  # Above one, epochs are cut with `batches_per_epoch`.
    tensors: bool = False
    id_field: str | int = "id"
    floor: float = 1.0  # The least ratio to the best peer.
    peers: tuple = ()  # Left empty, all of them.

    @cached_property
    def sample_bytes(self):
        return sum(_size(self.sample(i)) for i in range(0, 4000, 10)) / 400

    @property
    def batch_bytes(self):
        return 4 * self.max_tokens if self.max_tokens else self.sample_bytes * (self.batch_size or 1)

    @cached_property
    def window(self):
        """shmloader's default window, rounded so that each worker's part is whole batches."""
        samples = WINDOW_BYTES / self.sample_bytes
        if self.storage in ("generator", "mix", "batched"):
            samples = min(samples, GENERATOR_WINDOW)
        return self._rounded(samples)

    @cached_property
    def count(self):
        """Samples in the source."""
        return self._rounded(self.samples or self.windows * self.window)

    @cached_property
    def kept_ids(self):
        if self.filter is None:
            return np.arange(self.count)
        return np.flatnonzero([self.filter(self.sample(i)) for i in range(self.count)])

    @property
    def delivered(self):
        """Samples that the caller gets from one pass over the source."""
        return len(self.kept_ids) * self.reuse // self.ranks

    def resized(self, samples):
        return replace(self, samples=math.ceil(samples))

    def generator(self):
        """The function of a shard that every contender runs."""
        if self.storage == "batched":
            return partial(generate_blocks, self.block, self.count // SHARDS)
        return partial(generate, self.sample, self.count // SHARDS)

    def _rounded(self, samples):
        unit = math.lcm(SHARDS, (self.batch_size or 1) * WORKERS * self.ranks * self.epochs_per_pass)
        return math.ceil(samples / unit) * unit


def generate(sample, per_shard, shard):
    for i in range(shard * per_shard, (shard + 1) * per_shard):
        yield sample(i)


def generate_blocks(block, per_shard, shard):
    ids = np.arange(shard * per_shard, (shard + 1) * per_shard)
    for start in range(0, per_shard, BLOCK):
        yield block(ids[start : start + BLOCK])


@dataclass(frozen=True)
class Sequence:
    sample: Callable
    count: int

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return self.sample(i)


def _size(value):
    if isinstance(value, dict):
        return _size(tuple(value.values()))
    if isinstance(value, tuple):
        return sum(map(_size, value))
    return len(value) if isinstance(value, str | bytes) else np.asarray(value).nbytes
