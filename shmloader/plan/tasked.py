"""Stages that send rows through workers and keep their order: decoding chunks, and `map` and its kin."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from shmloader.arrays import Ints
from shmloader.errors import ConfigError
from shmloader.plan.context import LAST_WINDOW, Pass, deadly
from shmloader.plan.failure import Failure
from shmloader.plan.indexed import Stretches
from shmloader.plan.orders import ROW_MASK, TASK_SECONDS, Load, Order, Packed, Result, Transform
from shmloader.plan.outline import Chunks, Indexed, Mapped, Mixed, Outline, Shards
from shmloader.plan.pace import Pace
from shmloader.plan.placement import Claim, Placement
from shmloader.plan.rows import Block, Origins, Rows
from shmloader.plan.stream import Opener, Position, Stream, skipped, split
from shmloader.plan.tasks import STRIKES, Task
from shmloader.plan.window import too_little_memory

_MOST_INPUTS = 20_000
_COMPUTING_SECONDS = 0.2
_SURELY_ONE_CHUNK = 8 << 20


@dataclass(eq=False)
class _Job:
    inputs: Rows
    position: int
    mark: Any = None
    task: Task | None = None
    claim: Claim | None = None
    outputs: list[Rows] | None = None
    strikes: int = 0
    suspect: bool = False
    """It is done one input at a time, to find one that kills its worker."""

    def split(self, count: int) -> list["_Job"]:
        """Keep the first inputs, and return the job of the others, if there are any."""
        if count >= len(self.inputs):
            return []
        rest = _Job(self.inputs[count:], self.position + count, self.mark, suspect=self.suspect)
        self.inputs, self.mark = self.inputs[:count], None
        return [rest]


class _Tasked(Stream):
    """Its mark is the position of its input, and the number of inputs so far."""

    where = ""

    def __init__(
        self, run: Pass, pace: Pace, one_to_one: bool, open_input: Opener, position: Position
    ) -> None:
        (before, self._position), skip = split(position, (None, 0))
        if one_to_one:
            before, self._position, skip = skipped(before, skip), self._position + skip, 0
        super().__init__([before, self._position], skip)
        self._run, self._pace, self._input = run, pace, open_input(before)
        self._jobs: list[_Job] = []
        self._input_bytes = 0

    def under_way(self) -> int | None:
        if not self._input.drained or any(not job.task and job.outputs is None for job in self._jobs):
            return super().under_way()
        return round(sum(self._outputs_of(job.inputs) for job in self._jobs))

    def _order(self, job: _Job) -> Order:
        raise NotImplementedError

    def _rows_of(self, job: _Job, task: Task, result: Result) -> list[Rows]:
        raise NotImplementedError

    def _foreseen(self, inputs: Rows) -> Rows:
        """The outputs, as far as a dry run needs them."""
        return inputs

    def _outputs_of(self, inputs: Rows) -> float:
        """As far as that can be foreseen. Where there is a claim, it is exact."""
        raise NotImplementedError

    def _advance(self, want: int) -> None:
        self._jobs = [each for job in self._jobs for each in (job, *self._collect(job))]
        self._emit_finished()
        wanted = self._missing(want) / self._pace.outputs
        in_hand = sum(len(job.inputs) for job in self._jobs)
        allowed = math.ceil(wanted) - in_hand
        if allowed > 0:
            allowed += int(self._run.context.slack / max(self._pace.outputs, 1) / 2)
        self._input.pump(min(allowed, self._most_inputs_ready()))
        self._submit(allowed, in_hand)
        self._emit_finished()
        if not self._jobs and self._input.drained:
            self._end(self._input.failure)

    def _good_size(self) -> int:
        raise NotImplementedError

    def _most_inputs_ready(self) -> int:
        """Inputs may be much larger than outputs, or far more, so they get a limit of their own."""
        context = self._run.context
        if self._input.ready:
            self._input_bytes = self._input.pieces[0].nbytes() // len(self._input.pieces[0])
        by_work = 4 * min(max(self._good_size(), 32), _MOST_INPUTS)
        by_bytes = 2 * context.task_bytes() // max(self._input_bytes, 1)
        return 1 << 20 if context.dry else context.scheduler.target * max(min(by_work, by_bytes), 3)

    def _emit_finished(self) -> None:
        ordered = self._run.context.shape.ordered
        for job in list(self._jobs):
            if job.outputs is not None:
                self._jobs.remove(job)
                for rows in job.outputs:
                    self._emit(rows)
                if job.mark:
                    self._mark(job.mark)
            elif ordered:
                break

    def _submit(self, allowed: int, in_hand: int) -> None:
        """Start the jobs that have no task, and new ones for up to `allowed` more inputs."""
        context = self._run.context
        workers = context.scheduler.target
        fair_share = -(-(in_hand + min(allowed, self._input.ready)) // (2 * workers))
        size = max(1, min(self._good_size(), fair_share, _MOST_INPUTS))
        room = 3 * workers - sum(job.task is not None for job in self._jobs)
        i = 0
        while room > 0:
            if i == len(self._jobs):
                count = min(allowed, self._input.ready, allowed if context.dry else size)
                if count <= 0:
                    break
                inputs = self._input.take(count)
                allowed, self._position = allowed - count, self._position + count
                self._jobs.append(
                    _Job(inputs, self._position - count, [self._input.position(), self._position])
                )
            job, i = self._jobs[i], i + 1
            if job.task or job.outputs is not None:
                continue
            failure_at = job.inputs.first_failure()
            if context.dry:
                job.outputs = [self._foreseen(job.inputs)]
            elif failure_at == 0:
                self._jobs[i:i] = job.split(1)
                job.outputs = [job.inputs]
            else:
                self._jobs[i:i] = job.split(1 if job.suspect else min(size, failure_at or size))
                order = self._order(job)
                slot_bytes = self._pace.slot_bytes(len(job.inputs), job.claim is not None)
                homes = job.claim.slots if job.claim else ()
                task = Task(order, self._pace, len(job.inputs), slot_bytes, job.inputs, homes)
                task.is_patient = not (job.strikes or job.suspect)
                job.task = context.scheduler.submit(task)
                room -= 1

    def _collect(self, job: _Job) -> list[_Job]:
        """Take in what became of a job's task, and return the job of any inputs that it did not reach."""
        task = job.task
        result = task.results[-1] if task and task.results and task.results[-1].final else None
        if task is None or (result is None and task.crash is None):
            return []
        rest = job.split(result.consumed) if result else []
        job.outputs = self._rows_of(job, task, result) if result else None
        if job.claim:
            job.claim.keep(round(self._outputs_of(job.inputs)) if result else 0)
        job.task = job.claim = None
        if result:
            return rest
        if task.is_to_be_taken_apart(len(job.inputs), job.strikes):
            job.suspect, job.strikes = True, 0
        else:
            job.strikes = task.strikes_after(job.strikes)
        if job.strikes == STRIKES:
            job.outputs = [Rows.of_failure(deadly(task.crash or "", job.inputs.origin(0), self.where))]
        return []


class Transformed(_Tasked):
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

    def _order(self, job: _Job) -> Order:
        if self._placement and self._pace.wide:
            positions = job.position + np.arange(len(job.inputs))
            job.claim = self._placement.claim(positions, self._pace.wide)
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

    def _rows_of(self, job: _Job, task: Task, result: Result) -> list[Rows]:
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


class Loaded(_Tasked):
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

    def _order(self, job: _Job) -> Order:
        if self._placement and self._pace.wide:
            positions = np.arange(*self._samples_before[[job.position, job.position + len(job.inputs)]])
            job.claim = self._placement.claim(positions, self._pace.wide, in_one_window=False)
        starts, counts = (job.inputs.refs & ROW_MASK).tolist(), job.inputs.each_size().tolist()
        return Load(
            self._outline.source, starts, counts, self._measure, job.claim.homes if job.claim else None
        )

    def _outputs_of(self, inputs: Rows) -> float:
        return int(inputs.each_size().sum())

    def _foreseen(self, inputs: Rows) -> Rows:
        return Rows.of_block(Block(), inputs.nbytes(), self._sizes(inputs), self._lengths(inputs))

    def _rows_of(self, job: _Job, task: Task, result: Result) -> list[Rows]:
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
