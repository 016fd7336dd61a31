import copy

import numpy as np
import pytest
from support.reading import batches, count_to, flat, inline, lists

import shmloader as sl


class Squares:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        assert type(index) is int
        return index**2


class ManySquares:
    def __len__(self):
        return 5

    def __getitems__(self, indices):
        return [index**2 for index in indices]


@pytest.mark.parametrize("data", [Squares(), ManySquares(), [0, 1, 4, 9, 16], {i: i**2 for i in range(5)}])
def test_sequences(data):
    assert lists(batches(sl.from_sequence(data), batch_size=3)) == [[0, 1, 4], [9, 16]]


def test_len_is_given_where_it_is_known():
    five = sl.from_sequence(Squares())
    known = [
        five,
        five.map(str),
        sl.from_arrays(np.ones((5, 2))),
        sl.from_sequence(range(9), sampler=range(5)),
    ]
    assert [len(source) for source in known] == [5] * 4
    assert len(sl.mix([five, range(2)])) == 7 and len(sl.from_sequence([])) == 0
    for source in (count_to(5), five.filter(bool), five.flat_map(range), sl.mix([five], stop="never")):
        with pytest.raises(TypeError, match="known only after reading"):
            len(source)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_caller_iterates_a_sampler_as_each_epoch_begins(workers):
    indices = []
    with inline(sl.from_sequence(Squares(), sampler=indices), num_workers=workers) as loader:
        for indices[:] in ([4, 4, 0], [1, 2, np.int8(3)]):
            assert list(loader) == [index**2 for index in indices]


def test_len_follows_a_sampler_whose_length_changes():
    indices = [0, 1, 2]
    with inline(sl.from_sequence(Squares(), sampler=indices), batch_size=2) as loader:
        assert len(loader) == len(list(loader)) == 2
        indices += [3, 4]
        assert len(loader) == 3
        assert flat(loader) == [0, 1, 4, 9, 16]


def test_a_sampler_is_copied_with_its_source_but_never_sent_to_workers():
    assert batches(copy.deepcopy(sl.from_sequence(Squares(), sampler=[3]))) == [9]
    unsendable = sl.from_sequence(Squares(), sampler=(index for index in [3]))
    assert batches(sl.mix([unsendable.map(abs)]), num_workers=1) == [9]


def test_fields_of_arrays_stay_together():
    ids = np.arange(6)
    arrays = {"id": ids, "pair": (np.c_[ids, ids][:, ::-1], list("012345")), "name": ids.astype(str)}
    (batch,) = batches(arrays, batch_size=6, shuffle=True)
    order = batch["id"].tolist()
    assert order != sorted(order) == ids.tolist() and batch["pair"][0][:, 1].tolist() == order
    assert batch["pair"][1] == batch["name"] == list(map(str, order))


def test_pandas_columns_are_read_by_position():
    frame = pytest.importorskip("pandas").DataFrame({"x": [5, 6, 7], "name": list("abc")}, index=[2, 0, 9])
    (batch,) = batches(dict(frame), batch_size=3)
    assert (batch["x"].tolist(), batch["name"]) == ([5, 6, 7], list("abc"))
    with pytest.raises(sl.ConfigError, match=r"from_arrays\(dict\(frame\)\)"):
        sl.Loader(frame)


@pytest.mark.parametrize("width", [1, 50_000])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_an_edit_in_a_function_or_a_batch_never_reaches_the_arrays(width, batch_size):
    def edit(array):
        array += 1
        return array

    data = np.zeros((4, width))
    for source, options, value in (
        (data, {}, 0),
        (sl.from_arrays(data).map(edit), {}, 1),
        (data, {"map_batch": edit}, 1),
    ):
        with inline(source, batch_size=batch_size, **options) as loader:
            assert all((edit(batch) == value + 1).all() for _ in range(2) for batch in loader)
    assert not data.any()


def twice(source):
    with inline(source) as loader:
        return list(loader), list(loader)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.from_arrays((np.ones(3), np.ones(2))), r"'0': 3, '1': 2.*from_sequence"),
        (lambda: sl.from_arrays({"x": np.ones(3), "y": 1}), "'y'.*single int"),
        (lambda: sl.from_sequence(iter([1])), "from_generator"),
        (lambda: sl.from_sequence({"x": [1]}), "from_arrays"),
        (lambda: sl.from_sequence([1], sampler=3), "sampler must be an iterable"),
        (lambda: twice(sl.from_sequence([1, 2], sampler=[[0, 1]])), "single indices"),
        (lambda: twice(sl.from_sequence([1, 2], sampler=iter([0]))), "gives one epoch"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(sl.ConfigError, match=message):
        make()
