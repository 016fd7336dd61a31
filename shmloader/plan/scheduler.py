"""Which worker does which task, and how many workers there are.

A worker does one task at a time. Others wait in its inbox, which hides the round trip. It hands those
back if the first turns out slow, so nothing waits behind a generator that blocks, except the other
generators that are open in the same process.
"""

import itertools
from bisect import insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shmloader.arrays import round_up
from shmloader.plan.orders import (
    KEEPS_RESULTS_FROM,
    Assemble,
    Result,
    Span,
    Work,
)
from shmloader.plan.slots import Slot, Slots
from shmloader.plan.tasks import Handle, Task

CALLER = -1
"""The caller's number as a worker. It iterates samplers and live iterators."""
_STALLED = 0.5


class Start(NamedTuple):
    worker: int


class Run(NamedTuple):
    worker: int
    work: Work


class Stop(NamedTuple):
    worker: int


class Kill(NamedTuple):
    worker: int
    reason: str


class Store(NamedTuple):
    address: int
    data: bytes


Command = Start | Run | Stop | Kill | Store


@dataclass(eq=False)
class Worker:
    number: int
    stand_in: bool = False
    """It opens no generator, so that finished samples get out while all other workers are stuck in theirs."""
    ready: bool = False
    leaving: bool = False
    tasks: deque[Task] = field(default_factory=deque)
    """Those that it has been sent and has not reported on."""
    is_slow: bool = False
    """Whether its task has proved too slow for another to wait behind it."""
    since: float = 0.0
    """When its task began or last made progress."""
    handles: set[int] = field(default_factory=set)
    queue: deque[Task] = field(default_factory=deque)
    closed: list[int] = field(default_factory=list)

    @property
    def task(self) -> Task | None:
        return self.tasks[0] if self.tasks else None


class Scheduler:
    def __init__(self, slots: Slots, target: int, task_timeout: float | None, keep_stand_in: bool) -> None:
        self.target = target
        self.workers: dict[int, Worker] = {}
        self.caller = Worker(CALLER, ready=True)
        self.caller_goes_last = False
        """Whether the caller gets work only when nothing else is going on, since that work may block it."""
        self.sends_ahead = False
        """Whether a busy worker gets its next task, which is worth it only where messages take time."""
        self.is_brisk = False
        """Whether no task has proved slow, so that a few rows may wait for those that come next."""
        self.is_sampling = False
        """Whether open generators go before new ones, to show how many workers those will need."""
        self.idle = 0
        """How many of the `target` workers the last `dispatch` had no task for."""
        self.restarts = 0
        self.commands: list[Command] = []
        self._slots, self._task_timeout, self._keep_stand_in = slots, task_timeout, keep_stand_in
        self._numbers, self._handles = itertools.count(), itertools.count()
        self._assembling: deque[Task] = deque()
        self._floating: deque[Task] = deque()
        self._opening: deque[Task] = deque()
        self._owners: dict[int, Worker] = {}
        self._dropped: list[int] = []

    def new_handle(self) -> Handle:
        return Handle(next(self._handles), self._dropped)

    def is_open(self, handle: Handle) -> bool:
        return handle.number in self._owners

    def runs_dry(self, handle: Handle) -> bool:
        """Whether this generator's worker has nothing to follow the task that it is at."""
        owner = self._owners.get(handle.number)
        return owner is not None and not (len(owner.tasks) > 1 or self._has_work_for(owner))

    def submit(self, task: Task) -> Task:
        insort(self._queue_of(task), task, key=lambda task: task.debt)
        return task

    def _queue_of(self, task: Task) -> deque[Task]:
        if task.handle is None:
            return self._assembling if isinstance(task.order, Assemble) else self._floating
        owner = self.caller if task.in_caller else self._owners.get(task.handle)
        return owner.queue if owner else self._opening

    def abandon_all(self) -> None:
        for worker in self._everyone():
            worker.queue.clear()
            for task in worker.tasks:
                task.abandoned = True
        for queue in (self._assembling, self._floating, self._opening):
            queue.clear()

    def busy(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.tasks]

    def has_unopened(self) -> bool:
        return bool(self._opening)

    def is_starting(self) -> bool:
        return sum(worker.ready for worker in self._regulars()) < self.target

    def hosts(self) -> int:
        """How many workers have open generators, and so must stay."""
        return sum(bool(worker.handles) for worker in self.workers.values())

    def joined(self, number: int) -> None:
        self.workers[number].ready = True

    def reported(self, number: int, result: Result, now: float) -> None:
        worker = self.caller if number == CALLER else self.workers[number]
        task, worker.since = worker.task, worker.since if result.hands_back else now
        assert task is not None
        worker.is_slow = not result.final
        if result.hands_back:
            return self._take_back(worker, 1)
        task.pace.note(result, bool(task.homes), task.opens)
        task.results.append(result)
        if result.final:
            worker.tasks.popleft()
            if task.slot:
                self._slots.split(task.slot, task.slot.address + round_up(max(result.used, 1)))
        return None

    def _take_back(self, worker: Worker, place: int) -> None:
        task = worker.tasks[place]
        del worker.tasks[place]
        if task.opens and task.handle in worker.handles:
            worker.handles.remove(task.handle)
            del self._owners[task.handle]
        elif task.handle is not None and task.handle not in worker.handles:
            return  # its generator has been closed meanwhile
        if not task.abandoned:
            task.slot = None
            self._queue_of(task).appendleft(task)

    def died(self, number: int, reason: str) -> None:
        worker = self.workers.pop(number)
        begun = 1  # and one more for each result that the worker may have been keeping
        while len(worker.tasks) - begun >= KEEPS_RESULTS_FROM and worker.tasks[begun - 1].is_patient:
            begun += 1
        while len(worker.tasks) > begun:
            self._take_back(worker, -1)
        self.restarts += not worker.leaving or bool(worker.tasks)
        for task in worker.tasks:
            task.crash, task.shares_blame = reason, begun > 1
        for task in worker.queue:
            task.crash = ""
        for handle in worker.handles:
            del self._owners[handle]

    def store(self, data: bytes) -> Slot | None:
        """Move a result that did not fit its slot into the ring, if there is room."""
        slot = self._slots.allocate(len(data))
        if slot:
            self.commands.append(Store(slot.address, data))
        return slot

    def look(self, now: float) -> None:
        self.is_brisk = self.sends_ahead and not any(w.is_slow or _is_stalled(w, now) for w in self.busy())

    def dispatch(self, now: float) -> None:
        self._close_dropped()
        self._watch(now)
        self._resize(now)
        idle = [w for w in self.workers.values() if w.ready and not w.task and not w.leaving]
        for worker in sorted(idle, key=lambda worker: len(worker.handles)):
            if worker.closed or self._has_work_for(worker):
                self._occupy(worker, self._queues_for(worker, now), now)
        takers = self._regulars() if self.sends_ahead else []
        while takers:
            takers = [worker for worker in takers if self._send_ahead(worker, now)]
        self.idle = sum(not worker.task for worker in self._regulars()[: self.target])
        others_first = self.caller_goes_last and (self.busy() or self._assembling or self._floating)
        if not self.caller.task and not others_first:
            self._occupy(self.caller, [self.caller.queue], now)

    def deadline(self, now: float) -> float | None:
        """When `dispatch` must run again even if nothing happens."""
        busy = [worker for worker in self.busy() if not worker.leaving]
        times = [worker.since + self._task_timeout for worker in busy] if self._task_timeout else []
        times += [worker.since + _STALLED for worker in busy if worker.since + _STALLED > now]
        times += [
            worker.since + _patience(worker) for worker in busy if worker.task and worker.task.abandoned
        ]
        return min(times, default=None)

    def _everyone(self) -> Iterator[Worker]:
        yield self.caller
        yield from self.workers.values()

    def _regulars(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if not worker.stand_in and not worker.leaving]

    def _has_work_for(self, worker: Worker) -> bool:
        return bool(worker.queue or self._assembling or self._floating or self._opening)

    def _queues_for(self, worker: Worker, now: float) -> list[deque[Task]]:
        """The queues that this worker may take from, the most urgent first."""
        if worker.stand_in:
            return [self._assembling, self._floating] if self._all_stalled(now) else [self._assembling]
        regulars = self._regulars()
        surplus = regulars.index(worker) >= self.target
        own = [worker.queue]
        if self._opening and not surplus:
            loads = [len(other.handles) for other in regulars[: self.target] if not _is_stalled(other, now)]
            if len(worker.handles) <= min(loads, default=0) and not (worker.task and self.is_sampling):
                own.insert(self.is_sampling, self._opening)
        shared = [self._assembling, self._floating]
        # Only this worker can go on with its generators, so it leaves the rest to any that have none.
        has_help = any(other.ready and not other.handles and other is not worker for other in regulars)
        return own if surplus else own + shared if has_help else shared + own

    def _send_ahead(self, worker: Worker, now: float) -> bool:
        """Give a busy worker one more task, if it should have one."""
        sent = len(worker.tasks)
        if sent and worker.tasks[0].is_short and not worker.is_slow and self._has_work_for(worker):
            queue = next(filter(None, self._queues_for(worker, now)), None)
            if queue and queue[0].may_wait_behind(worker.tasks):
                self._occupy(worker, [queue], now)
        return len(worker.tasks) > sent

    def _occupy(self, worker: Worker, queues: list[deque[Task]], now: float) -> None:
        queue = next(filter(None, queues), None)
        if queue is None:
            if worker.closed and not worker.task:
                self.commands.append(Run(worker.number, Work(None, Span(0, 0), worker.closed)))
                worker.closed = []
            return
        task = queue[0]
        if worker is not self.caller:
            # A task without a slot returns its result in the message. That is slow, but it means
            # that a full ring can never stop the stream.
            task.slot = self._slots.allocate(task.slot_bytes)
            if task.slot is None and (worker.task or any(not _is_stalled(w, now) for w in self.busy())):
                return
        queue.popleft()
        if task.handle is not None:
            task.opens, self._owners[task.handle] = task.handle not in worker.handles, worker
            worker.handles.add(task.handle)
        slot = Span(task.slot.address, task.slot.size) if task.slot else Span(0, 0)
        self.commands.append(Run(worker.number, Work(task.order, slot, worker.closed, task.is_patient)))
        worker.closed = []
        worker.since = worker.since if worker.tasks else now
        worker.tasks.append(task)

    def _close_dropped(self) -> None:
        while self._dropped:
            handle = self._dropped.pop()
            worker = self._owners.pop(handle, None)
            for queue in [worker.queue] if worker else [self._opening, self.caller.queue]:
                for task in [task for task in queue if task.handle == handle]:
                    queue.remove(task)
            if worker:
                worker.handles.remove(handle)
                worker.closed.append(handle)
                for task in worker.tasks:
                    task.abandoned |= task.handle == handle

    def _watch(self, now: float) -> None:
        for worker in self.busy():
            if worker.leaving or worker.task is None:
                continue
            if self._task_timeout and now >= worker.since + self._task_timeout:
                self._kill(
                    worker, f"made no progress for {self._task_timeout:g} s (timeout's `task`) and was killed"
                )
            elif worker.task.abandoned and now >= worker.since + _patience(worker):
                self._kill(worker, "was stuck in work that is no longer needed")

    def _kill(self, worker: Worker, reason: str) -> None:
        worker.leaving = True
        self.commands.append(Kill(worker.number, reason))

    def _all_stalled(self, now: float) -> bool:
        return all(_is_stalled(w, now) and w.task and w.task.handle is not None for w in self._regulars())

    def _resize(self, now: float) -> None:
        regulars = self._regulars()
        for _ in range(self.target - len(regulars)):
            self._start(stand_in=False)
        spare = [worker for worker in regulars if worker.ready and not worker.task and not worker.handles]
        for worker in spare[::-1][: max(len(regulars) - self.target, 0)]:
            worker.leaving = True
            self.commands.append(Stop(worker.number))
        needed = self._keep_stand_in or ((self._assembling or self._floating) and self._all_stalled(now))
        if needed and not any(worker.stand_in and not worker.leaving for worker in self.workers.values()):
            self._start(stand_in=True)

    def _start(self, stand_in: bool) -> None:
        worker = Worker(next(self._numbers), stand_in)
        self.workers[worker.number] = worker
        self.commands.append(Start(worker.number))


def _patience(worker: Worker) -> float:
    """How long unwanted work may hold a worker. Killing it also means replaying its other generators."""
    return 10 * _STALLED if worker.handles else _STALLED


def _is_stalled(worker: Worker, now: float) -> bool:
    return worker.task is not None and now >= worker.since + _STALLED
