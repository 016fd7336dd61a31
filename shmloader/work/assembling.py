"""Make batches of a table's rows, and wrap them for the caller."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from shmloader.arrays import Bytes
from shmloader.columns.stack import Stacked, Stacker
from shmloader.columns.table import Table
from shmloader.errors import SampleError
from shmloader.plan.failure import Failure
from shmloader.plan.orders import TASK_SECONDS, Assemble, Result
from shmloader.randomness import Dice, Scope, scoped
from shmloader.sources.source import name_of
from shmloader.work.arena import Arena, ParcelWriter
from shmloader.work.job import Job


class Assembler:
    def __init__(self, job: Job, dice: Dice) -> None:
        self.progress = 0
        self._job, self._dice = job, dice
        self._where = ""

    def assemble(self, order: Assemble, rows: Callable[[int, int], Table], arena: Arena) -> Result:
        """`rows(start, end)` gives those of the order's rows."""
        result, parcel, cells = Result(), ParcelWriter(arena), (0, 0)
        deadline = time.perf_counter() + 2 * TASK_SECONDS
        failures = []
        try:
            for batches, count, stacked in self._runs(order, rows, arena):
                self._send(batches, parcel)
                cells = (cells[0] + stacked.cells[0], cells[1] + stacked.cells[1]) if stacked else cells
                result.consumed += count
                self.progress += 1
                if (
                    self._job.collate or self._job.map_batch or order.transform
                ) and time.perf_counter() > deadline:
                    break
        except KeyboardInterrupt:
            raise
        except Failed as failed:
            failures.append(failed.failure)
        except BaseException as error:
            failures.append(Failure.of(error, None, f"{self._where}in batch {order.index + result.consumed}"))
        self._where = ""
        result.outputs = [parcel.finish(cells), *failures] if result.consumed else [*failures]
        return result

    def _runs(
        self, order: Assemble, rows: Callable[[int, int], Table], arena: Arena
    ) -> Iterator[tuple[Iterable[Any], int, Stacked | None]]:
        """Runs of batches, with their number."""
        job, bounds = self._job, order.bounds
        hands_on = job.collate is None and job.map_batch is None
        stacker = job.padding and Stacker(
            job.padding, arena.allocate if hands_on else _private, order.borrow and hands_on
        )
        if hands_on and not order.transform:
            try:
                table = rows(0, bounds[-1])
                runs = stacker.stack(table, bounds) if stacker else None
                samples = [] if stacker else table.samples(borrow=order.borrow)
            except Exception:
                arena.rewind()  # and find the batch at fault below, since those before it must arrive
            else:
                yield from (
                    ((run, len(run.bounds) - 1, run) for run in runs)
                    if runs
                    else [(samples, len(samples), None)]
                )
                return
        whole = self._all_samples(order, rows) if job.collate else None
        for i, (start, end) in enumerate(pairwise(bounds)):
            stacked = stacker.stack(rows(start, end), [0, end - start])[0] if stacker else None
            samples = [] if stacked else whole[start:end] if whole else rows(start, end).samples()
            if not hands_on:
                batch = self._apply(
                    order.key + order.index + i,
                    next(iter(stacked)) if stacked else samples if job.collate else samples[0],
                )
            if stacked and not hands_on:
                stacked.tree, stacked.leaves = None, [[batch]]
            yield stacked or (samples if hands_on else [batch]), 1, stacked

    def _all_samples(self, order: Assemble, rows: Callable[[int, int], Table]) -> list[Any] | None:
        try:
            return None if order.transform else rows(0, order.bounds[-1]).samples()
        except Exception:
            return None

    def _apply(self, seed: int, batch: Any) -> Any:
        self._dice.seed(seed)
        with scoped(Scope(seed)):
            for name, fn in (("collate", self._job.collate), ("map_batch", self._job.map_batch)):
                if fn:
                    self._where = f"in {name}={name_of(fn)}, "
                    batch = fn(batch)
        self._where = ""
        return batch

    def _send(self, batches: Iterable[Any], parcel: ParcelWriter) -> None:
        try:
            parcel.add(self._job.finish(batches) if self._job.finish else batches)
        except Exception as error:
            raise SampleError(f"a batch cannot be sent to the caller: {error}") from error


class Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def _private(size: int) -> Bytes:
    return np.empty(size, np.uint8)
