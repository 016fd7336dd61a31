"""Make batches of a table's rows, and wrap them for the caller."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from shmloader.arrays import Bytes
from shmloader.columns.filed import Absent
from shmloader.columns.stack import Stacker
from shmloader.columns.stacked import Stacked
from shmloader.columns.table import Table
from shmloader.errors import SampleError
from shmloader.plan.failure import Failure
from shmloader.plan.orders import TASK_SECONDS, Assemble, Result
from shmloader.randomness import Dice, Scope, scoped
from shmloader.sources.source import name_of
from shmloader.work.arena import Arena, SlotTooSmall
from shmloader.work.job import Job
from shmloader.work.parcels import ParcelWriter

Run = Stacked | list[Any]
"""Consecutive batches."""
RowsOf = Callable[[int, int], Table]
_IN_CACHE = 1 << 20


class Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Assembler:
    def __init__(self, job: Job, dice: Dice) -> None:
        self.progress = 0
        self._job, self._dice = job, dice
        steps = (("collate", job.collate), ("map_batch", job.map_batch))
        self._functions = [(f"{name}={name_of(fn)}", fn) for name, fn in steps if fn]

    def assemble(self, order: Assemble, rows: RowsOf, arena: Arena) -> Result:
        """`rows(start, end)` gives those of the order's rows. The batches before a failure still arrive."""
        result, parcel, failure = Result(), ParcelWriter(arena), None
        arena.may_ask_for_more = order.is_thrifty
        try:
            for run in self._runs(order, rows, arena):
                self._wrap(run, parcel)
                result.consumed += len(run)
                self.progress += 1
        except SlotTooSmall:
            return Result()
        except KeyboardInterrupt:
            raise
        except Failed as failed:
            failure = failed.failure
        except BaseException as error:
            failure = Failure.of(error, None, f"in batch {order.index + result.consumed}")
        result.outputs += [parcel.finish()] if result.consumed else []
        result.outputs += [failure] if failure else []
        return result

    def _runs(self, order: Assemble, rows: RowsOf, arena: Arena) -> Iterator[Run]:
        deadline = time.perf_counter() + TASK_SECONDS
        index = order.index
        for run in self._plain_runs(order, rows, arena):
            for each in self._applied(run, order.key, index) if self._functions else [run]:
                yield each
                if (self._functions or order.transform) and time.perf_counter() > deadline:
                    return
            index += len(run)

    def _applied(self, run: Run, key: int, first: int) -> Iterator[Run]:
        """A run for each result, to be wrapped before the functions can refill what they returned."""
        for number, batch in enumerate(run):
            result = self._apply(batch, key, first + number)
            yield run.replacing(number, result) if isinstance(run, Stacked) else [result]

    def _plain_runs(self, order: Assemble, rows: RowsOf, arena: Arena) -> Iterator[Run]:
        """The batches before `collate` and `map_batch`: many at once if that works, and else one by one."""
        bounds = order.bounds
        if not order.transform:
            try:
                table = rows(0, bounds[-1])
                step = self._step(table, len(bounds))
                while len(piece := bounds[: step + 1]) > 1:
                    part = table if piece == order.bounds else table.take(slice(piece[0], piece[-1]))
                    yield from self._cut(part, [bound - piece[0] for bound in piece], order, arena)
                    bounds = bounds[step:]
            except SlotTooSmall:
                raise
            except Exception:
                if bounds is order.bounds:
                    arena.rewind()
        for start, end in pairwise(bounds):
            yield from self._cut(rows(start, end), [0, end - start], order, arena)

    def _step(self, table: Table, batches: int) -> int:
        """How many batches to make at once. What goes through private memory should stay in the cache."""
        if self._functions:
            return 1 + batches * _IN_CACHE // (table.nbytes() + 1)
        if any(isinstance(column, Absent) and column.row_bytes() is None for column in table.columns):
            return 1 + batches * 4 * _IN_CACHE // (table.nbytes() + 1)
        return batches

    def _cut(self, table: Table, bounds: list[int], order: Assemble, arena: Arena) -> Iterable[Run]:
        # The user's functions get memory of their own: they may edit it, keep it, or be run again.
        borrow = order.borrow and not self._functions
        if self._job.padding:
            allocate = _private if self._functions else arena.allocate
            return Stacker(self._job.padding, allocate, borrow).stack(table, bounds)
        samples = table.samples(borrow=borrow)
        return [[samples[start:end] for start, end in pairwise(bounds)] if self._job.collate else samples]

    def _apply(self, batch: Any, key: int, index: int) -> Any:
        self._dice.seed(key + index)
        with scoped(Scope(key + index)):
            for name, fn in self._functions:
                try:
                    batch = fn(batch)
                except KeyboardInterrupt:
                    raise
                except BaseException as error:
                    raise Failed(Failure.of(error, None, f"in {name}, in batch {index}")) from None
        return batch

    def _wrap(self, run: Run, parcel: ParcelWriter) -> None:
        try:
            cells = run.cells if isinstance(run, Stacked) else (0, 0)
            parcel.add(self._job.finish(run) if self._job.finish else run, cells)
        except SlotTooSmall:
            raise
        except Exception as error:
            raise SampleError(f"a batch cannot be sent to the caller: {error}") from error


def _private(size: int) -> Bytes:
    return np.empty(size, np.uint8)
