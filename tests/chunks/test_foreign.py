import pickle
from functools import partial

import msgpack
import msgpack_numpy
import numpy as np
import pytest
from chunks.support import exact, ids, read, write, write_records

from shmloader.chunks import ChunkSet
from shmloader.errors import ChunkError, ConfigError

ARRAYS = [
    np.arange(6, dtype=">i4").reshape(2, 3),
    np.asfortranarray(np.arange(6, dtype=np.float16).reshape(2, 3)),
    np.array([True, False]),
    np.array(1.5),
    np.zeros((0, 3)),
    np.array(["ab", "c"]),
    np.float32(0.1),
    np.bool_(True),
]
pack_pscntk = partial(msgpack.packb, use_single_float=True)


def pack_openpi(record):
    def plain(value):
        if isinstance(value, np.ndarray):
            return {
                b"__ndarray__": True,
                b"data": value.tobytes(),
                b"dtype": value.dtype.str,
                b"shape": value.shape,
            }
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}

    return msgpack.packb(record, default=plain)


@pytest.mark.parametrize("pack", [msgpack_numpy.packb, pack_openpi])
def test_arrays_come_back_equal(tmp_path, pack):
    for records in (
        [dict(enumerate(ARRAYS))] * 3,
        [{"x": array, "deep": [{"in": [array]}]} for array in ARRAYS],
        [{"x": np.ones((i, 2), np.int8), "id": i} for i in range(9)],
        ARRAYS,
    ):
        assert exact(read(write_records(tmp_path / "a", records, pack))) == exact(records)


def test_what_only_msgpack_numpy_can_write(tmp_path):
    nested = np.array([(1, ([2, 3], b"x"))], [("a", "i2"), ("b", [("c", "f4", (2,)), ("d", "S2")])])
    records = [{"structured": nested, "complex": 1 + 2j, "array": np.array([1j], np.complex64)}] * 2
    assert exact(read(write_records(tmp_path / "a", records, msgpack_numpy.packb))) == exact(records)


def test_arrays_written_without_the_bin_type(tmp_path):
    records = [{"x": np.array([0.1, -1.0, i]), "text": "é"} for i in range(3)]
    path = write_records(tmp_path / "a", records, partial(msgpack_numpy.packb, use_bin_type=False))
    assert exact(read(path)) == exact(records)
    with pytest.raises(ChunkError, match="UTF-8"):
        read(write_records(path, [{"text": b"\xff\xfe"}], partial(msgpack.packb, use_bin_type=False)))


def test_an_object_array_is_refused_and_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    good = {"x": np.zeros(1)}
    path = write_records(tmp_path / "a", [good, {"x": np.array([Trap()])}], msgpack_numpy.packb)
    assert pickle.dumps(str(tmp_path / "sprung"))[-10:-2] in path.read_bytes()
    for layout in ("auto", "columns"):
        with pytest.raises(ChunkError, match=f"offset {len(msgpack_numpy.packb(good))}: .*Python objects"):
            read(path, layout=layout)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("change", [{b"shape": [3]}, {b"shape": [1]}, {b"shape": [-1]}, {b"data": None}])
def test_an_array_that_does_not_fit_its_bytes_is_refused(tmp_path, change):
    with pytest.raises(ChunkError):
        read(write_records(tmp_path / "a", [{"x": msgpack_numpy.encode(np.zeros(2)) | change}]))


@pytest.mark.parametrize(
    "records",
    [
        [{1: "a", 2: {3: b"b"}}, {1: "c", 2: {3: b""}}],
        [{"a": 1, "b": 2}, {"b": 3, "a": 4}, {"a": 5}, {"a": 6, "c": 7}],
        [{"x": [1, 2]}, {"x": [1.5]}, {"x": [1, 2.5]}, {"x": [1, True]}, {"x": []}, {"x": [2**64 - 1]}],
        [
            {"a": [9] * 20 + [True], "b": [0.5] * 20, "c": [5], "d": [5]},
            {"a": [], "b": [3], "c": [-1], "d": [2**63]},
        ],
        [{"x": 2**64 - 1}, {"x": -1}, {"x": 0.5}, {"x": None}],
        [{"nd": True, "type": "mine"}, {"complex": True, "data": "mine"}],
        [{"at": msgpack.Timestamp(5, 6), "mine": msgpack.ExtType(1, b"\x93abc")}],
        [[{"a": 1}, {"a": 2}], [{"a": 3}]],
        [[{"a": 1}, 2]],
        [[1, 2, 3]],
        [{"pair": [[1, 2], [2]]}],
        [{"pair": [[0.1, 0.2], [2]]}],
        list(range(300)),
        ["a line", "another"],
    ],
)
def test_records_come_back_as_they_are(tmp_path, records):
    assert exact(read(write_records(tmp_path / "a", records))) == exact(records)


@pytest.mark.parametrize("as_one_array", [False, True])
def test_one_large_file_is_many_chunks(tmp_path, as_one_array):
    records = [
        {"id": i, "pad": bytes(3_000_000 if i == 700 else 1000), "t": [1] * (i % 7)} for i in range(3000)
    ]
    path = write_records(tmp_path / "a", [records] if as_one_array else records)
    chunks = ChunkSet(path)
    assert len(chunks.counts) >= 4
    assert chunks.lengths(["t"]).tolist() == [i % 7 for i in range(3000)]
    assert read(path) == records


def test_a_120_mb_record_loads(tmp_path):
    record = {"id": 1, "x": np.arange(15_000_000), "many": [0.5] * 300_000}
    [first, second] = read(write_records(tmp_path / "a", [record, {"id": 2}], msgpack_numpy.packb))
    assert np.array_equal(first["x"], record["x"])
    assert (first["many"], second) == (record["many"], {"id": 2})


def test_columns_are_read_only_when_asked_for(tmp_path):
    maps = [{"x": np.full((n, 2), n), "meta": {"name": ["a"] * n}, "y": [[n]] * n} for n in (3, 0, 2)]
    path = write_records(tmp_path / "a", maps, msgpack_numpy.packb)
    assert exact(read(path)) == exact(maps)
    expected = [{"x": np.full(2, n), "meta": {"name": "a"}, "y": [n]} for n in (3, 3, 3, 2, 2)]
    assert exact(read(path, layout="columns")) == exact(expected)


@pytest.mark.parametrize("pack", [msgpack_numpy.packb, pack_openpi])
def test_one_large_map_of_arrays_is_many_chunks(tmp_path, pack):
    zeros = np.zeros(3000, np.int64)
    arrays = {
        "zeros": zeros,
        "late": np.r_[zeros[1:], 7],
        "m": {"x": np.arange(900_000.0).reshape(3000, 300)},
    }
    expected = [
        {"zeros": zeros[i], "late": arrays["late"][i], "m": {"x": arrays["m"]["x"][i]}} for i in range(3000)
    ]
    path = write_records(tmp_path / "a", [arrays, arrays | {"late": list(arrays["late"])}], pack)
    chunks = pickle.loads(pickle.dumps(ChunkSet(path, layout="columns")))
    assert (len(chunks.counts), chunks.counts[-1]) == (8, 3000)  # a list of NumPy values cannot be cut
    assert len(pickle.dumps(chunks)) < 3000
    assert exact(read(path, layout="columns")) == exact(expected * 2)
    with open(path, "r+b") as file:
        file.seek(500_000)
        file.write(b"changed")
    with pytest.raises(ChunkError, match="has changed"):
        chunks.read(0)


@pytest.mark.parametrize("single", [False, True])
def test_one_large_map_of_lists_is_many_chunks(tmp_path, single):
    samples = [{"id": i, "x": [i / 2] * (i % 300), "text": "é" * (i % 40)} for i in range(9000)]
    lists = {key: [sample[key] for sample in samples] for key in samples[0]}
    path = write_records(tmp_path / "a", [lists], partial(msgpack.packb, use_single_float=single))
    assert len(ChunkSet(path, layout="columns").counts) > 6
    assert read(path, layout="columns") == samples


@pytest.mark.parametrize("bad", [{"x": [1, 2], "y": [1]}, {"x": [1], "y": 1}, [1, 2], {}])
def test_a_map_that_is_no_chunk_of_columns_is_refused(tmp_path, bad):
    with pytest.raises(ChunkError, match="offset 5"):
        ChunkSet(write_records(tmp_path / "a", [{"x": [1]}, bad]), layout="columns")


@pytest.mark.parametrize("layout", ["auto", "pscntk"])
def test_pscntk_is_column_major_with_the_sample_axis_last(tmp_path, layout):
    chunk = {"x": [list(map(float, range(24))), [2, 3, 4]], "y": [[0.0, 1.0, 2.0, 3.0], [4]]}
    samples = read(write_records(tmp_path / "a", [chunk] * 2, pack_pscntk), layout=layout)
    column_major = np.arange(24, dtype=np.float32).reshape((2, 3, 4), order="F")
    expected = [{"x": column_major[:, :, n].T, "y": np.float32(n)} for n in range(4)]
    assert exact(samples) == exact(expected * 2)
    assert read(tmp_path / "a", layout="records") == [chunk] * 2


def test_pscntk_dims_must_fit(tmp_path):
    path = write_records(tmp_path / "a", [{"x": [[1.0], [1, 1]]}, {"x": [[1.0], [2, 1]]}], pack_pscntk)
    with pytest.raises(ChunkError, match=r"do not fit the dims \[2, 1\]"):
        ChunkSet(path)


def test_our_files_are_ours_whatever_the_layout(tmp_path):
    paths = [write(tmp_path / "a", [{"id": 0}]), write_records(tmp_path / "b", [{"id": [1, 2]}])]
    assert ids(paths, layout="columns") == [0, 1, 2]
    with pytest.raises(ConfigError, match="'pscntk'"):
        ChunkSet(paths, layout="rows")
