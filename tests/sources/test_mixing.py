from itertools import islice

import numpy as np
import pytest
from support.reading import batches, count_to, flat, inline

import shmloader as sl

SOURCES = [count_to(3), np.arange(10, 11), range(20, 22)]


def test_sources_take_turns():
    assert batches(sl.mix(SOURCES)) == [0, 10, 20, 1, 21, 2]
    assert batches(sl.mix(SOURCES, stop="first")) == [0, 10, 20, 1]
    assert batches(sl.mix(SOURCES, stop="never"), batches_per_epoch=10) == [
        0,
        10,
        20,
        1,
        10,
        21,
        2,
        10,
        20,
        0,
    ]
    assert batches(sl.mix([sl.mix(SOURCES[1:]), [], [5]]).map(abs)) == [10, 5, 20, 21]


@pytest.mark.parametrize("shuffle", [False, True])
def test_weights_hold(shuffle):
    weights, count = np.array([6, 0, 3, 1]), 20_000
    source = sl.mix([np.full(500, i) for i in range(4)], weights, stop="never")
    drawn = np.array(flat(batches(source, batch_size=1000, shuffle=shuffle, samples_per_epoch=count)))
    shares = weights / weights.sum()
    deviation = np.sqrt(count * shares * (1 - shares))
    assert (abs(np.bincount(drawn) - count * shares) <= 4 * deviation).all()
    repeats = (drawn[1:] == drawn[:-1]).mean()
    assert repeats == pytest.approx(shares @ shares, abs=0.02), "the draws are not independent"


def test_weighted_draws_differ_by_seed_and_epoch_and_end_with_the_first_source():
    source = sl.mix([range(30), range(100, 1000)], [1, 1], stop="first")
    with inline(source) as loader:
        runs = [list(loader), list(loader), batches(source, seed=1)]
    assert len({tuple(run) for run in runs}) == 3
    assert all([x for x in run if x < 100] == list(range(30)) and len(run) < 120 for run in runs)


def test_a_source_that_restarts_is_reshuffled():
    with inline(sl.mix([range(20), range(100, 200)], stop="never"), shuffle=2) as loader:
        small = [x for x in islice(loader, 80) if x < 100]
    assert small[:20] != small[20:] and sorted(small[:20]) == sorted(small[20:]) == list(range(20))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.mix(SOURCES, [1, 1, 1]), 'stop="first" or stop="never"'),
        (lambda: sl.mix(SOURCES, [1, 1, 1], stop="all"), 'stop="first" or stop="never"'),
        (lambda: sl.mix(SOURCES, [1, 1], stop="first"), "each of its 3 sources"),
        (lambda: sl.mix(SOURCES, [0, 0, 0], stop="first"), "not all 0"),
        (lambda: sl.mix(SOURCES, [1, -1, np.nan], stop="first"), "not negative"),
        (lambda: sl.mix(SOURCES, stop="last"), "'all', 'first', 'never'"),
        (lambda: sl.mix(*SOURCES[:2]), "a list of sources"),
        (lambda: sl.mix([]), "at least one"),
        (lambda: batches(sl.mix([[1], []], stop="never")), "no samples"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(sl.ConfigError, match=message):
        make()


def test_a_filter_that_passes_nothing_of_an_endless_mix_is_an_error():
    source = sl.mix([range(5000)], stop="never").filter(lambda number: False)
    with pytest.raises(sl.ConfigError, match="a filter passed none"):
        list(sl.Loader(source, batch_size=2, num_workers=1))
