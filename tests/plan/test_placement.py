"""Large samples that are written straight to their batch, and what happens when the guess is wrong."""

import numpy as np
import pytest
from support.simulation import simulated

import shmloader as sl
from shmloader.columns.column import Column

SIZES = {"equal": [48] * 4, "unequal": [60, 7, 33, 48, 1]}


def sample(number):
    label = np.arange(4)[::2] + number  # strided, so that the first attempt to capture it fails
    return {"a": np.full(5000, number, np.int32), "label": label, "b": np.full((64, 64), -number, np.float32)}


def source_of(kind, sizes):
    shards = [range(100 * shard, 100 * shard + size) for shard, size in enumerate(sizes)]
    if kind == "sequence":
        return sl.from_sequence([n for shard in shards for n in shard]).map(sample)
    if kind == "samples":
        return sl.from_generator(lambda shard: map(sample, shard), shards)

    def items(shard):
        for start in range(0, len(shard), 5):
            samples = list(map(sample, shard[start : start + 5]))
            yield {key: np.stack([each[key] for each in samples]) for key in samples[0]}

    return sl.from_generator(items, shards, batched=True)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("kind", ["samples", "batched", "sequence"])
@pytest.mark.parametrize("shuffle", [False, 24, 30])
def test_every_row_is_right_whether_or_not_it_was_foreseen(kind, sizes, shuffle):
    options = {"batch_size": 8, "shuffle": shuffle, "num_workers": 3}
    orders = []
    for seed in range(3):
        with simulated(seed, crash_rate=0.03), sl.Loader(source_of(kind, SIZES[sizes]), **options) as loader:
            batches = [batch for _ in range(2) for batch in loader]
        for batch in batches:
            numbers = batch["label"][:, 0]
            assert (numbers == batch["a"].T).all() and (-numbers == batch["b"].T).all()
        orders.append([int(number) for batch in batches for number in batch["label"][:, 0]])
    assert orders[0] == orders[1] == orders[2]
    assert len(orders[0]) == 2 * len(set(orders[0])) == 2 * sum(SIZES[sizes])


@pytest.mark.parametrize("kind", ["samples", "batched", "sequence"])
def test_rows_in_place_are_not_copied_again(kind, monkeypatch):
    gathered, copy_to = [], Column.copy_to

    def counting(column, out):
        gathered.append(len(out) * (len(column.data) > 1 << 24))  # only the ring is that large
        copy_to(column, out)

    with (
        simulated(0),
        sl.Loader(source_of(kind, SIZES["equal"]), batch_size=8, shuffle=32, num_workers=2) as loader,
    ):
        list(loader), list(loader)
        monkeypatch.setattr(Column, "copy_to", counting)
        delivered = sum(batch["a"].nbytes + batch["b"].nbytes for batch in loader)
    assert 0 < sum(gathered) < delivered / 100
