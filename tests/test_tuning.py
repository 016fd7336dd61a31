import itertools
import json
import time

import psutil
import pytest

import shmloader as sl
from shmloader.tuning import Trial
from shmloader.tuning.search import counts_to_try


def waits(sample):
    time.sleep(0.02)
    return sample


WAITING = sl.from_sequence(range(10**6)).map(waits)


def searched(rate, cores, trials=10, worker_bytes=1):
    """The search's result where a count's rate is known."""
    tried, turns = {}, []

    def found():
        return sl.Tuning([tried[count] for count in sorted(tried)])

    for count in counts_to_try(cores, found, lambda: trials - len(turns), 1000):
        turns.append(count)
        tried[count] = Trial(count, rate(count), 0.0, count * worker_bytes, False, None)
    assert len(turns) == trials
    return found()


@pytest.mark.parametrize("cores", [1, 2, 6, 32])
@pytest.mark.parametrize("enough", [1, 2, 3, 5, 12, 50])
def test_the_search_finds_the_fewest_workers_that_are_close_to_the_best(cores, enough):
    best = searched(lambda count: min(count, enough), cores).best
    assert 0.9 * enough <= best <= 1.15 * enough


def test_the_search_strides_when_trials_are_slow_and_keeps_to_the_memory():
    assert searched(lambda count: count, 2, trials=5).best == 128
    assert searched(lambda count: count, 2, worker_bytes=50).trials[-1].workers == 10


def test_tune_passes_the_core_count_for_work_that_waits(tmp_path):
    children = psutil.Process().children()
    tuning = sl.tune(WAITING, batch_size=2, workers=[1, 6], seconds=2)
    one, six = tuning.trials
    assert tuning.best == 6
    assert 15 < one.rate <= 51 and 2 * one.rate < six.rate <= 320
    assert 0 < one.memory < six.memory
    assert psutil.Process().children() == children
    assert tuning.table.splitlines()[0].split() == ["workers", "samples/s", "waiting", "memory"]
    assert "num_workers=6" in str(tuning) and "map(waits)" in str(tuning)
    assert json.loads(json.dumps(tuning.as_dict()))["trials"][1]["workers"] == 6
    tuning.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_slow_step_needs_one_worker_and_a_short_epoch_repeats():
    tuning = sl.tune(range(6), batch_size=2, step_time=0.04, workers=[1, 2], seconds=2)
    assert all(25 < trial.rate <= 50 and trial.waiting < 0.5 for trial in tuning.trials)


def test_a_window_that_never_fills_in_the_time_is_estimated():
    source = sl.from_generator(lambda shard: map(waits, itertools.count()), shards=2)
    started = time.monotonic()
    tuning = sl.tune(source, batch_size=8, shuffle=True, seconds=2)
    assert time.monotonic() - started < 20  # the first window would take minutes
    assert tuning.best == 2
    assert all(trial.is_estimate for trial in tuning.trials)
    assert 50 < tuning.trials[1].rate <= 100
    assert "~" in tuning.table


def test_the_sources_error_arrives():
    with pytest.raises(ZeroDivisionError):
        sl.tune(sl.from_sequence(range(9)).map(lambda n: 1 / n))


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        (iter(range(9)), {}, "live iterator"),
        (WAITING, {"num_workers": 2}, "workers=\\["),
        (WAITING, {"workers": 4}, "must list"),
        (WAITING, {"workers": [0]}, "at least 1"),
        (WAITING, {"seconds": 0}, "seconds"),
        (WAITING, {"step_time": -1}, "step_time"),
        (WAITING, {"batch_size": 0}, "batch_size"),
    ],
)
def test_mistakes_are_refused(source, options, words):
    with pytest.raises(sl.ConfigError, match=words):
        sl.tune(source, **options)
