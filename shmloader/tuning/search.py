"""Which counts to try, and for how long."""

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from shmloader import checks
from shmloader.errors import ConfigError
from shmloader.plan.autoscale import most_workers
from shmloader.plan.outline import Shards
from shmloader.runtime import limits
from shmloader.sources import Source, as_source
from shmloader.tuning.report import CLOSE, Tuning
from shmloader.tuning.trial import Bench, Trial

_TRIALS = 10
_LEAST_PATIENCE = 20.0


def tune(
    source: Any,
    *,
    step_time: float = 0.0,
    seconds: float = 20.0,
    workers: Iterable[int] | None = None,
    **options: Any,
) -> Tuning:
    """Find the fewest workers that give 90% of the highest rate.

    Args:
        source: Anything that `Loader` takes, except a live iterator.
        step_time: The seconds that your loop spends on each batch.
        seconds: About how long to take in all, whatever the epoch's length.
        workers: The counts to try. By default they double for as long as that helps, and then close in.
        options: As for `Loader`.
    """
    from tqdm import tqdm

    source, step_time = as_source(source), checks.number("step_time", step_time)
    given = _checked(source, seconds, workers, options)
    started, tried = time.monotonic(), defaultdict[int, list[Trial]](list)

    def left() -> float:
        return max(started + seconds - time.monotonic(), 0.0)

    def found() -> Tuning:
        return Tuning([_mean(tried[count]) for count in sorted(tried)])

    def trials_left() -> float:
        return left() * sum(map(len, tried.values())) / (time.monotonic() - started)

    with tqdm(total=seconds, bar_format="{l_bar}{bar}| {elapsed}", leave=False, disable=None) as bar:
        length, patience = seconds / (len(given) or _TRIALS), max(seconds, _LEAST_PATIENCE)
        bench = Bench(
            source, options, step_time, length, patience, lambda: bar.update(seconds - left() - bar.n)
        )
        for count in given or counts_to_try(limits.cores(), found, trials_left, limits.free_memory()):
            bar.set_description(f"tune, num_workers={count}")
            trial = bench.run(count)
            tried[count].append(trial)
    return found()


def counts_to_try(
    cores: int, found: Callable[[], Tuning], trials_left: Callable[[], float], free_memory: int
) -> Iterator[int]:
    """Climb, then close in on the best, then measure again what decides it, until the time is up."""
    yield 1
    count, misses = 1, 0
    while misses < 1 + (count <= cores):
        before = found().trials
        most = min(most_workers(cores), count * free_memory // 2 // max(before[-1].memory, 1))
        if count >= most or (count > 1 and trials_left() < 0.5):
            break
        factor = 2 if trials_left() >= math.log2(most / count) else 4
        count = min(count * factor, cores if count < cores else most, most)
        yield count
        misses = misses + 1 if CLOSE * found().trials[-1].rate < max(trial.rate for trial in before) else 0
    for turn in itertools.count():
        if trials_left() < 0.5:
            return
        tuning = found()
        best, fastest = tuning.best, max(tuning.trials, key=lambda trial: trial.rate).workers
        below = max((trial.workers for trial in tuning.trials if trial.workers < best), default=best)
        yield (below + best) // 2 if best - below > max(best // 8, 1) else (fastest, best, below)[turn % 3]


def _mean(trials: list[Trial]) -> Trial:
    rate, waiting = (
        statistics.fmean(values) for values in zip(*((t.rate, t.waiting) for t in trials), strict=True)
    )
    return replace(trials[-1], rate=rate, waiting=waiting, is_estimate=any(t.is_estimate for t in trials))


def _checked(
    source: Source, seconds: float, workers: Iterable[int] | None, options: dict[str, Any]
) -> list[int]:
    """The counts that were asked for, if any."""
    if not checks.number("seconds", seconds):
        raise ConfigError("tune needs more than 0 seconds")
    if "num_workers" in options:
        raise ConfigError("tune chooses num_workers. To name the counts to try, pass workers=[1, 2, 4].")
    if any(isinstance(part, Shards) and part.in_caller for part in source.describe([], None).parts()):
        raise ConfigError(
            "tune reads its source many times, and a live iterator gives one pass. "
            "Pass the function that makes it: tune(read), not tune(read())."
        )
    if workers is None:
        return []
    if not isinstance(workers, Iterable) or not (counts := list(workers)):
        raise ConfigError(f"workers must list the counts to try, such as [1, 2, 4], not {workers!r}")
    return sorted({checks.integer("each of workers", count) for count in counts})
