"""Wide samples that are written straight to their batch, and what happens when the guess is wrong."""

import numpy as np
import pytest
from support.simulation import simulated

import shmloader as sl
from shmloader.columns.column import Column
from shmloader.plan import interleave, placement

SIZES = {"equal": [48] * 4, "unequal": [60, 7, 33, 48, 1], "many": [9, 0, 12, 3, 12] * 7}
KINDS = ["samples", "batched", "sequence", "chunks", "zstd"]


@pytest.fixture(autouse=True)
def short_shards_and_windows_are_placed_too(monkeypatch):
    monkeypatch.setattr(placement, "_LEAST_WINDOW_BYTES", 0)
    monkeypatch.setattr(interleave, "_PLACED_SHARD_BYTES", 0)


def sample(number, odd_ones=()):
    """Its fields go home one by one, all at once, or not at all."""
    return {
        "a": np.full(3000, number, np.int32),
        "label": np.arange(4)[::2] + number,  # strided, so that the first attempt to capture it fails
        "b": np.full((25, 25), -number, np.float64 if number in odd_ones else np.float32),
    }


def source_of(kind, sizes, folder, odd_ones=()):
    shards = [range(100 * shard, 100 * shard + size) for shard, size in enumerate(sizes)]
    numbers = [number for shard in shards for number in shard]
    if kind == "sequence":
        return sl.from_sequence(numbers).map(lambda number: sample(number, odd_ones))
    if kind == "samples":
        return sl.from_generator(lambda shard: (sample(number, odd_ones) for number in shard), shards)
    if kind != "batched":
        options = {"chunk_bytes": 100_000, "compression": "zstd" if kind == "zstd" else None}
        sl.write_chunks((sample(number, odd_ones) for number in numbers), folder / "chunks", **options)
        return sl.from_chunks(folder / "chunks")

    def items(shard):
        for start in range(0, len(shard), 5):
            samples = [sample(number, odd_ones) for number in shard[start : start + 5]]
            yield {key: np.stack([each[key] for each in samples]) for key in samples[0]}

    return sl.from_generator(items, shards, batched=True)


def numbers_in(batches):
    """Each batch is checked a little late, so that a slot that is reused too soon shows."""
    held, numbers = [], []
    for batch in batches:
        held = [*held[-3:], batch]
        for each in held:
            own = each["label"][:, 0]
            assert (own == each["a"].T).all() and (-own == each["b"].T).all()
        numbers += batch["label"][:, 0].tolist()
    return numbers


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shuffle", [False, 24, 30])
@pytest.mark.parametrize("large_windows", [False, True])
def test_every_row_is_right_whether_or_not_it_was_foreseen(
    kind, sizes, shuffle, large_windows, tmp_path, monkeypatch
):
    if large_windows:
        monkeypatch.setattr(placement, "WINDOW_BYTES", 1)
        monkeypatch.setattr(placement, "LEASE_BYTES", 300_000)
    source = source_of(kind, SIZES[sizes], tmp_path, (20, 21, 215) if sizes == "unequal" else ())
    options = {"batch_size": 8, "shuffle": shuffle}
    with sl.Loader(source, **options, map_batch=dict, num_workers=0) as loader:  # which places nothing
        expected = numbers_in(loader) + numbers_in(loader)
    assert len(expected) == 2 * len(set(expected)) == 2 * sum(SIZES[sizes])
    for seed in range(3):
        with simulated(seed, crash_rate=0.03), sl.Loader(source, **options, num_workers=3) as loader:
            assert numbers_in(loader) + numbers_in(loader) == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("shuffle", "sizes"), [(32, [48] * 4), (40, [48] * 4), (32, [8] * 64)])
def test_rows_in_place_are_not_copied_again(kind, shuffle, sizes, tmp_path, monkeypatch):
    gathered, copy_to = [], Column.copy_to

    def counting(column, out):
        if len(column.data) > 1 << 24 and column.count > 1:  # in the ring, and not a first sample's digest
            gathered.append(len(out))
        copy_to(column, out)

    source = source_of(kind, sizes, tmp_path)
    with simulated(0), sl.Loader(source, batch_size=8, shuffle=shuffle, num_workers=2) as loader:
        list(loader), list(loader)
        monkeypatch.setattr(Column, "copy_to", counting)
        delivered = sum(batch["a"].nbytes + batch["b"].nbytes for _ in range(3) for batch in loader)
    assert 0 < sum(gathered) < delivered / 100


@pytest.mark.parametrize("kind", KINDS)
def test_a_pass_that_outgrows_the_record_of_seats_goes_on(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_MOST_SEATS", 64)
    source = source_of(kind, SIZES["equal"], tmp_path)
    with (
        simulated(1),
        sl.Loader(source, batch_size=8, shuffle=16, batches_per_epoch=96, num_workers=2) as loader,
    ):
        assert np.unique(numbers_in(loader), return_counts=True)[1].tolist() == [4] * 192


@pytest.mark.parametrize("stored", [False, True])
def test_rows_whose_shape_changes_now_and_then_take_few_homes(stored, tmp_path):
    def read(shard):
        return (np.full(1024 + 64 * shard, i, np.float32) for i in range(2000))

    source = sl.from_generator(read, 8)
    if stored:
        sl.write_chunks((row for shard in range(8) for row in read(shard)), source := tmp_path / "a")
    with sl.Loader(source, batch_size=32, shuffle=4000, pad=0, num_workers=0) as loader:
        assert sum(len(batch) for _ in range(2) for batch in loader) == 32_000
        assert loader.stats().memory < 8 * 4000 * 5000
