import shutil

import numpy as np
import pytest
from support.reading import batches, count_to, flat, in_shards, inline

import shmloader as sl


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep it


def test_seeds_and_epochs_give_different_orders_that_repeat(folder):
    def order(source, seed, epoch):
        with inline(source, shuffle=True, seed=seed) as loader:
            loader.set_epoch(epoch)
            return tuple(loader)

    sl.write_chunks(range(30), folder, chunk_bytes=64)
    for source in (np.arange(30), range(30), count_to(30), folder):
        orders = {order(source, seed, epoch) for seed in range(3) for epoch in range(3)}
        assert len(orders) == 9 and order(source, 1, 2) in orders
        assert {tuple(sorted(each)) for each in orders} == {tuple(range(30))}


def test_consecutive_windows_are_each_permuted_whole():
    windows = np.reshape(flat(batches(count_to(100), batch_size=7, shuffle=20)), (5, 20))
    assert (np.sort(windows).ravel() == np.arange(100)).all()
    assert len(np.unique(windows % 20, axis=0)) == 5


def test_the_default_window_of_a_generator():
    source = sl.from_generator(lambda: [np.arange(40_000)], batched=True)
    first = flat(batches(source, batch_size=1024, shuffle=True))[:16_384]
    assert sorted(first) == list(range(16_384)) and max(first[:100]) > 15_000


@pytest.mark.parametrize("source", [np.arange(2000), range(2000)])
def test_sequences_and_arrays_get_a_full_permutation_whatever_the_window(source):
    order = flat(batches(source, batch_size=500, shuffle=10))
    assert sorted(order) == list(range(2000)) and abs(np.corrcoef(order, range(2000))[0, 1]) < 0.1
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.1


@pytest.mark.parametrize("source", [np.arange(4), count_to(4)])
def test_every_order_is_about_equally_likely(source):
    orders = batches(source, batch_size=4, shuffle=True, batches_per_epoch=720)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    chi_squared = ((counts - 30) ** 2 / 30).sum()
    assert len(counts) == 24 and chi_squared < 50  # p = 0.001


def test_the_order_of_shards_is_drawn_anew_each_epoch():
    with inline(in_shards(*[2] * 9, interleave=1), shuffle=2) as loader:
        first, second = ([x // 100 for x in loader][::2] for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(9))


def test_label_sorted_digits_ten_times_the_window_come_back_whole_and_mixed(folder):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images, labels = digits.data.astype("u1"), digits.target
    copies, repeats = 12, 2048
    which = labels.argsort(kind="stable").repeat(copies)
    assert len(which) * 64 * repeats > 10 * 256 << 20
    for part, ids in enumerate(np.array_split(np.arange(len(which)), 20)):
        with sl.ChunkWriter(folder / f"part-{part}.msgpack") as writer:
            for some in np.array_split(ids, 8):
                enlarged = np.broadcast_to(images[which[some], None], (len(some), repeats, 64))
                writer.write_batch({"id": some, "label": labels[which[some]], "image": enlarged.copy()})

    ids, kinds = [], []
    with sl.Loader(folder, batch_size=64, shuffle=True, num_workers=2) as loader:
        for batch in loader:
            assert (batch["label"] == labels[which[batch["id"]]]).all()
            assert (batch["image"][:, :: repeats - 1] == images[which[batch["id"]], None]).all()
            ids += batch["id"].tolist()
            kinds.append(len(set(batch["label"].tolist())))
    assert sorted(ids) == list(range(len(which)))
    assert np.mean(kinds) > 9.5 and abs(np.corrcoef(ids, range(len(ids)))[0, 1]) < 0.15


@pytest.mark.parametrize("reuse", [1, 2])
def test_a_large_windows_order_does_not_depend_on_when_it_was_drawn(tmp_path, monkeypatch, reuse):
    monkeypatch.setattr("shmloader.plan.pipeline.WINDOW_BYTES", 3 << 20)
    with sl.ChunkWriter(tmp_path / "a", chunk_bytes=50_000) as writer:
        for start in range(0, 400_000, 1000):
            width = 2 + start // 1000 % 7 % 3
            writer.write_batch({"id": np.arange(start, start + 1000), "x": np.zeros((1000, width))})

    def order():
        with sl.Loader(tmp_path, shuffle=True, batch_size=500, pad=0, reuse=reuse, num_workers=0) as loader:
            return np.concatenate([batch["id"] for _ in range(2) for batch in loader])

    early = order()
    monkeypatch.setattr("shmloader.plan.forecast.Forecast.prepare", lambda *_: None)
    assert np.array_equal(order(), early)
