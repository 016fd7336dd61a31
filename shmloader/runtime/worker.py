"""A worker process: do one order at a time, and report."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
from collections import deque
from typing import NamedTuple

from shmloader.plan.orders import KEEPS_RESULTS_FROM, TASK_SECONDS, Result, Transform, Work
from shmloader.randomness import Dice
from shmloader.runtime import system
from shmloader.runtime.channel import Channel
from shmloader.runtime.ring import Mapping
from shmloader.work.executor import Executor
from shmloader.work.job import Job

STACK_SIGNAL = signal.SIGUSR2
_SLOW, _QUIETEST = 1.25 * TASK_SECONDS, 0.4


class Hello(NamedTuple):
    pid: int


def serve(channel: Channel, job: Job, dice: Dice, ring: Mapping) -> None:
    os.setpgid(0, 0)  # so that what the user's code starts can be killed with it
    system.yield_to_others()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    executor = Executor(job, dice, ring.whole())
    inbox = _Inbox(channel, executor)
    channel.send(Hello(os.getpid()))
    with contextlib.suppress(EOFError):
        while True:
            work = inbox.begin()
            inbox.end(work, executor.run(work))
    executor.close()
    gc.collect()  # there are no exit handlers here to release what the generators held, such as a pool


class _Inbox:
    """The worker's tasks, and a thread that looks after things while one of them is slow.

    It sends the samples that a generator yielded before it blocked, and hands back the tasks that wait.
    """

    def __init__(self, channel: Channel, executor: Executor) -> None:
        self._channel, self._executor = channel, executor
        self._waiting: deque[Work] = deque()
        self._kept: list[Result] = []
        self._tasks = 0
        self._is_busy, self._slow_from = False, 0.0
        self._progress: int | None = None
        self._is_wanted, self._lock = threading.Event(), threading.Lock()
        threading.Thread(target=self._watch, name="shmloader watcher", daemon=True).start()

    def begin(self) -> Work:
        while not self._waiting:
            self._waiting += self._channel.receive(block=True)
        work = self._waiting.popleft()
        self._tasks += 1
        self._slow_from = time.monotonic() + (work.order.seconds if isinstance(work.order, Transform) else 0)
        self._is_busy = work.order is not None
        if not self._is_wanted.is_set():
            self._is_wanted.set()
        return work

    def end(self, work: Work, result: Result | None) -> None:
        with self._lock:
            self._is_busy = False
            self._kept += [result] if result else []
            if work.is_patient and len(self._waiting) < KEEPS_RESULTS_FROM:
                self._waiting += self._channel.receive()
            waiting = sum(work.order is not None for work in self._waiting)
            is_overdue = sum(result.seconds for result in self._kept) > TASK_SECONDS / 2
            if is_overdue or not work.is_patient or waiting < KEEPS_RESULTS_FROM:
                self._send_kept()

    def _send_kept(self) -> None:
        kept, self._kept = self._kept, []
        if kept:
            self._channel.send(*kept)

    def _watch(self) -> None:
        patience = _SLOW
        while True:
            tasks = self._tasks
            if patience > _SLOW:  # nothing is happening, so sleep longer, but wake if a task begins
                self._is_wanted.clear()
                self._is_wanted.wait(0 if tasks != self._tasks else patience if self._is_busy else None)
            else:
                time.sleep(_SLOW)
            with self._lock:
                is_in_time = tasks != self._tasks or time.monotonic() < self._slow_from
                is_lively = is_in_time or (self._is_busy and self._report())
            patience = _SLOW if is_lively else min(1.5 * patience, _QUIETEST)

    def _report(self) -> bool:
        """Tell the coordinator of any progress, and say whether there was some."""
        self._send_kept()
        with contextlib.suppress(EOFError):
            self._waiting += self._channel.receive()
        for work in self._waiting:
            if work.order:
                work.order = None
                self._channel.send(Result(final=False, hands_back=True))
        before, (self._progress, news) = self._progress, self._executor.news()
        if has_news := bool(news.outputs) or before not in (None, self._progress):
            self._channel.send(news)
        return has_news
