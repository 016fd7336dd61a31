"""A batch has its samples' structure, and functions get samples as they were yielded."""

from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from fractions import Fraction
from types import MappingProxyType

import numpy as np
import pytest
from support.reading import batches, lists, only_batch

import shmloader as sl

Point = namedtuple("Point", "x y")


@dataclass(frozen=True, slots=True)
class Box:
    corner: Point
    name: str


@pytest.mark.parametrize("shape", [(), (1,), (10, 1), (1, 10), (0,), (3, 0, 2)])
def test_the_loader_adds_the_batch_axis_and_never_guesses(shape):
    assert only_batch([np.ones(shape)] * 3).shape == (3, *shape)
    assert only_batch([np.ones(shape)]).shape == (1, *shape)


def test_an_item_holds_many_samples_only_if_batched_says_so():
    def items():
        yield from np.arange(20).reshape(2, 10, 1)

    assert [batch.shape for batch in batches(items, batch_size=8)] == [(2, 10, 1)]
    cut = batches(sl.from_generator(items, batched=True), batch_size=8)
    assert [batch.shape for batch in cut] == [(8, 1), (8, 1), (4, 1)]
    assert np.concatenate(cut).ravel().tolist() == list(range(20))


@pytest.mark.parametrize("workers", [0, 1])
def test_nested_containers_keep_their_types(workers):
    samples = [{"box": Box(Point(i, [i, 0.5]), f"n{i}"), 7: (i, None, b"\0"), "none": {}} for i in range(2)]
    batch = only_batch(samples, num_workers=workers)
    box = batch["box"]
    assert (type(box).__name__, type(box.corner).__name__, box.name) == ("Box", "Point", ["n0", "n1"])
    assert lists(box.corner) == [[0, 1], [[0, 0.5], [1, 0.5]]]
    assert type(batch[7]) is tuple and batch[7][1:] == ([None, None], [b"\0", b"\0"])
    assert batch["none"] == {}


@pytest.mark.parametrize("mapping", [OrderedDict, MappingProxyType, lambda items: defaultdict(int, items)])
def test_any_mapping_becomes_a_dict_whatever_the_order_of_its_keys(mapping):
    batch = only_batch([mapping({"a": 1, "b": 2}), mapping({"b": 4, "a": 3}), {"a": 5, "b": 6}])
    assert type(batch) is dict and (batch["a"].tolist(), batch["b"].tolist()) == ([1, 3, 5], [2, 4, 6])


def test_any_number_of_named_fields():
    batch = only_batch([{f"f{k}": k + i for k in range(400)} for i in range(2)])
    assert {name: values.tolist() for name, values in batch.items()} == {
        f"f{k}": [k, k + 1] for k in range(400)
    }


@pytest.mark.parametrize(
    "samples",
    [
        ["", "a\0", "é\ud800"],
        [b"", b"a\0", bytearray(b"b")],
        [None, "a", None],
        [Fraction(1, 3), {1}],
        [["a", "b"], [], ["c"]],
        [[{"a": 1}], [{"a": 2}, {"a": 3}]],
    ],
)
def test_other_objects_become_a_list(samples):
    batch = only_batch(samples)
    assert type(batch) is list and batch == samples


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{"a": {"b": np.ones(3)}}, {"a": {"b": np.ones(1)}}], r"'a\.b' has shape \(3,\).*\(1,\).*pad="),
        ([(0, [1, 2]), (0, [1])], r"'1' has shape \(2,\).*\(1,\).*pad="),
        ([np.ones((2, 2)), np.ones(4)], r"\(2, 2\).*\(4,\).*collate"),
        ([1, [1]], r"\(\).*\(1,\).*collate"),
        ([{"a": 1}, {"a": 1, "b": 2}], r"\['a'\].*\['a', 'b'\].*collate"),
        ([(1, 2), (1, 2, 3)], "tuple.*collate"),
        ([{"a": 1}, {"a": "one"}], "'a'.*'one'.*collate"),
    ],
)
def test_samples_that_cannot_be_stacked_are_named_but_may_be_collated(samples, message):
    with pytest.raises(sl.SampleError, match=message):
        only_batch(samples)
    assert only_batch(samples, collate=repr) == repr(samples)
    assert repr(batches(lambda: iter(samples))) == repr(samples)


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_generator_may_refill_one_array_and_one_dict(size):
    def refill():
        sample = {"x": np.zeros(size), "list": [0], "names": ["a"]}
        for i in range(6):
            sample["x"][:], sample["list"][0], sample["names"][0] = i, i, str(i)
            yield sample

    (batch,) = batches(refill, batch_size=6)
    assert batch["x"][:, -1].tolist() == batch["list"][:, 0].tolist() == list(range(6))
    assert batch["names"] == [[str(i)] for i in range(6)]


def test_functions_get_samples_with_the_types_that_were_yielded():
    values = [
        [1, 2],
        [1, 2.5],
        [[1], [2]],
        (1, 2),
        1,
        True,
        0.5,
        np.float32(1),
        np.array(1),
        np.ones(2, "u1"),
    ]
    samples = [OrderedDict(b=value, a=Point(value, "s")) for value in values for _ in range(2)]
    source = sl.from_generator(lambda: iter(samples))
    assert batches(source.map(repr)) == list(map(repr, samples))
    assert only_batch(samples, collate=repr) == repr(samples)
    assert len(batches(source.filter(lambda sample: type(sample["b"]) is list))) == 6


def test_tensors_become_arrays_but_stay_tensors_for_functions():
    torch = pytest.importorskip("torch")
    samples = [{"x": torch.full((2,), i, dtype=torch.int16), "y": torch.tensor(0.5)} for i in range(2)]
    batch = only_batch(samples)
    assert type(batch["x"]) is np.ndarray and (batch["x"].dtype, batch["y"].dtype) == (np.int16, np.float32)
    assert batch["x"].tolist() == [[0, 0], [1, 1]]
    assert only_batch(samples, collate=repr) == repr(samples)
