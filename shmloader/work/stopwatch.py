"""Time a task, and tell computing from waiting for a core and from waiting for anything else."""

import mmap
import os
import resource
import time
from collections.abc import Callable
from typing import Any

from shmloader.plan.orders import Result
from shmloader.sources.source import name_of

_DOUBTS = 16
"""Asking the scheduler is slow, so it is done only for this many tasks after one that slept."""


class Stopwatch:
    def __init__(self) -> None:
        self._weigh_at = 0.0
        self._doubts = _DOUBTS

    def start(self) -> None:
        self._queued = _queued_seconds() if self._doubts else None
        self._started, (self._cpu, self._sleeps) = time.perf_counter(), _usage()

    def stop(self, result: Result) -> None:
        cpu, sleeps = _usage()
        result.cpu_seconds = cpu - self._cpu
        result.seconds = (now := time.perf_counter()) - self._started
        has_slept = sleeps > self._sleeps and result.cpu_seconds < 0.8 * result.seconds
        self._doubts = _DOUBTS if has_slept else max(self._doubts - 1, 0)
        if not has_slept or self._queued is None:  # this also covers what a hypervisor took
            result.queued_seconds = max(result.seconds - result.cpu_seconds, 0.0)
        else:
            result.queued_seconds = _queued_seconds() - self._queued
        if now >= self._weigh_at:
            pages = _numbers("/proc/self/statm")
            result.resident, self._weigh_at = (pages[1] - pages[2]) * mmap.PAGESIZE, now + 1


class Timed:
    """A function that adds up the time of its calls."""

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.__name__, self._fn, self._seconds = name_of(fn), fn, 0.0

    def __call__(self, argument: Any) -> Any:
        started = time.perf_counter()
        try:
            return self._fn(argument)
        finally:
            self._seconds += time.perf_counter() - started

    def lap(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds


def _usage() -> tuple[float, int]:
    """CPU seconds and sleeps so far, with those of the threads of the user's libraries."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime, usage.ru_nvcsw


def _queued_seconds() -> float:
    return _numbers("/proc/thread-self/schedstat")[1] / 1e9


def _numbers(path: str) -> list[int]:
    """Zeros where the system has no such file."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return [0, 0, 0]
    try:
        return list(map(int, os.read(descriptor, 256).split()))
    finally:
        os.close(descriptor)
