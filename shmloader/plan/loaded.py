"""The stage that decodes chunks."""

from functools import partial
from typing import cast

import numpy as np

from shmloader.arrays import Ints
from shmloader.plan.context import LAST_WINDOW, Pass
from shmloader.plan.failure import Failure
from shmloader.plan.indexed import Stretches
from shmloader.plan.orders import ROW_MASK, Load, Order, Packed, Result
from shmloader.plan.outline import Chunks
from shmloader.plan.placement import Placement
from shmloader.plan.rows import Block, Origins, Rows
from shmloader.plan.stream import Position
from shmloader.plan.tasked import Job, Tasked
from shmloader.plan.tasks import Task
from shmloader.plan.window import too_little_memory

_SURELY_ONE_CHUNK = 8 << 20


class Loaded(Tasked):
    """Its inputs are `Stretches`. Sizes, and lengths if known, come from the index, as in a dry run."""

    where = "while decoding"

    def __init__(
        self, run: Pass, outline: Chunks, measure: bool, placement: Placement | None, position: Position
    ) -> None:
        pace = run.context.paces["decode", outline.source]
        if pace.seconds is None and len(outline.counts):
            pace.outputs, pace.nbytes = float(outline.counts.mean()), float(outline.nbytes.max())
            pace.sample_bytes = int(outline.nbytes.sum() // outline.counts.sum())
        super().__init__(run, pace, False, partial(Stretches, run, outline), position)
        self._outline, self._measure, self._placement = outline, measure, placement
        self._samples_before = cast(Stretches, self._input).samples_before
        if placement:
            run.context.pass_sizes[LAST_WINDOW] = int(self._samples_before[-1])

    def _good_size(self) -> int:
        return self._pace.count(2 * self._run.context.task_bytes())  # most of its work is one copy

    def _order(self, job: Job) -> Order:
        if self._placement and self._pace.form.wide:
            positions = np.arange(*self._samples_before[[job.position, job.position + len(job.inputs)]])
            job.claim = self._placement.claim(positions, self._pace.form.wide, in_one_window=False)
        starts, counts = (job.inputs.refs & ROW_MASK).tolist(), job.inputs.each_size().tolist()
        return Load(
            self._outline.source, starts, counts, self._measure, job.claim.homes if job.claim else None
        )

    def _outputs_of(self, inputs: Rows) -> float:
        return int(inputs.each_size().sum())

    def _foreseen(self, inputs: Rows) -> Rows:
        return Rows.of_block(Block(), inputs.nbytes(), self._sizes(inputs), self._lengths(inputs))

    def _rows_of(self, job: Job, task: Task, result: Result) -> list[Rows]:
        made: list[Rows] = []
        at = 0
        for output in result.outputs:
            if isinstance(output, Packed):
                inputs = job.inputs[at : (at := at + output.inputs)]
                memory = self._run.context.settings.memory
                if isinstance(output.place, bytes) and len(output.place) > max(memory, _SURELY_ONE_CHUNK):
                    error = too_little_memory(memory, "one chunk", len(output.place))
                    return [*made, Rows.of_failure(Failure.of(error, inputs.origin(0)))]
                starts, counts = (inputs.refs & ROW_MASK).tolist(), inputs.each_size().tolist()
                origins = Origins(self._outline.source, None, starts, counts)
                output.sizes = self._sizes(inputs)
                output.lengths = output.lengths if self._measure else self._lengths(inputs)
                rows = self._run.context.rows_of(output, task, origins)
                made += job.claim.by_window(rows, sum(map(len, made))) if job.claim else [rows]
            elif isinstance(output, Failure):
                made.append(Rows.of_failure(output))
        return made

    def _sizes(self, inputs: Rows) -> Ints | int:
        chunks = np.searchsorted(self._outline.bounds, inputs.refs & ROW_MASK, "right") - 1
        sizes = self._outline.nbytes[chunks] // self._outline.counts[chunks]
        return int(sizes[0]) if (sizes == sizes[0]).all() else np.repeat(sizes, inputs.each_size())

    def _lengths(self, inputs: Rows) -> Ints | None:
        known = self._outline.lengths
        stretches = zip((inputs.refs & ROW_MASK).tolist(), inputs.each_size().tolist(), strict=True)
        return (
            None
            if known is None
            else np.concatenate([known[start : start + count] for start, count in stretches])
        )
