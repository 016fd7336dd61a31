"""Streams that other loaders get wrong, or spin on."""

import itertools
import time

import numpy as np
import pytest

import shmloader as sl

pytestmark = pytest.mark.usefixtures("nothing_left")


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_one_short_batch_is_dropped_and_an_empty_shard_is_harmless(workers):
    source = sl.from_generator(lambda shard: shard, [range(39), range(0), range(39, 78), range(78, 103)])
    with sl.Loader(source, batch_size=10, last_batch="drop", num_workers=workers) as loader:
        batches = list(loader)
    assert len(batches) == 10 and len(np.unique(batches)) == 100


@pytest.mark.parametrize(
    "source",
    [
        sl.from_generator(lambda: iter(())),
        sl.from_sequence(range(50)).filter(lambda x: False),
        sl.mix([sl.from_sequence(range(5)), sl.from_generator(lambda: ())], [1, 1], stop="never"),
    ],
    ids=["empty", "filtered", "mixed"],
)
def test_repeating_nothing_is_an_error_and_not_a_spin(source):
    with (
        sl.Loader(source, batch_size=2, batches_per_epoch=50, num_workers=1, timeout=20) as loader,
        pytest.raises(sl.LoaderError) as caught,
    ):
        list(loader)
    assert not isinstance(caught.value, sl.LoaderTimeout)


def test_an_error_in_the_next_epoch_waits_for_it(tmp_path):
    def read():
        (tmp_path / "once").touch(exist_ok=False)
        yield from range(5)

    with sl.Loader(read, num_workers=1) as loader:
        assert list(loader) == list(range(5))
        with pytest.raises(FileExistsError):
            list(itertools.islice(loader, 1))


def test_shards_that_share_a_worker_and_then_block_give_what_they_had():
    def read(shard):
        yield from range(10 * shard, 10 * shard + 10)
        time.sleep(600)

    with sl.Loader(sl.from_generator(read, 2), batch_size=5, num_workers=1, timeout=30) as loader:
        assert sorted(np.concatenate(list(itertools.islice(loader, 4)))) == list(range(20))


def test_a_slow_flat_map_that_keeps_yielding_is_not_killed():
    def slowly(number):
        for i in range(150):
            time.sleep(0.02)
            yield i

    source = sl.from_sequence([0]).flat_map(slowly)
    with sl.Loader(source, num_workers=1, timeout=sl.Timeout(task=2)) as loader:
        assert list(loader) == list(range(150))
        assert loader.stats().restarts == 0


def test_large_inputs_do_not_pile_up_before_a_map_that_shrinks_them():
    def shrink(array):
        time.sleep(0.0005)
        return int(array[0])

    source = sl.from_generator(lambda: (np.full(1 << 15, i) for i in range(2000))).map(shrink)
    with sl.Loader(source, batch_size=100, shuffle=True, num_workers=2) as loader:
        assert sorted(np.concatenate(list(loader))) == list(range(2000))
        assert loader.stats().memory < 2000 * (1 << 18) / 2


def test_a_worker_that_is_blocked_in_a_generator_nobody_needs_is_replaced():
    def blocks():
        yield from range(100, 120)
        time.sleep(600)

    with sl.Loader(sl.mix([range(5), blocks], stop="first"), num_workers=1, timeout=30) as loader:
        assert [len(list(loader)) for _ in range(3)] == [10] * 3
