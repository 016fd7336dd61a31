"""A worker process: do one order at a time, and report."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
from typing import NamedTuple

from shmloader.plan.orders import Result
from shmloader.randomness import Dice
from shmloader.runtime import system
from shmloader.runtime.channel import Channel
from shmloader.runtime.ring import Mapping
from shmloader.work.executor import Executor
from shmloader.work.job import Job

STACK_SIGNAL = signal.SIGUSR2
_SLOW = 0.05


class Hello(NamedTuple):
    pid: int


def serve(channel: Channel, job: Job, dice: Dice, ring: Mapping) -> None:
    os.setpgid(0, 0)  # so that what the user's code starts can be killed with it
    system.yield_to_others()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    executor = Executor(job, dice, ring.whole())
    watcher = _Watcher(channel, executor)
    channel.send(Hello(os.getpid()))
    with contextlib.suppress(EOFError):
        while True:
            for work in channel.receive(block=True):
                watcher.begin()
                result = executor.run(work)
                watcher.end()
                if result:
                    channel.send(result)
    executor.close()
    gc.collect()  # there are no exit handlers here to release what the generators held, such as a pool


class _Watcher:
    """Reports on a slow task, so that a generator that blocks does not hold up the samples before that."""

    def __init__(self, channel: Channel, executor: Executor) -> None:
        self._channel, self._executor = channel, executor
        self._tasks = 0
        self._is_busy = False
        self._awake, self._lock = threading.Event(), threading.Lock()
        threading.Thread(target=self._watch, name="shmloader watcher", daemon=True).start()

    def begin(self) -> None:
        self._tasks += 1
        self._is_busy = True
        if not self._awake.is_set():
            self._awake.set()

    def end(self) -> None:
        with self._lock:
            self._is_busy = False

    def _watch(self) -> None:
        progress = None
        while self._awake.wait():
            tasks = self._tasks
            time.sleep(_SLOW)
            with self._lock:
                if tasks != self._tasks:
                    continue
                if self._is_busy:
                    before, (progress, outputs) = progress, self._executor.news()
                    if outputs or before not in (None, progress):
                        self._channel.send(Result(outputs, final=False))
                    continue
                self._awake.clear()
            if tasks != self._tasks:
                self._awake.set()
