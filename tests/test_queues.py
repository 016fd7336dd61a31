"""How far the loader reads ahead, and that what it has handed out stays right."""

import itertools
import time

import numpy as np
import pytest
from support.reading import Calls, batches, count_to, flat

import shmloader as sl


@pytest.mark.parametrize(("samples", "queued"), [(40, 2), (400, 2), (40, 30)])
def test_behind_a_stalled_caller_reading_stops_near_the_window_and_both_queues(tmp_path, samples, queued):
    reads = Calls(tmp_path / "reads")
    options = {"batch_size": 10, "shuffle": 100, "prefetch_samples": samples, "prefetch_batches": queued}
    with sl.Loader(lambda: map(reads, itertools.count()), num_workers=2, **options) as loader:
        next(epoch := iter(loader))
        expected = 10 + 100 + samples + 10 * queued
        assert 0.8 * expected <= reads.settled(0.8 * expected) <= expected + 100
        assert len(set(flat(itertools.islice(epoch, 100)))) == 1000


def test_prefetch_crosses_the_end_of_an_epoch(tmp_path):
    reads = Calls(tmp_path / "reads")
    with sl.Loader(lambda: map(reads, range(20)), batch_size=5, num_workers=1) as loader:
        assert len(list(loader)) == 4
        assert reads.settled(40) == 40


def test_slices_of_every_batch_stay_right_through_a_small_ring_and_after_closing():
    def read():
        return (np.full(1024, i) for i in range(1280))

    with sl.Loader(read, batch_size=8, shuffle=16, memory="1MiB", num_workers=2) as loader:
        kept = [(batch[:, 0].tolist(), batch[:, -2:]) for batch in loader]
    assert all((view == np.c_[ids]).all() for ids, view in kept)
    assert sorted(flat(ids for ids, _ in kept)) == list(range(1280))


def test_too_little_memory_names_an_amount_that_works():
    options = {"source": count_to(300).map(lambda i: np.full(1024, i)), "batch_size": 10, "shuffle": 200}
    with pytest.raises(sl.ConfigError, match=r"window of 200 samples needs.*memory='(\w+)'") as caught:
        batches(memory="256KiB", **options)
    assert len(batches(memory=str(caught.value).split("'")[1], **options)) == 30


def test_unordered_a_slow_shard_holds_nothing_up(tmp_path):
    def read(shard):
        while shard == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        yield from range(100 * shard, 100 * shard + 20)

    with sl.Loader(
        sl.from_generator(read, 2), batch_size=5, ordered=False, num_workers=2, timeout=20
    ) as loader:
        epoch = iter(loader)
        assert sorted(flat(itertools.islice(epoch, 4))) == list(range(100, 120))
        (tmp_path / "go").touch()
        assert sorted(flat(epoch)) == list(range(20))
