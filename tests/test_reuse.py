import time
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from support.reading import Calls, batches, count_to, flat, lists

import shmloader as sl


def test_a_fixed_reuse_reads_each_sample_once(tmp_path):
    reads, maps = Calls(tmp_path / "reads"), Calls(tmp_path / "maps")
    # With replay=False nothing of the next epoch is read ahead.
    source = sl.from_generator(lambda shard: map(reads, range(shard, 200, 4)), 4, replay=False).map(maps)
    cut = batches(source, batch_size=10, shuffle=50, reuse=3, num_workers=2)
    assert sorted(reads.read()) == sorted(maps.read()) == list(range(200))
    served = np.array(flat(cut))
    assert Counter(served.tolist()) == dict.fromkeys(range(200), 3)
    spans = np.ptp(served.argsort(kind="stable").reshape(200, 3), axis=1)
    assert spans.max() < 150 and spans.mean() > 60


@pytest.mark.parametrize("width", [1, 50_000])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_each_reuse_is_a_copy_of_its_own(width, batch_size):
    with sl.Loader(
        lambda: np.zeros((3, width)), batch_size=batch_size, shuffle=True, reuse=3, num_workers=0
    ) as loader:
        for batch in loader:
            assert not batch.any()
            batch += 1


def test_each_reuse_is_augmented_anew_by_map_batch_and_not_by_map():
    source = count_to(4).map(lambda _: sl.rng().random())
    cut = batches(source, shuffle=True, reuse=3, map_batch=lambda x: (x, sl.rng().random()))
    assert [len(set(draws)) for draws in zip(*cut, strict=True)] == [4, 12]


def slow(count, error=None):
    def read():
        for i in range(count):
            time.sleep(0.01)
            yield i
        if error:
            raise error

    return read


def test_a_starved_caller_is_served_from_the_buffer():
    with sl.Loader(slow(42), batch_size=4, reuse=sl.WhenStarved(buffer=8, limit=3), num_workers=1) as loader:
        fresh, extra = [], []
        for batch, info in loader.with_info():
            if info.reused:
                assert len(set(batch.tolist())) == 4 and set(batch.tolist()) <= set(flat(fresh)[-8:])
            (extra if info.reused else fresh).append(batch.copy())
            batch[:] = -1
    assert lists(fresh) == lists(batches(range(42), batch_size=4))
    assert max(Counter(flat(fresh + extra)).values()) == 3


def test_extra_batches_count_towards_the_epoch():
    options = {"batch_size": 4, "reuse": sl.WhenStarved(), "batches_per_epoch": 12}
    with sl.Loader(slow(1000), num_workers=1, **options) as loader:
        infos = [info for _, info in loader.with_info()]
    assert [info.last for info in infos] == [False] * 11 + [True] and any(info.reused for info in infos)


def test_reuse_never_hides_an_error():
    reuse = sl.WhenStarved(limit=10**9)
    with pytest.raises(KeyError, match="broken"):
        batches(slow(10, KeyError("broken")), batch_size=2, reuse=reuse, num_workers=1)


def test_extra_batches_keep_to_the_token_budget_and_resume_with_the_fresh_ones():
    source = sl.from_generator(slow(40)).map(lambda i: np.full(1 + i % 7, i + 1))
    options = {"buckets": sl.Buckets(len, max_tokens=14), "shuffle": 8}
    with sl.Loader(source, reuse=sl.WhenStarved(), num_workers=2, **options) as loader:
        seen = list(islice(loader.with_info(), 20))
        loader.load_state_dict(loader.state_dict())
        seen += loader.with_info()
    assert max(batch.size for batch, _ in seen) <= 14 and any(info.reused for _, info in seen)
    assert lists(batch for batch, info in seen if not info.reused) == lists(batches(source, **options))


@pytest.mark.parametrize("options", [{"reuse": 2}, {"last_batch": "roll", "prefetch_samples": 8}])
def test_a_window_that_is_cut_by_bytes_fills(options, monkeypatch):
    monkeypatch.setattr("shmloader.plan.pipeline.WINDOW_BYTES", 100_000)
    source = sl.from_generator(lambda: (np.full(150, i, np.int64) for i in range(300)))
    with sl.Loader(source, batch_size=32, shuffle=True, num_workers=0, timeout=20, **options) as loader:
        seen = {int(row[0]) for _ in range(2) for batch in loader for row in batch}
    assert seen == set(range(300))
