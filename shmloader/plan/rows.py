"""References to samples. The plan moves these about in bulk, and never sees a sample."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, takewhile
from operator import itemgetter, methodcaller
from typing import NamedTuple, TypeVar

import numpy as np

from shmloader.arrays import Ints
from shmloader.plan.failure import Failure, Origin
from shmloader.plan.orders import ROW_BITS, ROW_MASK, Refs
from shmloader.plan.slots import Slot


class Origins(NamedTuple):
    """Where a block's samples came from: each stretch's first position, and its size."""

    source: int
    shard: int | None
    starts: list[int]
    counts: list[int]

    def of(self, row: int) -> Origin:
        stretch = bisect_right(ends := list(accumulate(self.counts)), row)
        return Origin(
            self.source, self.shard, self.starts[stretch] + self.counts[stretch] + row - ends[stretch]
        )


@dataclass(slots=True, eq=False)
class Block:
    """Samples in the ring, or in `spill` if it had no room; or a source's indices; or one failure."""

    address: int = 0
    slots: Sequence[Slot] = ()
    spill: bytes | None = None
    indices_of: int | None = None
    failure: Failure | None = None
    origins: Origins | None = None


class Shelf:
    """The blocks that some rows refer to. Slices of those rows share it."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = blocks

    @cached_property
    def addresses(self) -> Ints:
        return np.array([block.address for block in self.blocks], np.int64)

    @cached_property
    def spilled(self) -> dict[int, bytes]:
        return {i: block.spill for i, block in enumerate(self.blocks) if block.spill is not None}

    @cached_property
    def failed(self) -> list[int]:
        return [i for i, block in enumerate(self.blocks) if block.failure]


@dataclass(slots=True, eq=False)
class Rows:
    shelf: Shelf
    refs: Ints
    sizes: Ints | int
    lengths: Ints | None = None

    @classmethod
    def of_block(cls, block: Block, count: int, sizes: Ints | int, lengths: Ints | None) -> "Rows":
        return cls(Shelf([block]), np.arange(count), sizes, lengths)

    @classmethod
    def of_failure(cls, failure: Failure) -> "Rows":
        """A failure travels as a row, and so arrives where its sample would have."""
        return cls.of_block(Block(failure=failure), 1, 0, np.zeros(1, np.int64))

    def __len__(self) -> int:
        return len(self.refs)

    def __getitem__(self, which: slice | Ints) -> "Rows":
        if isinstance(which, slice):
            return self.arranged(itemgetter(which))
        return self.arranged(methodcaller("take", which, mode="wrap"))  # which skips a check of all indices

    def arranged(self, arrange: Callable[[Ints], Ints]) -> "Rows":
        sizes = self.sizes if isinstance(self.sizes, int) else arrange(self.sizes)
        lengths = None if self.lengths is None else arrange(self.lengths)
        return Rows(self.shelf, arrange(self.refs), sizes, lengths)

    def nbytes(self) -> int:
        return self.sizes * len(self) if isinstance(self.sizes, int) else int(self.sizes.sum())

    def each_size(self) -> Ints:
        return np.full(len(self), self.sizes) if isinstance(self.sizes, int) else self.sizes

    def compact(self) -> "Rows":
        """The same rows, holding no block that they do not need."""
        used, blocks = np.unique(self.refs >> ROW_BITS, return_inverse=True)
        shelf = Shelf([self.shelf.blocks[i] for i in used.tolist()])
        return Rows(shelf, (blocks << ROW_BITS) | (self.refs & ROW_MASK), self.sizes, self.lengths)

    def first_failure(self) -> int | None:
        if not self.shelf.failed:
            return None
        places = np.flatnonzero(np.isin(self.refs >> ROW_BITS, self.shelf.failed))
        return int(places[0]) if len(places) else None

    def block(self, row: int) -> Block:
        return self.shelf.blocks[int(self.refs[row]) >> ROW_BITS]

    def origin(self, row: int) -> Origin | None:
        block, number = self.block(row), int(self.refs[row]) & ROW_MASK
        if block.indices_of is not None:
            return Origin(block.indices_of, None, number)
        return block.origins.of(number) if block.origins else None

    def for_worker(self) -> Refs:
        rows = (
            self.compact()
            if self.shelf.failed or self.shelf.spilled or len(self) < len(self.shelf.blocks)
            else self
        )
        return Refs(rows.refs, rows.shelf.addresses, rows.shelf.spilled, rows.block(0).indices_of)


def concat(pieces: Sequence[Rows]) -> Rows:
    if len(pieces) == 1:
        return pieces[0]
    blocks: list[Block] = []
    offsets: dict[Shelf, int] = {}
    for piece in pieces:
        if piece.shelf not in offsets:
            offsets[piece.shelf] = len(blocks) << ROW_BITS
            blocks += piece.shelf.blocks
    refs, at = np.empty(sum(len(piece.refs) for piece in pieces), np.int64), 0
    for piece in pieces:
        np.add(piece.refs, offsets[piece.shelf], refs[at : (at := at + len(piece.refs))])
    sizes = pieces[0].sizes
    if not all(isinstance(piece.sizes, int) and piece.sizes == sizes for piece in pieces):
        sizes = np.concatenate([piece.each_size() for piece in pieces])
    lengths = [piece.lengths for piece in pieces if piece.lengths is not None]
    shelf = Shelf(blocks) if len(offsets) > 1 else pieces[0].shelf
    return Rows(shelf, refs, sizes, np.concatenate(lengths) if len(lengths) == len(pieces) else None)


class RowQueue:
    """Rows in order, kept in the pieces that they came in."""

    def __init__(self) -> None:
        self.pieces: deque[Rows] = deque()
        self.ready = 0
        self.taken = 0

    def put(self, rows: Rows) -> None:
        if len(rows):
            self.pieces.append(rows)
            self.ready += len(rows)

    def take(self, count: int) -> Rows:
        return concat(self.take_pieces(count))

    def take_pieces(self, count: int) -> list[Rows]:
        self.ready -= count
        self.taken += count
        taken = []
        while count:
            piece = self.pieces.popleft()
            if len(piece) > count:
                rest, piece = piece[count:], piece[:count]
                # A few rows left over must not keep a whole window in memory.
                self.pieces.appendleft(rest.compact() if len(rest) < len(rest.shelf.blocks) else rest)
            taken.append(piece)
            count -= len(piece)
        return taken


Queue = TypeVar("Queue", bound=RowQueue)


def take_turns(queues: deque[Queue]) -> Rows:
    """One row from each queue in turn: all whole rounds, or else up to the first queue that has none.

    The first must have a row. The queues are left rotated so that the first is next.
    """
    if rounds := min(queue.ready for queue in queues):
        rows = concat([piece for queue in queues for piece in queue.take_pieces(rounds)])
        return rows.arranged(lambda values: values.reshape(-1, rounds).T.ravel())
    firsts = [queue.take(1) for queue in takewhile(lambda queue: queue.ready, queues)]
    queues.rotate(-len(firsts))
    return concat(firsts)
