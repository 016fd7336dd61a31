"""Measure one worker count, in a time that depends on neither the epoch nor the batch nor the window."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

from shmloader.diagnosis import Bottleneck
from shmloader.errors import LoaderTimeout
from shmloader.loader import Loader
from shmloader.sources import Source
from shmloader.stats import Stats

_FEWEST_BATCHES = 8
_FEWEST_WINDOWS = 4


@dataclass(frozen=True)
class Trial:
    workers: int
    rate: float
    """Samples a second."""
    waiting: float
    """The share of the loop's time that went to getting batches."""
    memory: int
    """The bytes of all the loader's processes, with each shared page counted once."""
    is_estimate: bool
    """Whether too few batches or windows came in the time, so that the rate is from the tasks' timings."""
    bottleneck: Bottleneck | None


class _Moment(NamedTuple):
    """Just after a step."""

    time: float
    batches: int
    stepping: float


@dataclass
class Bench:
    source: Source
    options: Mapping[str, Any]
    step_time: float
    seconds: float
    """For one trial."""
    patience: float
    """How long workers may take to start and to finish a first task."""
    on_tick: Callable[[], object]

    def run(self, workers: int) -> Trial:
        """Each count gets a new loader, since open generators do not move.

        The loop runs in a thread, so that a batch that is long in coming cannot hold up the clock.
        """
        started, others = time.monotonic(), _descendants()
        self._latest, stop = _Moment(started, 0, 0.0), threading.Event()
        with (
            ThreadPoolExecutor(1) as pool,
            Loader(self.source, num_workers=workers, **self.options) as loader,
        ):
            try:
                self._loop = pool.submit(self._consume, loader, stop)
                while (stats := loader.stats()).is_starting or not stats.capacity:
                    if time.monotonic() > started + self.patience:
                        raise LoaderTimeout(
                            f"with num_workers={workers}, the workers had not all started and made a sample "
                            f"after {self.patience:g} s. Give tune more `seconds`."
                        )
                    self._let_run(0.02)
                left = max(started + self.seconds - time.monotonic(), 0.6 * self.seconds)
                self._let_run(0.2 * left)
                first = self._latest
                self._let_run(0.8 * left)
                return self._trial(
                    workers, first, self._latest, loader.stats(), _memory(_descendants() - others)
                )
            finally:
                stop.set()

    def _consume(self, loader: Loader, stop: threading.Event) -> None:
        stepping = 0.0
        for batches, _ in enumerate(loader.forever(), 1):
            began = now = time.monotonic()
            if self.step_time:
                stop.wait(self.step_time)
                now = time.monotonic()
            self._latest = _Moment(now, batches, stepping := stepping + now - began)

    def _let_run(self, seconds: float) -> None:
        """Raises what the loop raises."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            if wait([self._loop], min(left, 0.1)).done:
                self._loop.result()
            self.on_tick()

    def _trial(self, workers: int, first: _Moment, last: _Moment, stats: Stats, memory: int) -> Trial:
        rows = stats.samples / stats.batches if stats.batches else self.options.get("batch_size") or 1
        batches, seconds = last.batches - first.batches, last.time - first.time
        window = stats.window
        with contextlib.suppress(TypeError):
            window = min(window, len(self.source))
        if first.batches and batches >= _FEWEST_BATCHES and batches * rows >= _FEWEST_WINDOWS * window:
            waiting = 1 - (last.stepping - first.stepping) / seconds
            return Trial(workers, batches * rows / seconds, waiting, memory, False, stats.bottleneck)
        asked = rows / self.step_time if self.step_time else math.inf
        rate = min(stats.capacity, asked)
        return Trial(workers, rate, 1 - rate / asked, memory, True, stats.bottleneck)


def _descendants() -> set[Any]:
    import psutil

    return set(psutil.Process().children(recursive=True))


def _memory(processes: set[Any]) -> int:
    import psutil

    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            sizes = process.memory_full_info()
            total += getattr(sizes, "pss", sizes.uss)
    return total
