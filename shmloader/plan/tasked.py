"""What the stages share that send rows through workers and keep their order."""

import math
from dataclasses import dataclass
from typing import Any

from shmloader.plan.context import Pass, deadly
from shmloader.plan.orders import Order, Result
from shmloader.plan.pace import Pace
from shmloader.plan.placement import Claim
from shmloader.plan.rows import Rows
from shmloader.plan.stream import Opener, Position, Stream, skipped, split
from shmloader.plan.tasks import STRIKES, Task

_MOST_INPUTS = 20_000


@dataclass(eq=False)
class Job:
    inputs: Rows
    position: int
    mark: Any = None
    task: Task | None = None
    claim: Claim | None = None
    outputs: list[Rows] | None = None
    strikes: int = 0
    suspect: bool = False
    """It is done one input at a time, to find one that kills its worker."""

    def split(self, count: int) -> list["Job"]:
        """Keep the first inputs, and return the job of the others, if there are any."""
        if count >= len(self.inputs):
            return []
        rest = Job(self.inputs[count:], self.position + count, self.mark, suspect=self.suspect)
        self.inputs, self.mark = self.inputs[:count], None
        return [rest]


class Tasked(Stream):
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
        self._jobs: list[Job] = []
        self._input_bytes = 0

    def under_way(self) -> int | None:
        if not self._input.drained or any(not job.task and job.outputs is None for job in self._jobs):
            return super().under_way()
        return round(sum(self._outputs_of(job.inputs) for job in self._jobs))

    def _order(self, job: Job) -> Order:
        raise NotImplementedError

    def _rows_of(self, job: Job, task: Task, result: Result) -> list[Rows]:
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
                    Job(inputs, self._position - count, [self._input.position(), self._position])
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

    def _collect(self, job: Job) -> list[Job]:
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
