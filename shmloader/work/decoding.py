"""Decode chunks into blocks, and fetch the large rows that were left in their files."""

import time
from dataclasses import replace
from functools import lru_cache, partial

from shmloader.arrays import Ints
from shmloader.chunks.mapped import MappedFiles
from shmloader.columns.filed import Filed, unfile
from shmloader.columns.table import Schema, Table
from shmloader.errors import ChunkError
from shmloader.plan.failure import Failure
from shmloader.plan.orders import TASK_SECONDS, Load, Output, Result
from shmloader.sources.indexed import InChunks
from shmloader.work.arena import Arena
from shmloader.work.job import Job

_IN_CACHE = 3 << 20
"""Decoded chunks are copied to the ring as soon as they have this many bytes."""
_KEPT_TABLES, _KEPT_BYTES = 4096, 2048
"""A chunk of large rows leaves a tiny table, which costs more to read again than its rows do to copy."""


class Decoder:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._maps = MappedFiles()
        self._kept: dict[tuple[int, int], Table] = {}

    def load(self, order: Load, arena: Arena) -> Result:
        try:
            return self._load(order, arena, defer=not (order.measure or order.homes))
        except (ChunkError, ValueError):
            # From a deferred column. Read in its turn, it fails in its own chunk's place.
            arena.rewind()
            return self._load(order, arena, defer=False)

    def _load(self, order: Load, arena: Arena, defer: bool) -> Result:
        result, measure = Result(), self.lengths if order.measure else None
        deadline = time.perf_counter() + TASK_SECONDS
        tables: list[Table] = []
        failures: list[Output] = []
        nbytes, room, in_homes = 0, arena.room, sum(size for _, size in order.homes or ())
        for chunk, row, count in zip(
            *self._source(order.source).chunks_of(order.starts), order.counts, strict=True
        ):
            if (table := self._kept.get((order.source, chunk))) is None:
                try:
                    table = self._read(order.source, chunk, defer)
                except Exception as error:
                    result.consumed += 1
                    failures.append(Failure.of(error))
                    break
                room -= table.nbytes() * count // table.count - count * in_homes
                if room < 0 and result.consumed:
                    break  # the task was sized for smaller chunks
            result.consumed += 1
            tables.append(arena.place(table if count == table.count else table.take(slice(row, row + count))))
            # Columns that are in the ring, or still in their file, do not count.
            nbytes += sum(len(each.data) for each in tables[-1].columns if each.data is not arena.memory)
            if nbytes >= _IN_CACHE:
                result.outputs += arena.pack(tables, measure, weigh=False)
                tables, nbytes = [], 0
            if time.perf_counter() > deadline:
                break
        result.outputs += [*arena.pack(tables, measure, weigh=False), *failures]
        return result

    def lengths(self, table: Table) -> Ints:
        return self.unfile(table).lengths(self._job.length_fields)

    def unfile(self, table: Table) -> Table:
        return unfile(table, lambda source: partial(self._source(source).chunks.read_rows, maps=self._maps))

    def close(self) -> None:
        self._maps.clear()

    def _read(self, source: int, chunk: int, defer: bool) -> Table:
        # A row that is read only for its batch would fail too late to be skipped.
        table = self._source(source).chunks.read(chunk, leave_large=not self._job.skips_errors, defer=defer)
        if any(isinstance(leaf, Filed) for leaf in table.schema.leaves):
            table.schema = _in_source(table.schema, source)
            if len(self._kept) < _KEPT_TABLES and table.nbytes() <= _KEPT_BYTES:
                self._kept[source, chunk] = table
        return table

    def _source(self, number: int) -> InChunks:
        source = self._job.sources[number]
        assert isinstance(source, InChunks)
        return source


@lru_cache(maxsize=256)  # also because one object is quick to compare with itself
def _in_source(schema: Schema, source: int) -> Schema:
    leaves = (replace(leaf, source=source) if isinstance(leaf, Filed) else leaf for leaf in schema.leaves)
    return Schema(schema.tree, tuple(leaves))
