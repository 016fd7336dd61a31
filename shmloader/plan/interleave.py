"""Samples from generators: one from each open shard in turn."""

from collections import deque
from collections.abc import Iterable, Iterator
from heapq import heapreplace
from itertools import repeat

import numpy as np

from shmloader.errors import WorkerError
from shmloader.plan.context import LAST_WINDOW, Pass, deadly
from shmloader.plan.draws import Permutation
from shmloader.plan.failure import Failure, Origin
from shmloader.plan.orders import Check, Packed, Read, Result
from shmloader.plan.outline import Shards
from shmloader.plan.placement import Claim, Placement
from shmloader.plan.rows import Origins, RowQueue, Rows, take_turns
from shmloader.plan.stream import Position, Stream, split
from shmloader.plan.suspicions import Suspicions
from shmloader.plan.tasks import STRIKES, Handle, Task

_FIRST_ROWS, _MOST_ROWS = 48, 20_000
_PLACED_SHARD_BYTES = 1 << 20


class _Shard(RowQueue):
    def __init__(
        self, turn: int, index: int, handle: Handle | None, start: int = 0, first: int | None = None
    ) -> None:
        super().__init__()
        self.turn, self.index, self.taken, self.first = turn, index, start, first
        self.handle = handle
        """None once the generator has ended."""
        self.resumed = start > 0
        self.began = False
        self.task: Task | None = None
        self.claim: Claim | None = None
        self.checks: deque[Check] = deque(maxlen=64)
        self.seconds = 0.0
        self.strikes = 0
        self.suspect_until = 0
        """Up to here it is read one sample at a time, to find one that kills its worker."""

    @property
    def read(self) -> int:
        return self.taken + self.ready

    def mark(self) -> tuple[int, int | None, int | None]:
        """A shard that has nothing left has no position, so that a resume does not run it again."""
        return self.turn, self.taken if self.handle or self.ready else None, self.first


class Interleave(Stream):
    """Its mark is the open shards in turn, each with its position; the next shard; and the rows so far."""

    def __init__(
        self, run: Pass, outline: Shards, measure: bool, placement: Placement | None, position: Position
    ) -> None:
        super().__init__(*split(position))
        self._run, self._outline, self._measure, self._placement = run, outline, measure, placement
        self._scheduler, self._pace = run.context.scheduler, run.context.paces["generator", outline.source]
        shape = run.context.shape
        self._count = len(range(run.rank, outline.shards, shape.world_size))
        self._orders = None
        if shape.shuffle:
            own = Permutation(run.order_key(outline.source, "shards"), self._count)
            self._orders = own, Permutation(run.common_key(outline.source, "shards"), outline.shards)
        first_lanes = [(turn, 0, None) for turn in range(min(outline.interleave, self._count))]
        (lanes, self._next, self._rows), _ = split(position, (first_lanes, len(first_lanes), 0))
        self._lanes = deque(self._open(*lane) for lane in lanes)
        self._suspicions = Suspicions(run, outline, self._count)
        self._upcoming: deque[_Shard] = deque()
        """Shards that are read ahead of their turn, in place of those that have ended."""

    def _open(self, turn: int, start: int | None = 0, first: int | None = None) -> _Shard:
        index = np.array([turn])
        index = self._orders[0][index] if self._orders else index
        index = index * self._run.context.shape.world_size + self._run.rank
        index = self._orders[1][index] if self._orders else index
        handle = None if start is None else self._scheduler.new_handle()
        return _Shard(turn, int(index[0]), handle, start or 0, first)

    def _advance(self, want: int) -> None:
        for shard in (*self._lanes, *self._upcoming):
            if shard.task and (shard.task.results or shard.task.crash is not None):
                self._collect(shard, shard.task)
            if (
                not self._outline.replay
                and shard.began
                and shard.handle
                and not self._scheduler.is_open(shard.handle)
            ):
                self._fail_for_good(shard, "died")
        if self._run.context.shape.ordered:
            self._emit_in_turn(self._scheduler.is_brisk and self._missing(want) > len(self._lanes))
        else:
            self._emit_as_read()
        if self._next == len(self._lanes):
            self._suspicions.note_no_end(self._rows)
        if not self._lanes:
            self._end()
        elif (missing := self._missing(want)) > 0:
            self._request(missing)

    def _emit_in_turn(self, whole_rounds: bool) -> None:
        """A part of a round is a few rows, which cost each later stage as much as thousands do."""
        while self._lanes and (self._lanes[0].ready or not self._lanes[0].handle):
            if whole_rounds and any(shard.task and not shard.ready for shard in self._lanes):
                break
            if self._lanes[0].ready:
                rows = take_turns(self._lanes)
                self._rows += len(rows)
                self._emit(rows)
            else:
                self._replace_first()
            self._mark([[shard.mark() for shard in self._lanes], self._next, self._rows])

    def _emit_as_read(self) -> None:
        for _ in range(len(self._lanes)):
            while self._lanes and (self._lanes[0].ready or not self._lanes[0].handle):
                if self._lanes[0].ready:
                    self._rows += self._lanes[0].ready
                    self._emit(self._lanes[0].take(self._lanes[0].ready))
                else:
                    self._replace_first()
            self._lanes.rotate(-1)

    def _replace_first(self) -> None:
        self._lanes.popleft()
        if self._next < self._count:
            self._lanes.appendleft(self._upcoming.popleft() if self._upcoming else self._open(self._next))
            self._next += 1

    def _request(self, missing: int) -> None:
        context, lanes = self._run.context, len(self._lanes)
        share, slack = -(-missing // lanes), context.slack // lanes
        most = min(self._pace.count(context.task_bytes()), _MOST_ROWS)
        places: Iterable[tuple[int, _Shard]] = enumerate(self._lanes)
        if not context.shape.ordered:
            places = ((0, shard) for shard in self._lanes)  # any shard may supply all that is missing
        placement = self._placing()
        horizon = placement.horizon(self._pace.form.wide) if placement and context.slack else None
        if horizon:  # a window's homes are all taken at once, so it is read in as few tasks as can be
            lanes_part = -(-context.window_samples // lanes) + 1
            most = slack = self._pace.count(lanes_part * int(self._pace.nbytes + 1))
        may_run_on = slack and context.is_behind
        dry = [s for s in self._lanes if may_run_on and s.handle and self._scheduler.runs_dry(s.handle)]
        for place, shard in places:
            if shard.task or not shard.handle or place >= missing:
                continue
            room, position = share - shard.ready, self._rows + place + shard.ready * lanes
            is_due = room > 0 and room + slack >= min(most, (share + 1) // 2)
            if is_due and not (horizon and position >= horizon > self._rows):
                self._read(shard, min(room + slack, most), position)
            elif room + slack >= 0 and shard in dry and (horizon or self._scheduler.runs_dry(shard.handle)):
                # A round waits for its last shard, and then for the plan. Meanwhile the next can begin:
                # all of it if its homes are taken anyway, and else one read at a time.
                self._read(shard, min(share + slack, most), position)
        self._read_upcoming(missing, min(share + slack, most), stop=None if may_run_on else horizon)

    def _read_upcoming(self, missing: int, count: int, stop: int | None) -> None:
        lanes = len(self._lanes)
        running = sum(shard.handle is not None for shard in (*self._lanes, *self._upcoming))
        ahead = sum(shard.ready for shard in (*self._lanes, *self._upcoming))
        while running < self._outline.interleave and ahead < missing and len(self._upcoming) < 2 * lanes:
            if self._next + len(self._upcoming) == self._count:
                break
            self._upcoming.append(self._open(self._next + len(self._upcoming)))
            running += 1
        starts = self._upcoming_starts() if self._placing() else repeat(None)
        for shard, start in zip(self._upcoming, starts, strict=False):
            if start and stop and start >= stop > self._rows:
                break
            if shard.handle and not shard.task and not shard.ready and ahead < missing:
                self._read(shard, count, start)

    def _upcoming_starts(self) -> Iterator[int]:
        """Each takes over the first lane to run out, so they stop where that may be one that goes on."""
        least = max(self._pace.shortest, usual // 2) if (usual := self._usual_length()) else 0

        def end_of(shard: _Shard, start: int) -> tuple[int, bool]:
            rows = max(shard.ready, least - shard.taken) if shard.handle else shard.ready
            return start + rows * len(self._lanes), not shard.handle

        ends = sorted(end_of(shard, self._rows + place) for place, shard in enumerate(self._lanes))
        for shard in self._upcoming:
            start, is_sure = ends[0]
            if not is_sure:
                return
            yield start
            heapreplace(ends, end_of(shard, start))

    def _read(self, shard: _Shard, count: int, position: int | None) -> None:
        assert shard.handle is not None
        checks: tuple[Check, ...] = ()
        if not self._scheduler.is_open(shard.handle):
            checks = tuple(shard.checks)
            if shard.first is not None and shard.read and not (checks and checks[0].start == 0):
                checks = (Check(0, 1, shard.first), *checks)
        # At first, shards that share a worker go in step, in case one blocks it after a few samples.
        if len(self._lanes) > self._scheduler.target and not self._scheduler.is_sampling:
            so_far = int(self._pace.tally.inputs)
            count = 1 if so_far < _FIRST_ROWS else min(count, 4 * so_far // len(self._lanes) + 1)
        if shard.read < shard.suspect_until:
            count = 1
        if usual := self._usual_length():
            count = min(count, 2 * max(usual, shard.read) + 64)  # or its slot would be mostly a hole
        source, claim, lanes = self._outline.source, None, len(self._lanes)
        if (placement := self._placing()) and position is not None:
            claim = placement.claim(position + np.arange(count) * lanes, self._pace.form.wide)
            if claim:
                last_size = self._run.context.pass_sizes.get(LAST_WINDOW, 0)
                to_find_the_end = 1 if 0 < last_size <= position + len(claim) * lanes else 0
                count = min(count, len(claim) + to_find_the_end)
            else:
                count = min(count, self._pace.count(self._run.context.task_bytes()))
        shard.claim = claim
        key = self._run.key(source, "shard", shard.index)
        order = Read(
            source,
            shard.index,
            shard.handle.number,
            key,
            shard.read,
            count,
            checks,
            shard.resumed,
            self._measure,
            claim.homes if claim else None,
        )
        slot_bytes = self._pace.slot_bytes(count, claim is not None)
        task = Task(
            order,
            self._pace,
            min(count, max(usual, shard.read)) if usual else count,
            slot_bytes,
            homes=claim.slots if claim else (),
            in_caller=self._outline.in_caller,
            debt=0.0 if self._run.context.shape.ordered else shard.seconds,
            is_patient=self._outline.replay and not shard.strikes and shard.read >= shard.suspect_until,
        )
        shard.task = self._scheduler.submit(task)

    def _placing(self) -> Placement | None:
        """The placement, if it pays. Each shard takes a claim, and unequal ones spoil guesses as they end."""
        placement, pace = self._placement, self._pace
        if not (placement and placement.suits(pace.form.wide)):
            return None
        if (usual := self._usual_length()) is None:
            return placement
        if pace.longest - pace.shortest <= usual / 16 + 1:
            return placement if usual * pace.sample_bytes >= _PLACED_SHARD_BYTES else None
        spoils_most = self._next == self._count and usual < 2 * self._run.context.window_samples
        return None if spoils_most or usual * pace.sample_bytes < 8 * _PLACED_SHARD_BYTES else placement

    def _usual_length(self) -> int | None:
        """Of a shard, once some have ended."""
        tally = self._pace.tally
        return int(tally.inputs / tally.ended) + 1 if tally.ended else None

    def _collect(self, shard: _Shard, task: Task) -> None:
        assert isinstance(task.order, Read)
        while task.results:
            self._absorb(shard, task, task.results.popleft())
        if shard.claim and (task.crash is not None or not shard.task):
            shard.claim.keep(shard.read - task.order.start)
            shard.claim = None
        if task.crash is None:
            return
        shard.task = None
        if task.crash:
            shard.began = True
            if task.is_to_be_taken_apart(task.order.count, shard.strikes):
                shard.suspect_until, shard.strikes = task.order.start + task.order.count, 0
            else:
                shard.strikes = task.strikes_after(shard.strikes)
            if not self._outline.replay:
                self._fail_for_good(shard, task.crash)
            elif shard.strikes == STRIKES:
                self._fail(shard, deadly(task.crash, self._origin(shard), "in the generator"))

    def _absorb(self, shard: _Shard, task: Task, result: Result) -> None:
        shard.began = True
        shard.seconds += result.seconds
        for output in result.outputs:
            if isinstance(output, Packed):
                if not shard.read:
                    shard.first = result.first
                if output.digest is not None:
                    shard.checks.append(Check(shard.read, output.count, output.digest))
                origins = Origins(self._outline.source, shard.index, [shard.read], [output.count])
                shard.put(self._run.context.rows_of(output, task, origins))
                shard.strikes, shard.resumed = 0, False
            elif isinstance(output, Failure):
                self._fail(shard, output)
        if result.second is not None or (result.ended and shard.read == 1 and shard.first is not None):
            self._suspicions.note_opening(shard.first, result.second)
        if result.final:
            shard.task = None
        if result.ended:
            shard.handle, pace = None, self._pace
            pace.shortest, pace.longest = min(pace.shortest, shard.read), max(pace.longest, shard.read)

    def _fail(self, shard: _Shard, failure: Failure) -> None:
        shard.put(Rows.of_failure(failure))
        shard.handle = None

    def _fail_for_good(self, shard: _Shard, crash: str) -> None:
        reason = f"a worker {crash}, and its generator cannot be run again because of replay=False"
        self._fail(shard, Failure.fatal(WorkerError(reason), self._origin(shard)))

    def _origin(self, shard: _Shard) -> Origin:
        return Origin(self._outline.source, shard.index, shard.read)
