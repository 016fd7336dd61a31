import dataclasses
import pickle
from collections import namedtuple

import msgpack
import numpy as np
import pytest
from chunks.support import exact, read, rows, run_python, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import shmloader as sl
from shmloader.chunks import ChunkSet, ChunkWriter
from shmloader.columns.filed import Filed, unfile
from shmloader.errors import ConfigError, SampleError

seeded = settings(max_examples=120, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

dtypes = hnp.scalar_dtypes() | hnp.byte_string_dtypes(min_len=1) | hnp.array_dtypes(max_size=2)
shapes = hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(st.characters(), max_size=5),
    st.binary(max_size=5),
    hnp.arrays(dtypes, shapes),
    hnp.scalar_dtypes().flatmap(hnp.from_dtype),
    st.lists(st.floats(), max_size=3),
)
keys = st.text(max_size=2) | st.integers() | st.binary(max_size=2)
values = st.recursive(
    atoms,
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=3)
    ),
    max_leaves=6,
)
options = st.fixed_dictionaries(
    {"chunk_bytes": st.sampled_from([1, 50, 1 << 20]), "compression": st.sampled_from([None, "zstd"])}
)

Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass
class Box:
    width: int
    pair: Pair


@seeded
@given(st.lists(values, max_size=6), options)
def test_any_samples_come_back_exactly(tmp_path, samples, options):
    assert exact(read(write(tmp_path / "a", samples, **options))) == exact(samples)


@seeded
@given(st.data(), dtypes, st.integers(0, 3), options)
def test_ragged_arrays_of_one_dtype_come_back_with_their_lengths(tmp_path, data, dtype, ndim, options):
    shapes = hnp.array_shapes(min_dims=ndim, max_dims=ndim, min_side=0, max_side=3)
    samples = [{"a": array} for array in data.draw(st.lists(hnp.arrays(dtype, shapes), max_size=8))]
    path = write(tmp_path / "a", samples, **options)
    assert exact(read(path)) == exact(samples)
    if ndim:
        assert ChunkSet(path).lengths(["a"]).tolist() == [len(sample["a"]) for sample in samples]


@seeded
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 9)), max_size=8), options, st.sampled_from([2, 5000]))
def test_samples_and_batches_mix_and_their_buffer_may_be_refilled(tmp_path, steps, options, width):
    buffer, count = np.empty((9, width), np.int32), 0
    with ChunkWriter(
        tmp_path / "a", **options | {"chunk_bytes": options["chunk_bytes"] * 900 % 99991}
    ) as writer:
        for as_batch, size in steps:
            buffer[:] = np.arange(count, count + 9)[:, None]
            names = [str(i) for i in range(count, count + size)]
            if as_batch:
                writer.write_batch({"x": buffer[:size], "name": names})
            else:
                for row, name in zip(buffer, names, strict=False):
                    writer.write({"x": row, "name": name})
            count += size
    assert exact(read(tmp_path / "a")) == exact(
        [{"x": np.full(width, i, np.int32), "name": str(i)} for i in range(count)]
    )


@pytest.mark.parametrize("side", [4, 100])
def test_strided_fortran_and_big_endian_arrays_keep_their_values(tmp_path, side):
    base = np.arange(4 * side * side, dtype=">f8").reshape(2 * side, 2 * side)
    samples = [base[::2, ::-1], np.asfortranarray(base), base.T, base[:0]]
    assert exact(read(write(tmp_path / "a", samples))) == exact(samples)


def test_classes_are_not_needed_to_read(tmp_path):
    path = write(tmp_path / "a", [Box(1, Pair(2, "3")), Box(4, Pair(5, "6"))])
    first, second = read(path)
    assert first == {"width": 1, "pair": (2, "3")}
    assert second["pair"].y == "6"
    assert type(pickle.loads(pickle.dumps(first["pair"]))) is type(second["pair"])
    code = "import pickle; print(pickle.loads(bytes.fromhex(sys.argv[1])))"
    assert run_python(code, pickle.dumps(first["pair"]).hex()).stdout == "Row(x=2, y='3')\n"


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_any_messagepack_library_can_walk_a_file(tmp_path, compression):
    path = write(
        tmp_path / "a", [*rows(50), {"big": np.ones(9000)}], chunk_bytes=200, compression=compression
    )
    with open(path, "rb") as file:
        unpacker = msgpack.Unpacker(file)
        objects = list(unpacker)
        assert unpacker.tell() == path.stat().st_size
    assert objects[0] == ["shmloader chunks", 1]
    assert sum(item.get("samples", 0) for item in objects if isinstance(item, dict)) == 51


def test_chunks_have_about_the_size_asked_for(tmp_path):
    sizes = [1] * 500 + [3000] * 20 + [100] * 500
    chunks = ChunkSet(write(tmp_path / "a", (bytes(size) for size in sizes), chunk_bytes=8000))
    assert chunks.nbytes.sum() == sum(sizes)
    assert chunks.nbytes.max() < 8000 + 3000
    assert len(chunks.counts) < 20


def test_zstd_shrinks_what_repeats(tmp_path):
    samples = [np.zeros(1000)] * 100
    small = write(tmp_path / "small", samples, compression="zstd")
    assert small.stat().st_size * 100 < write(tmp_path / "large", samples).stat().st_size


@pytest.mark.parametrize("ragged", [False, True])
def test_large_rows_can_stay_in_their_files(tmp_path, ragged):
    rng = np.random.default_rng(0)
    samples = [
        {
            "image": rng.integers(255, size=(90 + i * ragged, 70, 3), dtype=np.uint8),
            "id": i,
            "jpeg": rng.bytes(20000),
        }
        for i in range(20)
    ]
    chunks = ChunkSet([write(tmp_path / "a", samples[:10]), write(tmp_path / "b", samples[10:])])
    table = chunks.read(1, leave_large=True)
    assert [isinstance(leaf, Filed) for leaf in table.schema.leaves] == [True, False, True]
    assert table.sizes().sum() < 2000
    picked = unfile(table, lambda source: chunks.read_rows).take(np.array([7, 0, 7, 3]))
    assert exact(picked.samples()) == exact([samples[i] for i in (17, 10, 17, 13)])


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    path = write(tmp_path / "a", rows(10))
    chunks = pickle.loads(pickle.dumps(ChunkSet(path)))
    assert chunks.read(0).count == 10
    assert ChunkSet(path.rename(tmp_path / "moved")).fingerprint() == chunks.fingerprint()
    assert ChunkSet(tmp_path / "moved", fields=["id"]).fingerprint() != chunks.fingerprint()
    assert ChunkSet(write(tmp_path / "b", rows(10, start=5))).fingerprint() != chunks.fingerprint()


def test_lengths_come_from_the_index_where_it_has_them(tmp_path):
    samples = [{"a": [1] * (i % 300), "b": np.zeros((7, 2)), "text": "é" * (i % 9)} for i in range(400)]
    path = write(tmp_path / "a", samples, chunk_bytes=20000)
    assert ChunkSet(path).lengths(["text"]).tolist() == [i % 9 for i in range(400)]
    with open(path, "r+b") as file:
        file.seek(30)
        file.write(bytes(30000))
    assert ChunkSet(path).lengths(["a", "b"]).tolist() == [max(i % 300, 7) for i in range(400)]
    assert ChunkSet(path).lengths(["text"]) is None


def nested(depth, wrap):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: {"a": v}, lambda v: (v,)])
def test_nesting_works_up_to_the_limit(tmp_path, wrap):
    for samples in ([nested(128, wrap)] * 2, [nested(128, wrap), "other"]):
        assert read(write(tmp_path / "a", samples)) == samples
    for depth in (130, 300, 5000):
        with pytest.raises(SampleError):
            write(tmp_path / "b", [nested(depth, wrap)] * 3 + ["other"])


@pytest.mark.parametrize("bad", [object(), {1, 2}, np.array([{}]), np.ma.masked_array([1], [True]), print])
def test_what_would_need_a_pickle_is_refused_by_name_and_loses_nothing(tmp_path, bad):
    with ChunkWriter(tmp_path / "a") as writer:
        for sample in rows(4):
            writer.write(sample)
        with pytest.raises(SampleError, match=r"'meta\.odd'"):
            writer.write({"id": 4, "meta": {"odd": bad}})
        writer.write(rows(5)[4])
    assert exact(read(tmp_path / "a")) == exact(rows(5))


def test_a_batch_of_unequal_fields_is_refused(tmp_path):
    with pytest.raises(SampleError, match="equally many"), ChunkWriter(tmp_path / "a") as writer:
        writer.write_batch({"x": np.zeros((3, 2)), "y": [1, 2]})


@pytest.mark.parametrize("option", [{"chunk_bytes": 0}, {"chunk_bytes": 1 << 40}, {"compression": "gzip"}])
def test_a_bad_option_is_named_and_leaves_nothing(tmp_path, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        ChunkWriter(tmp_path / "new" / "a", **option)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("one_by_one", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_refilled_arrays_that_are_larger_and_smaller_than_a_chunk(tmp_path, seed, one_by_one):
    sizes = np.random.default_rng(seed).choice([10, 20_001, 70_001], (30, 1 + seed % 2)).tolist()
    buffers = np.empty((2, 70_001), np.uint8)

    def refilled():
        for number, each in enumerate(sizes):
            buffers[:] = [[number], [100 + number]]
            yield tuple(buffer[:size] for buffer, size in zip(buffers, each, strict=False))
            assert (buffers == [[number], [100 + number]]).all()

    if one_by_one:
        with ChunkWriter(tmp_path / "a.msgpack", chunk_bytes=65_536) as writer:
            for sample in refilled():
                writer.write(sample)
    else:
        sl.write_chunks(refilled(), tmp_path, chunk_bytes=65_536)
    with sl.Loader(tmp_path, num_workers=0) as loader:
        stored = [[field.tobytes() for field in sample] for sample in loader]
    assert stored == [[field.tobytes() for field in sample] for sample in refilled()]
