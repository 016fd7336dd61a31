"""A full shuffle of more samples than memory holds: deal them onto piles, then shuffle each pile."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from shmloader.chunks import ChunkSet, ChunkWriter
from shmloader.chunks.joining import joined
from shmloader.chunks.values import OBJECTS
from shmloader.cli.common import progress, tables_of
from shmloader.columns.capture import table_of
from shmloader.columns.table import Table

PILE_BYTES = 32 << 20
"""The same on every machine, since the order depends on it."""

_MOST_PILES = 64
_SAMPLE_OVERHEAD = 32
_STEP = 4096


def shuffled(chunks: ChunkSet, rng: np.random.Generator, scratch: Path) -> Iterator[Table]:
    """The piles are files whose names start with `scratch`."""
    count = int(chunks.counts.sum())
    piles = min(-(-(int(chunks.nbytes.sum()) + _SAMPLE_OVERHEAD * count) // PILE_BYTES), count)
    if piles == 1:
        yield from _permuted(list(tables_of(chunks)), rng.permutation(count))
    elif piles:
        paths = [Path(f"{scratch}-{pile}") for pile in range(min(2 * piles, _MOST_PILES))]
        _deal(chunks, rng, paths)
        for path in paths:
            yield from shuffled(ChunkSet(path), rng, path)
            path.unlink()


def _deal(chunks: ChunkSet, rng: np.random.Generator, paths: list[Path]) -> None:
    with ExitStack() as stack, progress("shuffle", int(chunks.counts.sum())) as bar:
        writers = [stack.enter_context(ChunkWriter(path, chunk_bytes=1 << 18)) for path in paths]
        for table in tables_of(chunks):
            piles = rng.integers(len(paths), size=table.count)
            for pile in np.unique(piles).tolist():
                writers[pile].cutter().write_table(table.take(np.flatnonzero(piles == pile)))
            bar.update(table.count)


def _permuted(tables: list[Table], order: np.ndarray) -> Iterator[Table]:
    if len({table.schema for table in tables}) == 1:
        yield joined(tables).take(order)
        return
    samples = [sample for table in tables for sample in table.samples()]
    for start in range(0, len(order), _STEP):
        table = table_of(map(samples.__getitem__, order[start : start + _STEP].tolist()), OBJECTS)
        assert table is not None
        yield table
