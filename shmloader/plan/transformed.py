"""The stage that fetches samples, and passes them through `map` and its kin."""

import math

import numpy as np

from shmloader.errors import ConfigError
from shmloader.plan.context import Pass
from shmloader.plan.failure import Failure
from shmloader.plan.orders import TASK_SECONDS, Order, Packed, Result, Transform
from shmloader.plan.outline import Indexed, Mapped, Mixed, Outline, Shards
from shmloader.plan.placement import Placement
from shmloader.plan.rows import Rows
from shmloader.plan.stream import Opener, Position
from shmloader.plan.tasked import Job, Tasked
from shmloader.plan.tasks import Task

_COMPUTING_SECONDS = 0.2


class Transformed(Tasked):
    where = "in the source's functions"

    def __init__(
        self,
        run: Pass,
        outline: Outline,
        measure: bool,
        placement: Placement | None,
        open_input: Opener,
        position: Position,
    ) -> None:
        source, one_to_one = outline.source, not isinstance(outline, Mapped) or outline.one_to_one
        super().__init__(run, run.context.paces["transform", source], one_to_one, open_input, position)
        self._patience = math.inf if one_to_one else _patience(outline)
        self._source, self._one_to_one, self._measure, self._placement = (
            source,
            one_to_one,
            measure,
            placement if one_to_one else None,
        )

    def _advance(self, want: int) -> None:
        super()._advance(want)
        if not self.ended and not (self.taken or self.ready) and self._position > self._patience:
            reason = (
                f"a filter passed none of the first {self._patience:,} samples of a source that may never end"
            )
            self._end(Failure.of(ConfigError(f"{reason}. If some will, filter inside the generator.")))

    def _order(self, job: Job) -> Order:
        if self._placement and self._pace.form.wide:
            positions = job.position + np.arange(len(job.inputs))
            job.claim = self._placement.claim(positions, self._pace.form.wide)
            if job.claim:
                after = self._jobs.index(job) + 1
                self._jobs[after:after] = job.split(len(job.claim))
        key, homes = self._run.key(self._source, "transform"), job.claim.homes if job.claim else None
        rows = job.inputs.for_worker()
        return Transform(self._source, rows, key, job.position, self._measure, homes, self._task_seconds())

    def _good_size(self) -> int:
        most_bytes = self._run.context.task_bytes()
        by_inputs = max(most_bytes // max(self._input_bytes, 1), 1)
        return min(self._pace.count(most_bytes, self._task_seconds()), by_inputs)

    def _outputs_of(self, inputs: Rows) -> float:
        return len(inputs) * (1 if self._one_to_one else self._pace.outputs)

    def _task_seconds(self) -> float:
        """Planning takes CPU from functions that compute, so they get longer tasks if timeouts allow."""
        tally, timeout = self._pace.tally, self._run.context.settings.timeout
        is_watched = min(timeout.take or math.inf, timeout.task or math.inf) < 10 * _COMPUTING_SECONDS
        return (
            TASK_SECONDS if is_watched or tally.asleep_seconds > tally.cpu_seconds / 4 else _COMPUTING_SECONDS
        )

    def _rows_of(self, job: Job, task: Task, result: Result) -> list[Rows]:
        made, done = [], 0
        for output in result.outputs:
            if isinstance(output, Packed):
                made.append(self._run.context.rows_of(output, task))
                if self._one_to_one and not self._measure and job.inputs.lengths is not None:
                    made[-1].lengths = job.inputs.lengths[done : (done := done + output.count)]
            elif isinstance(output, Failure):
                output.origin = job.inputs.origin(-1)
                made.append(Rows.of_failure(output))
        return made


def _patience(outline: Outline) -> float:
    """How many inputs may give no output before that is an error, since waiting for one could be forever."""
    parts = list(outline.parts())
    generators = [part for part in parts if isinstance(part, Shards)]
    if generators:
        return 1_000_000 if any(part.is_endless for part in generators) else 20_000_000
    if any(isinstance(part, Mixed) and part.stop == "never" for part in parts):
        return 10_000 + 8 * sum(part.size or 1_000_000 for part in parts if isinstance(part, Indexed))
    return math.inf
