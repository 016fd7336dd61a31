import numpy as np
import pytest
from support.reading import batches, inline, lists, only_batch

import shmloader as sl

ROWS = [{"x": [1, 2, 3], "y": [7], "label": 0}, {"x": [4], "y": [8, 9], "label": 1}]


@pytest.mark.parametrize(
    ("pad", "expected"),
    [
        (-1, [[1, 2, 3], [4, -1, -1]]),
        (sl.Pad(side="left"), [[1, 2, 3], [0, 0, 4]]),
        (sl.Pad(9, multiple=2), [[1, 2, 3, 9], [4, 9, 9, 9]]),
        (sl.Pad(to=5, side="left"), [[0, 0, 1, 2, 3], [0, 0, 0, 0, 4]]),
        (sl.Pad(to=3), [[1, 2, 3], [4, 0, 0]]),
    ],
)
def test_a_rule_for_all_fields_or_for_one(pad, expected):
    for option in (pad, {"x": pad, "y": 0}):
        batch = only_batch(ROWS, pad=option)
        assert (batch["x"].tolist(), batch["label"].tolist()) == (expected, [0, 1])


def test_masks_and_lengths():
    pad = {"x": sl.Pad(side="left", mask="mask", lengths="n"), "y": sl.Ragged}
    with inline(ROWS, batch_size=2, pad=pad) as loader:
        ((batch, info),) = loader.with_info()
    assert batch["mask"].dtype == bool and batch["mask"].tolist() == [[1, 1, 1], [0, 0, 1]]
    assert batch["n"].tolist() == info.lengths["x"].tolist() == [3, 1]
    assert lists(batch["y"]) == [[7], [8, 9]]


def test_a_batch_of_equal_lengths_has_the_same_keys_and_size():
    rows = [{"x": [1] * n, "label": n} for n in (2, 2, 1, 3, 2)]
    cut = batches(rows, batch_size=2, pad=sl.Pad(to=4, mask="mask"))
    assert [batch["mask"].sum(axis=1).tolist() for batch in cut] == [[2, 2], [1, 3], [2]]
    assert {batch["x"].shape[1] for batch in cut} == {4}


def test_every_axis_that_differs_is_padded():
    images = [{"image": np.ones((2, 5, 3), "f2")}, {"image": np.ones((3, 1, 3), "f2")}]
    batch = only_batch(images, pad=sl.Pad(np.nan, multiple=2, mask="mask"))
    assert batch["image"].shape == (2, 4, 6, 3) and batch["image"].dtype == "f2"
    assert (batch["mask"] == ~np.isnan(batch["image"][..., 0])).all()
    assert batch["mask"].sum(axis=(1, 2)).tolist() == [10, 3]


def test_fields_go_by_key_position_or_dotted_path():
    samples = [([1] * n, {"boxes": [2] * n}) for n in (1, 2)]
    first, second = only_batch(samples, pad={0: -1, "1.boxes": -2})
    assert (first.tolist(), second["boxes"].tolist()) == ([[1, -1], [1, 1]], [[2, -2], [2, 2]])


@pytest.mark.parametrize(
    ("pad", "message"),
    [
        (sl.Pad(to=2), r"'x'.*size 3.*Pad\(to=2\)"),
        (0.5, "'x' is int64.*0.5"),
        (2**70, "'x' is int64"),
        ({"x": 0}, r"'y' has shape \(1,\).*\(2,\)"),
        ({"z": 0}, "'z'.*'x', 'y', 'label'"),
        ({"x": sl.Pad(mask="label"), "y": 0}, "'label'"),
        (sl.Pad(mask="mask"), "both add the key 'mask'"),
    ],
)
def test_padding_that_cannot_work(pad, message):
    with pytest.raises(sl.LoaderError, match=message):
        only_batch(ROWS, pad=pad)
