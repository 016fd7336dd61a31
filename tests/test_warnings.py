"""Shards that never open, and shards that are all the same."""

import itertools
from itertools import islice

import pytest

import shmloader as sl


def endless(shard):
    return ((shard, i) for i in itertools.count())


def finite(shard):
    return ((shard, i) for i in range(300))


def ignores_its_shard(shard):
    return range(50)


def told(caplog, source, batches=None, epochs=1, **options):
    """The log's warnings, and the notes of the stats, which must also be printed."""
    with sl.Loader(source, **{"batch_size": 100, "num_workers": 2, **options}) as loader:
        for _ in range(epochs):
            list(islice(loader, batches))
        stats = loader.stats()
    assert all(note in " ".join(str(stats).split()) for note in stats.notes)
    return [record.getMessage() for record in caplog.records], stats.notes


@pytest.mark.parametrize("workers", [0, 2])
def test_endless_shards_that_never_open_are_reported_once(caplog, workers):
    source = sl.from_generator(endless, 8, interleave=2)
    (logged,), (note,) = told(caplog, source, epochs=3, batches_per_epoch=100, num_workers=workers)
    assert "6 of" in logged and "max_per_shard" in logged
    assert note == logged


def test_the_stats_say_so_before_the_log_is_sure(caplog):
    _, (note,) = told(
        caplog, sl.from_generator(endless, 40), batches=1, prefetch_batches=1, prefetch_samples=0
    )
    assert "8 " in note and "max_per_shard" in note


@pytest.mark.parametrize("workers", [0, 2])
def test_shards_that_are_all_the_same_are_reported_once_with_the_edit(caplog, workers):
    (logged,), (note,) = told(caplog, sl.from_generator(ignores_its_shard, 4), epochs=2, num_workers=workers)
    assert "ignores its shard" in logged and "range(shard, " in logged
    assert note == logged


@pytest.mark.parametrize(
    ("source", "batches"),
    [
        (sl.from_generator(finite, 8, interleave=2), None),
        (sl.from_generator(endless, 8, interleave=2, max_per_shard=300), None),
        (sl.from_generator(endless, 2), 300),
        (sl.from_generator(lambda shard: (sl.rng().random() for _ in range(50)), 4), None),
    ],
    ids=["finite", "cut short", "all open", "random"],
)
def test_sound_shards_are_left_in_peace(caplog, source, batches):
    assert told(caplog, source, batches) == ([], [])
