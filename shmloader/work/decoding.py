"""Decode chunks into blocks, and fetch the large rows that were left in their files."""

import time
from dataclasses import replace
from functools import partial

from shmloader.arrays import Ints
from shmloader.chunks.mapped import MappedFiles
from shmloader.columns.filed import Filed, unfile
from shmloader.columns.table import Table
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
        result, measure = Result(), self.lengths if order.measure else None
        deadline = time.perf_counter() + TASK_SECONDS
        tables: list[Table] = []
        failures: list[Output] = []
        nbytes = 0
        for chunk, row, count in zip(
            *self._source(order.source).chunks_of(order.starts), order.counts, strict=True
        ):
            result.consumed += 1
            try:
                table = self._kept.get((order.source, chunk)) or self._read(order.source, chunk)
            except Exception as error:
                failures.append(Failure.of(error))
                break
            tables.append(table if count == table.count else table.take(slice(row, row + count)))
            if (nbytes := nbytes + _nbytes(table)) >= _IN_CACHE:
                result.outputs += arena.pack(tables, measure)
                tables, nbytes = [], 0
            if time.perf_counter() > deadline:
                break
        result.outputs += [*arena.pack(tables, measure), *failures]
        return result

    def lengths(self, table: Table) -> Ints:
        return self.unfile(table).lengths(self._job.length_fields)

    def unfile(self, table: Table) -> Table:
        return unfile(table, lambda source: partial(self._source(source).chunks.read_rows, maps=self._maps))

    def close(self) -> None:
        self._maps.clear()

    def _read(self, source: int, chunk: int) -> Table:
        # A row that is read only for its batch would fail too late to be skipped.
        table = self._source(source).chunks.read(chunk, leave_large=not self._job.skips_errors)
        if any(isinstance(leaf, Filed) for leaf in table.schema.leaves):
            leaves = (
                replace(leaf, source=source) if isinstance(leaf, Filed) else leaf
                for leaf in table.schema.leaves
            )
            table.schema = table.schema._replace(leaves=tuple(leaves))
            if len(self._kept) < _KEPT_TABLES and _nbytes(table) <= _KEPT_BYTES:
                self._kept[source, chunk] = table
        return table

    def _source(self, number: int) -> InChunks:
        source = self._job.sources[number]
        assert isinstance(source, InChunks)
        return source


def _nbytes(table: Table) -> int:
    return sum(len(column.data) for column in table.columns)
