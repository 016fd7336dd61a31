"""Files through a real loader."""

import collections
import itertools

import msgpack
import msgpack_numpy
import numpy as np
import pytest
from chunks.support import exact, write, write_records

import shmloader as sl


def test_pscntks_own_case(tmp_path):
    for name, values in {"a.msgpack": [0.0, 1.0, 2.0], "b.msgpack": [1.0, 2.0, 3.0]}.items():
        (tmp_path / name).write_bytes(msgpack.packb({"x": [values, [3, 1]]}, use_single_float=True))
    source = sl.from_chunks(tmp_path)
    assert len(source) == 2
    with sl.Loader(source, batch_size=3, batches_per_epoch=1, num_workers=2) as loader:
        [batch] = loader
    assert batch["x"].dtype == np.float32
    assert batch["x"].tolist() == [[0, 1, 2], [1, 2, 3], [0, 1, 2]]


def records(count=3000):
    return [{"id": i, "x": np.full(i % 50 + 200, i, np.int32)} for i in range(count)]


def foreign(path):
    return write_records(path, records(), msgpack_numpy.packb)


def ours(path):
    return write(path, records(), chunk_bytes=50_000)


def ids_of(batches):
    return [i for batch in batches for i in batch["id"].tolist()]


@pytest.mark.parametrize("save", [ours, foreign])
def test_shuffle_partition_and_resume_after_a_move(tmp_path, save):
    def open_loader(name, rank, workers):
        options = {"batch_size": 32, "shuffle": True, "buckets": sl.Buckets("x"), "num_workers": workers}
        return sl.Loader(sl.from_chunks(tmp_path / name), partition=(rank, 2), **options)

    save(tmp_path / "a")
    with open_loader("a", 0, 0) as first, open_loader("a", 1, 2) as second:
        assert len(first) == len(second)
        shares = ids_of(first), ids_of(second)
    assert sorted(shares[0] + shares[1]) == list(range(3000))
    assert shares[0] != sorted(shares[0])
    with open_loader("a", 0, 0) as loader:
        before = ids_of(itertools.islice(loader, 10))
        state = loader.state_dict()
    (tmp_path / "a").rename(tmp_path / "moved")
    with open_loader("moved", 0, 2) as loader:
        loader.load_state_dict(state)
        assert before + ids_of(loader) == shares[0]


def test_damage_is_an_error_and_not_a_short_epoch(tmp_path):
    whole = ours(tmp_path / "a").read_bytes()
    (tmp_path / "a").write_bytes(whole[:1_000_000] + b"damage" + whole[1_000_006:])
    with (
        sl.Loader(sl.from_chunks(tmp_path), batch_size=32, pad=0, num_workers=2) as loader,
        pytest.raises(sl.ChunkError, match="a at offset"),
    ):
        list(loader)


def test_large_rows_and_named_tuples_reach_the_batch(tmp_path):
    pair = collections.namedtuple("Pair", "image label")
    write(tmp_path / "a", (pair(np.full((100, 100, 3), i, np.uint8), i) for i in range(100)))
    with sl.Loader(sl.from_chunks(tmp_path), batch_size=16, shuffle=True, num_workers=2) as loader:
        batches = list(loader)
    assert sorted(np.concatenate([batch.label for batch in batches])) == list(range(100))
    assert all((images == labels[:, None, None, None]).all() for images, labels in batches)


def test_a_chunk_larger_than_memory_is_refused(tmp_path):
    sl.write_chunks((np.zeros(1000, np.uint8) for _ in range(12_000)), tmp_path, chunk_bytes="16MiB")
    with pytest.raises(sl.ConfigError, match=r"one chunk needs .* Pass memory="):
        list(sl.Loader(tmp_path, batch_size=4, memory="4MiB", num_workers=1))


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_damage_in_a_long_column_costs_only_its_own_chunk(tmp_path, compression):
    data = np.random.default_rng(0).integers(256, size=(8000, 1024), dtype=np.uint8)
    path = write(tmp_path / "a", data, chunk_bytes=200 * 1024, compression=compression)
    whole = bytearray(path.read_bytes())
    whole[whole.index(data[6100].tobytes())] ^= 1
    path.write_bytes(whole)

    seen = []
    with (
        sl.Loader(path, batch_size=100, num_workers=1) as loader,
        pytest.raises(sl.ChunkError, match="checksum"),
    ):
        seen.extend(loader)
    assert np.array_equal(np.concatenate(seen), data[:6000])
    with sl.Loader(path, batch_size=100, num_workers=1, skip_errors=1) as loader:
        assert np.array_equal(np.concatenate(list(loader)), np.delete(data, np.s_[6000:6200], 0))


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_long_columns_are_shared_out_in_the_middle_of_a_chunk(tmp_path, compression):
    rng = np.random.default_rng(0)
    samples = [{"id": i, "x": rng.random(100 + i % 50), "text": f"{i:>400}"} for i in range(3001)]
    path, seen = write(tmp_path / "a", samples, compression=compression), []
    for rank in range(3):
        with sl.Loader(path, partition=sl.Partition(rank, 3, even=False), num_workers=0) as loader:
            seen += loader
    assert exact(seen) == exact(samples)


def test_large_chunks_after_many_small_ones_fit_a_small_ring(tmp_path):
    data = np.arange(70_000, dtype=np.float32)[:, None].repeat(256, 1)
    write(tmp_path / "a", data[:20_000], chunk_bytes=4096)
    write(tmp_path / "b", data[20_000:])
    with sl.Loader(tmp_path, batch_size=500, memory="32MiB", num_workers=1) as loader:
        assert np.concatenate([batch[:, -1].copy() for batch in loader]).tolist() == list(range(70_000))


@pytest.mark.parametrize("pad", [None, 0, sl.Ragged])
def test_rows_from_several_files_and_from_the_ring_share_a_batch(pad, tmp_path):
    def row(number):
        size = 6000 if pad is None else 1 + number * 977 % 3000 + number // 10 % 2 * 5000
        return {"id": number, "x": np.full(size, number, np.int32), "text": "é" * 4 * size + str(number)}

    folders = [tmp_path / "a", tmp_path / "b"]
    for start, folder in zip((0, 100), folders, strict=True):
        sl.write_chunks(map(row, range(start, start + 100)), folder, chunk_bytes=300_000)
    seen = []
    with sl.Loader(sl.mix(folders), batch_size=8, shuffle=True, pad=pad, num_workers=1) as loader:
        for batch in loader:
            for number, x, text in zip(batch["id"].tolist(), batch["x"], batch["text"], strict=True):
                expected = row(number)
                size = len(expected["x"])
                assert (x[:size] == number).all() and len(x) >= size and not x[size:].any()
                assert text == expected["text"]
                seen.append(number)
    assert sorted(seen) == list(range(200))
