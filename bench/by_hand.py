"""The NumPy batching that a careful user writes. The tuned peers run it in their workers.

Each worker shuffles its own part of the window, so that together they hold as many samples as shmloader does.
"""

import ctypes
import itertools
from functools import cached_property
from itertools import chain, islice

import numpy as np
import zstandard

from bench import storage
from bench.workload import BLOCK, SHARDS, WORKERS


def batches(workload, worker=0, workers=1, endless=False):
    """One worker's batches. An endless stream spares a peer its pause between epochs."""
    keep_freed_memory(workload)
    share = Share(workload, worker, workers)
    for _ in itertools.count() if endless else [0]:
        if workload.batch_size is None and not workload.max_tokens:
            stream = share.samples()
        elif workload.storage in ("generator", "mix", "sequence"):
            stream = map(workload.collate or Stacker(workload.pad), share.sample_lists())
        else:
            stream = share.gathered()
        yield from map(workload.map_batch, stream) if workload.map_batch else stream


def keep_freed_memory(workload):
    """By default glibc hands freed arrays back to the kernel, and faulting them in again can cost 5x."""
    if workload.batch_bytes < 128 << 10:  # Small arrays are faster with the defaults.
        return
    trim_threshold, top_pad, mmap_max, arena_max = -1, -2, -4, -8
    for option, value in {trim_threshold: 1 << 30, top_pad: 1 << 24, mmap_max: 0, arena_max: 1}.items():
        ctypes.CDLL(None).mallopt(option, value)


class Share:
    """One worker's part of the data. Each call of a public method serves the next epoch."""

    def __init__(self, workload, worker, workers, seed=0):
        self.workload, self.worker, self.workers = workload, worker, workers
        self.common_rng, self.rng = np.random.default_rng(seed), np.random.default_rng([seed, worker + 1])
        self.window = workload.window // workers

    @cached_property
    def columns(self):
        return storage.columns(self.workload)

    @cached_property
    def buffers(self):
        return {name: np.empty_like(column[: self.window]) for name, column in self.columns.items()}

    def samples(self):
        workload = self.workload
        if workload.storage == "sequence":
            stream = map(workload.sample, self._permutation().tolist())
        elif workload.storage == "mix":
            halves = self._read(0, SHARDS // 2), self._read(SHARDS // 2, SHARDS)
            stream = chain.from_iterable(zip(*halves, strict=True))
        else:
            stream = self._read(0, SHARDS)
        if workload.filter:
            stream = filter(workload.filter, stream)
        return map(workload.map, stream) if workload.map else stream

    def sample_lists(self):
        workload, stream = self.workload, self.samples()
        if workload.storage == "sequence" or not workload.shuffle:
            yield from _lists(stream, workload.batch_size)
            return
        for window in _lists(stream, self.window):
            lengths = np.array([len(sample["x"]) for sample in window]) if workload.bucketed else None
            for rows in self._plan(len(window), lengths):
                yield [window[row] for row in rows.tolist()]
            window.clear()

    def row_lists(self):
        """Each batch's rows in the memory-mapped columns."""
        if self.workload.storage == "arrays":
            yield from _cut(self._permutation(), self.workload.batch_size)
            return
        for start, stop in self._spans():
            lengths = np.diff(self.columns["offsets"][start : stop + 1]) if self.workload.bucketed else None
            yield from self._plan(stop - start, lengths, start)

    def gathered(self):
        if self.workload.storage in ("arrays", "chunks"):
            columns = self.columns
            gather = _ragged_gatherer(columns) if self.workload.pad else lambda rows: _take(columns, rows)
            yield from map(gather, self.row_lists())
            return
        for window in self._decompressed() if self.workload.storage == "zstd" else self._joined_blocks():
            for rows in self._plan(len(window["id"])):
                yield _take(window, rows)

    def _read(self, first, stop):
        shards = range(first + self.worker, stop, self.workers)
        return chain.from_iterable(map(self.workload.generator(), shards))

    def _permutation(self):
        order = self.common_rng.permutation(self.workload.count)
        return order[self.worker :: self.workers * self.workload.ranks]

    def _spans(self):
        count = self.workload.count // self.workload.ranks
        window = self.workload.window // WORKERS if self.workload.storage == "zstd" else self.window
        if self.workload.storage == "zstd":  # Frames cannot be cut.
            starts = range(self.worker * window, count, self.workers * window)
            return [(start, min(start + window, count)) for start in starts]
        first, stop = count * self.worker // self.workers, count * (self.worker + 1) // self.workers
        return [(start, min(start + window, stop)) for start in range(first, stop, window)]

    def _joined_blocks(self):
        for blocks in _lists(self._read(0, SHARDS), self.window // BLOCK):
            yield {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}

    def _decompressed(self):
        folder = storage.zstd_folder(self.workload)
        for start, stop in self._spans():
            for name, buffer in self.buffers.items():
                with zstandard.open(folder / f"{name}-{start}") as file:
                    file.readinto(buffer[: stop - start].data.cast("B"))
            yield {name: buffer[: stop - start] for name, buffer in self.buffers.items()}

    def _plan(self, count, lengths=None, first=0):
        """The rows of each batch in one window."""
        workload = self.workload
        order = self.rng.permutation(count * workload.reuse)
        if workload.reuse > 1:
            order %= count
        if lengths is None:
            return _cut(order + first, workload.batch_size)
        keys = np.searchsorted(workload.edges, lengths) if workload.edges else lengths
        order = order[np.argsort(keys.astype(np.uint16)[order], kind="stable")]  # 16 bits get a radix sort.
        if workload.max_tokens:
            cuts = list(_cut_by_tokens(order + first, lengths[order], workload.max_tokens))
        else:
            cuts = _cut(order + first, workload.batch_size)
        self.rng.shuffle(cuts)
        return cuts


class Stacker:
    def __init__(self, pad):
        self.pad = pad

    def __call__(self, samples):
        if not self.pad:
            return _stack(samples)
        ids, rows = np.array([sample["id"] for sample in samples]), [sample["x"] for sample in samples]
        if self.pad == "list":
            return {"id": ids, "x": rows}
        lengths = np.array([len(row) for row in rows])
        padded = np.zeros((len(rows), lengths.max()), rows[0].dtype)
        short = padded.shape[1] < 1000  # Past this, a loop over the rows beats a masked assignment.
        mask = _mask(lengths, padded.shape[1]) if short or self.pad == "mask" else None
        if short:
            padded[mask] = np.concatenate(rows)
        else:
            for target, row in zip(padded, rows, strict=True):
                target[: len(row)] = row
        return {"id": ids, "x": padded, "mask": mask} if self.pad == "mask" else {"id": ids, "x": padded}


def _stack(values):
    first = values[0]
    if isinstance(first, dict):
        return {name: _stack([value[name] for value in values]) for name in first}
    if isinstance(first, tuple):
        return tuple(map(_stack, zip(*values, strict=True)))
    return values if isinstance(first, str) else np.array(values)  # Faster than np.stack.


def _take(columns, rows):
    return {name: column.take(rows, axis=0) for name, column in columns.items()}


def _ragged_gatherer(columns):
    values, offsets = columns["x"], columns["offsets"]
    windows = np.lib.stride_tricks.sliding_window_view(values, len(values) - offsets[-1])

    def gather(rows):
        starts = offsets[rows]
        lengths = offsets[rows + 1] - starts
        width, shortest = lengths.max(), lengths.min()
        padded = windows[starts, :width]
        padded[:, shortest:] *= _mask(lengths - shortest, width - shortest)
        return {"id": columns["id"][rows], "x": padded}

    return gather


def _mask(lengths, width):
    return np.arange(width, dtype=np.int16) < lengths.astype(np.int16)[:, None]


def _lists(stream, size):
    return iter(lambda: list(islice(stream, size)), [])


def _cut(order, size):
    return [order[start : start + size] for start in range(0, len(order), size)]


def _cut_by_tokens(order, sorted_lengths, max_tokens):
    stop = len(order)
    while stop:
        start = max(stop - max(max_tokens // sorted_lengths[stop - 1], 1), 0)
        yield order[start:stop]
        stop = start
