"""One worker's state, and the way from an order to its result."""

import math
import time
from dataclasses import replace
from typing import Any

import numpy as np

from shmloader.arrays import Bytes
from shmloader.columns.block import pick
from shmloader.columns.capture import Store
from shmloader.columns.table import Table
from shmloader.plan.failure import Failure, Origin
from shmloader.plan.orders import (
    ROW_BITS,
    ROW_MASK,
    Assemble,
    Draw,
    Load,
    Read,
    Refs,
    Result,
    Transform,
    Work,
)
from shmloader.plan.pace import Tally
from shmloader.randomness import Dice
from shmloader.sources.indexed import InArrays, InSequence
from shmloader.sources.source import Mapped
from shmloader.work.arena import Arena
from shmloader.work.assembling import Assembler, Failed
from shmloader.work.decoding import Decoder
from shmloader.work.job import Job
from shmloader.work.reading import Reader
from shmloader.work.stopwatch import Stopwatch, Timed
from shmloader.work.transforming import Outcome, Restored, Transformer


class Executor:
    def __init__(self, job: Job, dice: Dice, memory: Bytes) -> None:
        self._job, self._memory = job, memory
        self._stopwatch, self._decoder = Stopwatch(), Decoder(job)
        self._reader = Reader(job, dice, self._decoder.lengths)
        collate, map_batch = self._timed = [Timed(fn) if fn else None for fn in (job.collate, job.map_batch)]
        self._assembler = Assembler(replace(job, collate=collate, map_batch=map_batch), dice)
        self._late_seconds = Tally()
        """What the assembly in hand has spent in the source's functions."""
        self._transformers = [
            Transformer(source.steps if isinstance(source, Mapped) else (), dice) for source in job.sources
        ]

    def run(self, work: Work) -> Result | None:
        self._reader.close(work.closed)
        order = work.order
        if order is None:
            return None
        self._stopwatch.start()
        arena = Arena(
            self._memory, work.slot, order.homes if isinstance(order, Read | Load | Transform) else None
        )
        match order:
            case Read():
                result = self._reader.read(order, arena)
            case Draw():
                result = self._reader.draw(order)
            case Load():
                result = self._decoder.load(order, arena)
            case Transform():
                result = self._transform(order, arena)
            case Assemble():
                result = self._assemble(order, arena)
        result.used = arena.used
        self._stopwatch.stop(result)
        return result

    def news(self) -> tuple[int, Result]:
        """From another thread: a number that changes as a slow task goes on, and what it has finished."""
        position, result = self._reader.news()
        return position + self._assembler.progress + sum(each.progress for each in self._transformers), result

    def close(self) -> None:
        self._reader.close()
        self._decoder.close()

    def _table(self, rows: Refs) -> Table:
        if rows.source is None:
            return pick(
                self._memory,
                rows.addresses,
                rows.refs >> ROW_BITS,
                rows.refs & ROW_MASK,
                rows.spilled,
                self._decoder.unfile,
            )
        source = self._job.sources[rows.source]
        assert isinstance(source, InArrays)
        return source.table(rows.refs & ROW_MASK)

    def _transform(self, order: Transform, arena: Arena) -> Result:
        def store() -> Store:
            arena.rewind()
            return arena

        if isinstance(self._job.sources[order.source], InArrays):
            outcome = Outcome(len(order.rows.refs), self._table(order.rows))
        else:
            outcome = self._outcome(
                order.source,
                order.rows,
                order.key + order.position,
                time.perf_counter() + order.seconds,
                store,
            )
        lengths = iter(outcome.lengths)
        measure = (
            (lambda table: np.fromiter(lengths, np.int64, table.count))
            if outcome.lengths
            else self._decoder.lengths
        )
        outputs = (
            arena.pack_in_pieces(outcome.table, measure if order.measure else None) if outcome.table else []
        )
        if outcome.error:
            outputs.append(Failure.of(outcome.error, None, outcome.where))
        return Result(outputs, consumed=outcome.consumed, step_seconds=outcome.step_seconds)

    def _outcome(self, source: int, rows: Refs, seed: int, deadline: float, store: Any) -> Outcome:
        indexed = None if rows.source is None else self._job.sources[rows.source]
        if isinstance(indexed, InSequence):
            return self._transformers[source].run(
                indexed.data, (rows.refs & ROW_MASK).tolist(), seed, deadline, store
            )
        try:
            samples = Restored(self._table(rows))
        except Exception as error:
            if len(rows.refs) == 1:
                return Outcome(1, error=error)
            half = rows._replace(refs=rows.refs[: len(rows.refs) // 2])
            return self._outcome(source, half, seed, deadline, store)
        return self._transformers[source].run(None, samples, seed, deadline, store)

    def _assemble(self, order: Assemble, arena: Arena) -> Result:
        started, self._late_seconds = time.perf_counter(), Tally()
        result = self._assembler.assemble(
            order, lambda start, end: self._batch_rows(order, start, end), arena
        )
        parts = [fn.lap() if fn else 0.0 for fn in self._timed] + [*self._late_seconds.step_seconds]
        result.step_seconds = (max(time.perf_counter() - started - sum(parts), 0.0), *parts)
        return result

    def _batch_rows(self, order: Assemble, start: int, end: int) -> Table:
        rows = order.rows._replace(refs=order.rows.refs[start:end])
        if order.transform is None:
            return self._table(rows)
        (source, position), started = order.transform, time.perf_counter()
        outcome = self._outcome(
            source, rows, order.key + (1 << 62) + position + start, math.inf, lambda: None
        )
        if timed := sum(outcome.step_seconds):
            spent = time.perf_counter() - started
            self._late_seconds += Tally(step_seconds=outcome.step_seconds).scaled(spent / timed)
        if outcome.error is None and outcome.consumed < end - start:
            self._table(rows).samples()  # raises what cut the rows short
        if outcome.error:
            index = int(rows.refs[outcome.consumed - 1] & ROW_MASK)
            raise Failed(
                Failure.of(
                    outcome.error,
                    None if rows.source is None else Origin(rows.source, None, index),
                    outcome.where,
                )
            )
        assert outcome.table is not None
        return outcome.table
