"""The order in which a rank visits an indexed source. These streams hold indices, not samples."""

import numpy as np
import xxhash

from shmloader.arrays import Ints, bounds_of
from shmloader.errors import ConfigError
from shmloader.plan.context import Pass
from shmloader.plan.draws import Permutation, permutation
from shmloader.plan.failure import Failure
from shmloader.plan.orders import Draw
from shmloader.plan.outline import Arrays, Chunks, Indexed
from shmloader.plan.rows import Block, Rows, Shelf
from shmloader.plan.stream import Position, Stream, split
from shmloader.plan.tasks import Task

_PIECE = 4096


def index_rows(outline: Indexed, indices: Ints) -> Rows:
    size = outline.sample_bytes if isinstance(outline, Arrays) else 0
    lengths = None if outline.lengths is None else outline.lengths[indices]
    return Rows(Shelf([Block(indices_of=outline.source)]), indices, size, lengths)


class _Counted(Stream):
    """A stream that can start at any row, so that the rows to skip are all the position it needs."""

    def __init__(self, count: int, position: Position) -> None:
        super().__init__()
        self._count = count
        self.taken = split(position)[1]

    def _advance(self, want: int) -> None:
        start = self.taken + self.ready
        if (missing := self._missing(want)) > 0 and start < self._count:
            self._emit(self._rows(np.arange(start, min(start + max(missing, _PIECE), self._count))))
        if self.taken + self.ready >= self._count:
            self._end()

    def _rows(self, positions: Ints) -> Rows:
        raise NotImplementedError


class Indices(_Counted):
    """Every `world_size`th index of a permutation that all ranks share, in an order of the rank's own."""

    def __init__(self, run: Pass, outline: Indexed, position: Position) -> None:
        shape = run.context.shape
        super().__init__(outline.count(run.rank, shape.world_size) or 0, position)
        self._outline, self._rank, self._world_size = outline, run.rank, shape.world_size
        self._own = Permutation(run.order_key(outline.source), self._count) if shape.shuffle else None
        shared = shape.shuffle and shape.world_size > 1
        self._shared = Permutation(run.common_key(outline.source), outline.size or 0) if shared else None

    def _rows(self, positions: Ints) -> Rows:
        indices = (self._own[positions] if self._own else positions) * self._world_size + self._rank
        return index_rows(self._outline, self._shared[indices] if self._shared else indices)


class Stretches(_Counted):
    """A row for each chunk, or part of one, in the rank's share.

    It holds the first sample's index, and as its size, the number of samples.
    """

    def __init__(self, run: Pass, outline: Chunks, position: Position) -> None:
        shape, chunks = run.context.shape, np.arange(len(outline.counts))
        if shape.shuffle and shape.world_size > 1:
            chunks = permutation(run.common_key(outline.source), len(chunks))
        shares = bounds_of([outline.count(rank, shape.world_size) for rank in range(shape.world_size)])
        bounds = bounds_of(outline.counts[chunks])
        cut = bounds.clip(shares[run.rank], shares[run.rank + 1])
        mine = np.flatnonzero(np.diff(cut))
        if shape.shuffle:
            mine = mine[permutation(run.order_key(outline.source), len(mine))]
        starts = outline.bounds[chunks[mine]] + cut[mine] - bounds[mine]
        self._all = Rows(Shelf([Block(indices_of=outline.source)]), starts, np.diff(cut)[mine])
        self.samples_before = bounds_of(self._all.each_size())
        super().__init__(len(mine), position)

    def _rows(self, positions: Ints) -> Rows:
        return self._all[positions]


class Sampled(Stream):
    """The indices that the caller draws from a sampler. Its mark is a digest of the first ones."""

    def __init__(self, run: Pass, outline: Indexed, position: Position) -> None:
        self._expected, skip = split(position)
        super().__init__(self._expected, skip)
        self._run, self._outline = run, outline
        self._handle = run.context.scheduler.new_handle()
        self._task: Task | None = None
        self._drawn = 0

    def _advance(self, want: int) -> None:
        context = self._run.context
        if self._task and self._task.results:
            result, self._task = self._task.results.popleft(), None
            for output in result.outputs:
                if isinstance(output, Failure):
                    return self._end(output)
                assert isinstance(output, np.ndarray)
                if not self._drawn and not self._is_as_saved(output):
                    return self._end(Failure.of(ConfigError(_OTHER_ORDER)))
                world_size = context.shape.world_size
                first_own = (self._run.rank - self._drawn) % world_size
                self._emit(index_rows(self._outline, output[first_own::world_size]))
                self._drawn += len(output)
            if result.ended:
                return self._end()
        if not self._task and self._missing(want) > 0:
            order = Draw(self._outline.source, self._handle.number, 16 * _PIECE)
            self._task = context.scheduler.submit(
                Task(order, context.paces["sampler", order.source], order.count, 0, in_caller=True)
            )
        return None

    def _is_as_saved(self, indices: Ints) -> bool:
        digest = xxhash.xxh3_64_intdigest(indices.tobytes()) >> 12
        self._mark(digest)
        return self._expected in (None, digest)


_OTHER_ORDER = (
    "the sampler gives other indices than when the state was saved, so resuming would repeat some samples "
    "and lose others. Seed the sampler from the epoch, or use shuffle=True in its place."
)
