"""The worker count for `num_workers="auto"`, from measurements alone.

While the caller lacks batches and all workers are busy, the count doubles, up to what would keep the
cores busy. While batches wait for the caller, it falls to what the caller's pace needs. Two memories
keep it from going to and fro: a ceiling where growing did not help, and a floor where shrinking hurt.
"""

import math
from typing import NamedTuple

from shmloader.plan.pace import Tally

DRY = 0.1
"""The caller lacks batches if none was ready for this share of the time."""
_CALM_SECONDS = 1.0
"""A reason to shrink must hold for this long, and for two readings."""
_SLOW_SECONDS = 1.0
"""Where tasks are so long that a reading takes this, the count quadruples."""
_FIRST_RETRY_SECONDS = 30.0


class Reading(NamedTuple):
    """A stretch of time with one worker count."""

    seconds: float
    dry: float
    """The share of it in which no batch was ready."""
    idle: float
    """The share of the workers that had no task then."""
    movable: float
    """The share of the work that any worker could have done, which open generators' is not."""
    rate: float
    """The work done, in batches a second."""
    cost: Tally
    """The workers' time for one batch."""
    step: float | None
    """The caller's time for one batch, if it used any."""


class _Level(NamedTuple):
    workers: int
    rate: float
    cost: float


class _Shrunk(NamedTuple):
    workers: int
    need: float


def enough_for(need: float) -> int:
    """The count for a caller that keeps so many workers busy."""
    return math.ceil(need + 0.25)


def most_workers(cores: int) -> int:
    """Even for work that only waits. Each takes a process, and one of the coordinator's descriptors."""
    return max(128, 4 * cores)


def useful_workers(work: Tally, cores: int, leniency: float = 1.0) -> int:
    """How many workers keep the cores busy with such work. Half as many again make up for bad timing."""
    waits = work.asleep_seconds / max(work.cpu_seconds, 1e-9)
    more = max(round(1.5 * cores * waits * leniency), 1) if waits * leniency > 0.25 else 0
    return min(cores + more, most_workers(cores))


class Autoscaler:
    def __init__(self, cores: int) -> None:
        self.workers = cores
        self.fitting = most_workers(cores)
        """How many the memory has room for."""
        self.ceiling: _Level | None = None
        """The count past which more workers were seen not to help."""
        self._cores = cores
        self._hosts = 0
        """How many workers generators should be spread over as they open."""
        self._is_fed = False
        self._step: float | None = None
        self._need: float | None = None
        """How many workers the caller would keep busy if it never waited."""
        self._trial: _Level | None = None
        """Where the last growth began, until it has proved itself."""
        self._doubted = False
        self._retry_in, self._retry_seconds = 0.0, _FIRST_RETRY_SECONDS
        self._lower: list[tuple[float, int]] = []
        """The latest readings that asked for fewer workers: their seconds, and how many."""
        self._shrunk: _Shrunk | None = None
        self._floor = 1

    def expect(self, lanes: int, work: Tally) -> None:
        """So many generators can be open at once, and this is what the work looks like."""
        self._hosts = hosts = min(lanes, useful_workers(work, self._cores))
        if hosts > self._cores:  # they are read in turn, so the worker with the most sets the pace
            self._hosts = math.ceil(lanes / (lanes // hosts))

    def place(self) -> int:
        """The count when generators are about to open. They cannot move, so it must be right at once."""
        if not self._is_fed:
            hedge = 1 if self._shrunk else 2  # by then the caller's need has been seen to hold
            asked = self._hosts if self._need is None else hedge * self._enough(self._need)
            self._grow_to(min(self._hosts, asked, self._most()))
        return self.workers

    def review(self, reading: Reading) -> int:
        self._step = reading.step or self._step
        self._is_fed = reading.dry < DRY
        self._age_ceiling(reading)
        self._need = need = reading.cost.own_seconds / self._step if self._step else None
        useful = useful_workers(reading.cost, self._cores)
        is_excessive = self.workers > max(useful_workers(reading.cost, self._cores, leniency=3), self._hosts)
        wanted = useful if is_excessive else self.workers
        if self._is_fed:
            self._trial = None
            wanted = wanted if need is None else min(wanted, self._enough(need))
        elif self._trial and not self._has_helped(self._trial, reading):
            return self.workers
        elif reading.idle > 0.6:
            busy = self.workers * (1 - reading.idle)
            wanted = min(wanted, max(math.ceil(2 * busy), self._cores, self._hosts))
        elif reading.idle < 0.25 and self.workers < useful:
            wanted = self._grown(reading, useful)
        self._move(min(wanted, self.fitting), reading)
        return self.workers

    def _most(self) -> int:
        return min(self.fitting, self.ceiling.workers) if self.ceiling else self.fitting

    def _enough(self, need: float) -> int:
        is_as_before = self._shrunk and _is_near(need, self._shrunk.need)
        return max(enough_for(need), self._floor if is_as_before else 1)

    def _grown(self, reading: Reading, useful: int) -> int:
        stride = 3 if reading.seconds > _SLOW_SECONDS else 1
        most = self.workers + round(stride * self.workers * reading.movable + 0.25)
        asked = most if self._need is None else max(enough_for(self._need), self.workers + 1)
        return max(min(most, asked, useful, self._most()), self.workers)

    def _grow_to(self, workers: int) -> None:
        if workers > self.workers and self._shrunk:
            self._floor = self._shrunk.workers + math.ceil(self._shrunk.need / 8)
        self.workers = max(workers, self.workers)

    def _move(self, wanted: int, reading: Reading) -> None:
        if wanted >= self.workers:
            self._lower.clear()
            if wanted > max(self.workers, self._cores):
                self._trial = _Level(self.workers, reading.rate, reading.cost.own_seconds)
            self._grow_to(wanted)
            return
        self._lower.append((reading.seconds, wanted))
        if len(self._lower) < 2 or sum(seconds for seconds, _ in self._lower) < _CALM_SECONDS:
            return
        self.workers = max(workers for _, workers in self._lower)
        self._lower.clear()
        if self._is_fed and (need := self._need) is not None:
            if not (self._shrunk and _is_near(need, self._shrunk.need)):
                self._floor = 1
            self._shrunk = _Shrunk(self.workers, need)

    def _has_helped(self, before: _Level, reading: Reading) -> bool:
        """Judge the last growth, and take it back if two readings speak against it."""
        gain = 0.1 * (self.workers / before.workers - 1)
        has_helped = reading.rate >= before.rate * (1 + gain)
        if has_helped or self._doubted:
            self._trial = None
        if self._doubted and not has_helped:
            self.ceiling = before._replace(workers=max(before.workers, self._cores))
            self.workers = self.ceiling.workers
            self._retry_in, self._retry_seconds = self._retry_seconds, 4 * self._retry_seconds
        self._doubted = self._trial is not None
        return has_helped

    def _age_ceiling(self, reading: Reading) -> None:
        """A ceiling holds for the work that it was found on, and is tried again ever more rarely."""
        self._retry_in -= reading.seconds
        self._doubted &= self._trial is not None
        if self.ceiling and not 0.5 < reading.cost.own_seconds / self.ceiling.cost < 2.5:
            self.ceiling, self._retry_seconds = None, _FIRST_RETRY_SECONDS
        elif self._retry_in <= 0:
            self.ceiling = None


def _is_near(one: float, other: float) -> bool:
    return abs(one - other) <= 0.25 * max(one, other, 1)
