"""The loader's members, and what becomes of the last batch."""

import gc
import inspect
import weakref

import numpy as np
import pytest
from support.reading import batches, count_to, flat, in_shards, inline, lists

import shmloader as sl

SEVEN = [np.arange(7), list(range(7)), count_to(7)]


@pytest.mark.parametrize("source", SEVEN)
@pytest.mark.parametrize(
    ("last_batch", "first", "second"),
    [
        ("keep", [[0, 1, 2], [3, 4, 5], [6]], None),
        ("drop", [[0, 1, 2], [3, 4, 5]], None),
        ("fill", [[0, 1, 2], [3, 4, 5], [6, 6, 6]], None),
        ("roll", [[0, 1, 2], [3, 4, 5]], [[6, 0, 1], [2, 3, 4]]),
    ],
)
def test_last_batch(source, last_batch, first, second):
    with inline(source, batch_size=3, last_batch=last_batch) as loader:
        assert (lists(loader), lists(loader)) == (first, second or first)


def test_a_short_batch_can_be_an_error_which_comes_after_the_full_ones():
    with inline(count_to(7), batch_size=3, last_batch="error") as loader:
        epoch = iter(loader)
        assert lists([next(epoch), next(epoch)]) == [[0, 1, 2], [3, 4, 5]]
        for _ in range(2):
            with pytest.raises(sl.ConfigError, match=r'batch of 1 samples.*batch_size=3.*"drop"'):
                next(epoch)
    assert len(batches(count_to(6), batch_size=3, last_batch="error")) == 2


@pytest.mark.parametrize("workers", [0, 1, 2, 5])
def test_dropping_the_last_does_not_depend_on_the_workers(workers):
    kept = batches(in_shards(50, 33, 20), batch_size=10, last_batch="drop", num_workers=workers)
    assert [len(batch) for batch in kept] == [10] * 10 and len(set(flat(kept))) == 100


def test_info_counts_real_and_filler_rows():
    with inline(np.arange(7), batch_size=5, last_batch="fill") as loader:
        loader.set_epoch(4)
        (_, first), (batch, last) = loader.with_info()
    assert first == sl.BatchInfo(epoch=4, index=0, size=5, filler=0, last=False, reused=False, lengths={})
    assert last == sl.BatchInfo(epoch=4, index=1, size=2, filler=3, last=True, reused=False, lengths={})
    assert batch.tolist() == [5, 6, 5, 6, 5]


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"buckets": sl.Buckets(abs, ratio=1)}])
def test_no_sample_or_one(count, options):
    for source in (np.arange(count), list(range(count)), count_to(count), sl.mix([range(count)])):
        with inline(source, batch_size=4, **options) as loader:
            assert (lists(loader), lists(loader), loader.epoch) == ([[0]] * count, [[0]] * count, 2)


def test_without_a_batch_size_items_are_handed_on_as_they_are():
    items = [{"x": np.ones((4, 2))}, [1, 2], "text", None, (np.ones(3, "u1"), 0.5)]
    assert repr(batches(lambda: items)) == repr(items)
    assert batches(lambda: items, map_batch=repr) == list(map(repr, items))


@pytest.mark.parametrize("workers", [0, 1])
def test_collate_and_then_map_batch(workers):
    options = {
        "collate": lambda samples: [{"all": np.array(samples)}],
        "map_batch": lambda b: b[0]["all"] * 2,
    }
    assert lists(batches(count_to(3), batch_size=2, num_workers=workers, **options)) == [[0, 2], [4]]


def test_len():
    assert [len(inline(range(7), batch_size=size)) for size in (None, 3, 7, 8)] == [7, 3, 1, 1]
    assert len(inline(range(7), batch_size=3, last_batch="drop")) == 2
    assert len(inline(range(7), batch_size=3, shuffle=True, reuse=2)) == 5
    assert len(inline(count_to(7), batches_per_epoch=9)) == 9
    assert len(inline(count_to(7), batch_size=3, samples_per_epoch=10)) == 4


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        (count_to(7), {}, "generator"),
        (sl.from_sequence(range(7)).filter(bool), {}, "filter"),
        (range(7), {"skip_errors": 1}, "skip_errors"),
        (range(7), {"reuse": sl.WhenStarved()}, "WhenStarved"),
        (range(7), {"buckets": sl.Buckets(abs, max_tokens=9)}, "lengths"),
        (range(7), {"buckets": sl.Buckets(abs, max_tokens=9, lengths=range(7)), "ordered": False}, "timing"),
    ],
)
def test_an_unknown_len_says_why(source, options, reason):
    with pytest.raises(TypeError, match=f"{reason}.*batches_per_epoch"):
        len(inline(source, **options))


@pytest.mark.parametrize("workers", [0, 1])
def test_peek_consumes_nothing(workers):
    with inline(count_to(4), batch_size=2, num_workers=workers) as loader:
        assert lists([loader.peek(), loader.peek()]) == [[0, 1]] * 2
        assert [(batch.tolist(), loader.peek().tolist(), loader.epoch) for batch in loader] == [
            ([0, 1], [2, 3], 0),
            ([2, 3], [0, 1], 0),
        ]
        next(iter(loader))
        assert loader.peek().tolist() == [0, 1]
        assert (loader.epoch, lists(loader)) == (2, [[0, 1], [2, 3]])
    with inline([]) as loader, pytest.raises(sl.LoaderError, match="the source is empty"):
        loader.peek()


def test_spec():
    with inline([(np.ones((2, 3), "f4"), {"name": "a", "y": 1})] * 5, batch_size=4) as loader:
        assert loader.spec == {"0": ((4, 2, 3), "f4"), "1.name": ((4,), object), "1.y": ((4,), "i8")}
        assert loader.spec[0].shape == (4, 2, 3) and len(list(loader)) == 2


def test_forever_is_a_real_generator():
    with inline(range(3), batch_size=2) as loader:
        stream = loader.forever()
        assert inspect.isgenerator(stream)
        assert lists(next(stream) for _ in range(5)) == [[0, 1], [2], [0, 1], [2], [0, 1]]
    with inline(range(1), batch_size=20, last_batch="roll") as loader:
        assert next(loader.forever()).tolist() == [0] * 20


def test_closing_is_idempotent_and_with_opens_again():
    loader = sl.Loader(range(4), batch_size=2, num_workers=1)
    epoch = iter(loader)
    kept = next(epoch)
    loader.close()
    loader.close()
    for iterator in (epoch, iter(loader)):
        with pytest.raises(sl.LoaderError, match="closed"):
            next(iterator)
    with loader:
        assert (loader.epoch, lists(loader), kept.tolist()) == (1, [[0, 1], [2, 3]], [0, 1])


def test_the_worker_count_changes_no_batch():
    source, options = in_shards(30, 9, 21), {"batch_size": 10, "shuffle": 8}
    with inline(source, **options) as loader:
        seen = []
        for batch, count in zip(loader, [2, 3, 1, "auto", 0, 0], strict=True):
            seen.append(batch)
            loader.num_workers = count
            assert loader.num_workers == count or (count == "auto" and loader.num_workers >= 1)
    assert lists(seen) == lists(batches(source, **options))


def test_a_stream_that_cannot_be_read_again_leaves_the_caller_only_between_epochs():
    with inline(in_shards(3, replay=False)) as loader:
        for _ in loader:
            with pytest.raises(sl.ConfigError, match="between epochs"):
                loader.num_workers = 1
        loader.num_workers = 1
        assert list(loader) == [0, 1, 2]


def test_repr_shows_the_source_and_the_options_given():
    loader = sl.Loader(sl.from_sequence([1, 2]).map(abs), batch_size=2)
    assert repr(loader) == "Loader(from_sequence(<list of 2>).map(abs), batch_size=2)"
    assert repr(iter(loader)) == f"<an epoch of {loader!r}>"
    assert (loader.batch_size, sl.Loader([1]).batch_size) == (2, None)


@pytest.mark.parametrize("workers", [0, 2])
def test_map_batch_sees_each_batch_of_large_rows_once_up_to_one_that_cannot_be_stacked(workers):
    def read():
        for i in range(3000):
            yield np.full(5000 + (i == 2903), i)

    firsts = []
    loader = sl.Loader(read, batch_size=10, map_batch=lambda batch: batch[:, 0], num_workers=workers)
    with loader, pytest.raises(sl.SampleError, match=r"\(5001,\)"):
        for batch in loader:
            firsts += batch.tolist()
    assert firsts == list(range(2900))


@pytest.mark.parametrize("kind", ["samples", "batched", "mapped"])
def test_no_sample_waits_for_the_collector(kind):
    made = []

    def make(number):
        made.append(weakref.ref(array := np.full((2, 5000), number)))
        return {"x": array}

    if kind == "mapped":
        source = sl.from_sequence(range(40)).map(make)
    else:
        source = sl.from_generator(lambda: map(make, range(40)), batched=kind == "batched")
    gc.disable()
    try:
        with sl.Loader(source, batch_size=2, num_workers=0) as loader:
            assert len(list(loader)) >= 20
            assert len(made) >= 40 and not any(array() is not None for array in made)
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{}, {"map_batch": dict}, {"memory": "1MiB"}])
def test_long_strings_and_bytes_arrive_as_they_were(options):
    rows = [{"text": "\ud800é\0" * (i % 5 * 500), "blob": bytes([i]) * (i % 3 * 2000)} for i in range(200)]
    with sl.Loader(rows, batch_size=7, num_workers=1, **options) as loader:
        kept = list(loader)
    for name, kind in (("text", str), ("blob", bytes)):
        values = [value for batch in kept for value in batch[name]]
        assert values == [row[name] for row in rows] and set(map(type, values)) == {kind}
