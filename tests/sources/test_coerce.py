"""`Loader` takes the thing itself."""

from collections import deque
from pathlib import Path

import numpy as np
import pytest
from support.reading import batches, count_to, inline, lists

import shmloader as sl


class Iterable:
    def __iter__(self):
        yield from range(3)


@pytest.mark.parametrize(
    "thing", [np.arange(3), [0, 1, 2], (0, 1, 2), range(3), deque(range(3)), Iterable(), lambda: range(3)]
)
def test_each_gives_every_epoch(thing):
    with inline(thing, batch_size=2) as loader:
        assert lists(loader) == lists(loader) == [[0, 1], [2]]


def test_a_path(tmp_path):
    sl.write_chunks(range(3), tmp_path)
    assert batches(tmp_path) == batches(str(tmp_path)) == [0, 1, 2]


def test_a_tuple_with_an_array_holds_fields_and_any_other_holds_samples():
    x = np.arange(3)
    assert batches((x, x + 1)) == batches((x, [1, 2, 3])) == [(0, 1), (1, 2), (2, 3)]
    assert lists(batches([x, x + 1])) == [[0, 1, 2], [1, 2, 3]]
    assert [sample["x"].tolist() for sample in batches(({"x": x}, {"x": x + 1}))] == [[0, 1, 2], [1, 2, 3]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_live_iterator_gives_one_pass_and_then_says_why(workers):
    source = (i for i in range(5))
    with inline(source, batch_size=2, num_workers=workers) as loader:
        assert loader.peek().tolist() == [0, 1]
        assert lists(loader) == [[0, 1], [2, 3], [4]]
        with pytest.raises(sl.ConfigError, match=r"one pass.*Loader\(read\)"):
            list(loader)


@pytest.mark.parametrize(
    ("thing", "message"),
    [
        (["a", "b"], "from_chunks.*from_sequence"),
        ((Path("a"),), "from_chunks.*from_sequence"),
        ([count_to(1), count_to(2)], r"mix\(sources\)"),
        (None, "from a NoneType. Pass a source"),
        (np.array(1), "axis 0"),
    ],
)
def test_mistakes(thing, message):
    with pytest.raises(sl.ConfigError, match=message):
        sl.Loader(thing)
