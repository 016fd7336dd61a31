"""No value is ever changed on its way into a batch."""

import numpy as np
import pytest
from support.reading import batches, only_batch

import shmloader as sl

DTYPES = [*"?bBhHiIlLefdgFD", ">i4", ">f8", ">c8", "M8[ns]", ">M8[D]", "m8[s]", "U3", "S3", ">U2", "i2,>f4"]
LAYOUTS = {
    "plain": lambda array: array,
    "empty": lambda array: array[:0],
    "0-d": lambda array: array[1, 1, ...],
    "strided": lambda array: array[::-2, ::3],
    "fortran": np.asfortranarray,
    "broadcast": lambda array: np.broadcast_to(array[1], (2, 6)),
}


def samples_of(dtype):
    return [np.arange(i, i + 24).reshape(4, 6).astype(dtype) for i in range(3)]


def check(batch, samples):
    assert batch.dtype == samples[0].dtype.newbyteorder("=") and batch.shape == (3, *samples[0].shape)
    assert batch.tolist() == [sample.tolist() for sample in samples]
    assert batch.flags.writeable and batch.flags.c_contiguous and batch.flags.aligned


@pytest.mark.parametrize("workers", [0, 2])
def test_every_dtype_and_layout_keeps_its_values(workers):
    fields = {
        f"{dtype} {name}": list(map(lay, samples_of(dtype)))
        for dtype in DTYPES
        for name, lay in LAYOUTS.items()
    }
    batch = only_batch(
        [{name: each[i] for name, each in fields.items()} for i in range(3)], num_workers=workers
    )
    for name, samples in fields.items():
        print(name)
        check(batch[name], samples)


@pytest.mark.parametrize("order", "CF")
def test_every_dtype_in_arrays(order):
    arrays = {dtype: np.array(samples_of(dtype), dtype, order=order) for dtype in DTYPES}
    (batch,) = batches(arrays, batch_size=3)
    for dtype, array in arrays.items():
        check(batch[dtype], array)


@pytest.mark.parametrize(
    ("samples", "dtype"),
    [
        ([1, 0.5], "f8"),
        ([[0, 1], [0.5, 1]], "f8"),
        ([np.uint8(1), 300], "i8"),
        ([np.ones(1, "u1"), [300]], "i8"),
        ([np.uint8(255), np.int8(-1)], "i2"),
        ([np.float32(0.1), 0.1], "f8"),
        ([np.float16(0.1), np.int32(70_000)], "f8"),
        ([True, 2], "i8"),
        ([True, False], "?"),
        ([1, 1j], "c16"),
        ([2**53, 0.5], "f8"),
        ([2**63 + 1, 1], "u8"),
        ([[2**63 + 1, 1], [0, 0]], "u8"),
        ([np.ones(1, ">i4"), np.ones(1, "<i4")], "i4"),
    ],
)
def test_values_are_promoted_exactly(samples, dtype):
    for each in (samples, samples[::-1]):
        batch = only_batch(each)
        assert batch.dtype == dtype
        assert batch.tolist() == [np.array(sample, object).tolist() for sample in each]


@pytest.mark.parametrize(
    "samples",
    [
        [2**53 + 1, 0.5],
        [[2**53 + 1, 0.5], [0.0, 0.0]],
        [np.array([2**53 + 1]), np.ones(1, "f4")],
        [2**63 + 1, -1],
        [2**64, 1],
        [np.datetime64("9999-01-01"), np.datetime64(1, "ns")],
        [np.datetime64(1, "s"), 1],
    ],
)
def test_what_cannot_be_promoted_exactly_is_refused(samples):
    for each in (samples, samples[::-1]):
        with pytest.raises(sl.SampleError, match="'x'"):
            only_batch([{"x": sample} for sample in each])


@pytest.mark.parametrize("through_map", [False, True])
def test_a_batchs_dtype_depends_on_its_own_samples_alone(through_map):
    source = sl.from_generator(
        lambda: iter([0, 1, 2, 0.5, 2**60 + 1, 3, np.uint8(1), np.uint8(2), True, True])
    )
    cut = batches(source.map(lambda x: x) if through_map else source, batch_size=2)
    assert [batch.dtype for batch in cut] == ["i8", "f8", "i8", "u1", "?"]
    assert cut[2][0] == 2**60 + 1


def test_an_empty_list_takes_its_neighbours_dtype_and_trailing_shape():
    boxes = only_batch([[], np.ones((2, 4), "f4"), []], pad=0)
    assert (boxes.dtype, boxes.shape, boxes.sum()) == ("f4", (3, 2, 4), 8)
    tokens = only_batch([[], [2**60 + 1]], pad=0)
    assert tokens.dtype == "i8" and tokens.tolist() == [[0], [2**60 + 1]]
    assert [row.shape for row in only_batch([[[1, 2]], []], pad=sl.Ragged)] == [(1, 2), (0, 2)]
    assert only_batch([[], []]).shape == (2, 0)


@pytest.mark.parametrize("odd", [[1, True], [1, np.int8(2)], [1, 2.0], [1, 2**40], [1, None]])
def test_a_list_keeps_its_items_types_after_lists_of_ints(odd):
    samples = [[1, 2]] * 40 + [odd]
    with sl.Loader(lambda: iter(samples), num_workers=0, prefetch_samples=100) as loader:
        assert list(map(type, list(loader)[-1])) == list(map(type, odd))
