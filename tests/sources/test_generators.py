import itertools

import numpy as np
import pytest
from support.reading import batches, count_to, flat, in_shards, inline, lists

import shmloader as sl


@pytest.mark.parametrize(
    ("interleave", "expected"),
    [
        (1, [0, 1, 2, 100, 300, 301]),
        (2, [0, 100, 1, 300, 2, 301]),
        (32, [0, 100, 300, 1, 301, 2]),
    ],
)
def test_shards_take_turns_and_an_empty_one_is_harmless(interleave, expected):
    assert batches(in_shards(3, 1, 0, 2, interleave=interleave)) == expected


def test_shards_are_any_values():
    shards = iter([("a", 1), None, {"b": 2}])
    with inline(sl.from_generator(lambda shard: [repr(shard)], shards)) as loader:
        assert list(loader) == list(loader) == ["('a', 1)", "None", "{'b': 2}"]


def test_no_shards_give_no_samples_and_a_warning(caplog, tmp_path):
    assert batches(sl.from_generator(open, sorted(tmp_path.glob("*.jsonl")))) == []
    assert "from_generator(open) has no shards" in caplog.text


def endless(shard):
    return itertools.count(100 * shard)


def test_max_per_shard_closes_endless_shards():
    assert batches(sl.from_generator(endless, 3, interleave=2, max_per_shard=2)) == [0, 100, 1, 101, 200, 201]
    drawn = sl.from_generator(endless, 20, max_per_shard=lambda rng: rng.integers(1, 9))
    with inline(drawn) as loader:
        first, second = (np.bincount(np.array(list(loader)) // 100).tolist() for _ in range(2))
    assert first != second and len(set(first)) > 3 and set(first) <= set(range(1, 9))


def test_batched_items_are_cut_anew_and_mapped_by_sample():
    def blocks():
        for start, end in ((0, 3), (3, 3), (3, 7)):
            yield {"x": np.arange(start, end), "name": [str(i) for i in range(start, end)]}

    source = sl.from_generator(blocks, batched=True, max_per_shard=6)
    assert [batch["name"] for batch in batches(source, batch_size=4)] == [list("0123"), list("45")]
    assert batches(source.map(lambda sample: sample["name"] * sample["x"]))[:4] == ["", "1", "22", "333"]


def test_map_filter_and_flat_map_return_new_sources_and_leave_batches_full():
    source = count_to(10)
    changed = source.filter(lambda x: x % 3).flat_map(lambda x: [x] * (x % 3)).map(lambda x: -x)
    assert lists(batches(changed, batch_size=4)) == [[-1, -2, -2, -4], [-5, -5, -7, -8], [-8]]
    assert batches(source) == list(range(10))


def test_sample_and_batch_transforms_are_separate():
    source = sl.from_arrays(np.zeros((4, 2))).map(lambda sample: sample + sample.ndim)
    (batch,) = batches(source, batch_size=4, map_batch=lambda batch: batch + 10 * batch.ndim)
    assert (batch == 21).all()


def test_a_generator_runs_once_an_epoch_and_not_before():
    calls = []

    def read():
        calls.append(None)
        yield len(calls)

    with inline(sl.from_generator(read, replay=False)) as loader:
        assert not calls
        assert (flat([list(loader)]), flat([list(loader)]), len(calls)) == ([1], [2], 2)


async def asynchronous():
    yield 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.from_generator(endless(0)), r"the function, not its result"),
        (lambda: sl.from_generator([1, 2]), "not a list. Pass that to Loader"),
        (lambda: sl.from_generator(endless), r"no `shards` are given.*shards=\["),
        (lambda: sl.from_generator(lambda: [1], 2), "one argument, the shard"),
        (lambda: sl.from_generator(endless, "a.txt"), "shards must be a count, or a list"),
        (lambda: sl.from_generator(endless, {"a", "b"}), "fixed order"),
        (lambda: sl.from_generator(endless, 2, interleave=0), "interleave"),
        (lambda: sl.from_generator(endless, 2, max_per_shard=0.5), "max_per_shard"),
        (lambda: sl.from_generator(asynchronous), "async"),
        (lambda: count_to(1).map(3), "map's argument must be a function"),
        (lambda: batches(lambda: None), "returned a NoneType, but must yield"),
        (lambda: batches(lambda: {"x": 1}), "returned a dict, but must yield"),
        (lambda: batches(count_to(1).flat_map(str)), "flat_map's function must return a list"),
        (lambda: batches(sl.from_generator(lambda: [1], batched=True)), "many samples along axis 0"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(sl.LoaderError, match=message):
        make()


def test_a_long_shard_among_short_ones_is_read_in_long_stretches():
    source = sl.from_generator(lambda shard: range(100_000 if shard == 200 else 1), 201)
    with sl.Loader(source, batch_size=1000, num_workers=1) as loader:
        assert sum(map(len, loader)) == 100_200
        assert loader._cursor.feed.ask().stages["generator", 0].tasks < 1200
