import numpy as np
import pytest
from support.reading import batches, count_to, flat, inline, lists

import shmloader as sl


def shuffled(**options):
    return inline(count_to(20), batch_size=5, shuffle=True, **options)


@pytest.fixture(scope="module")
def epochs():
    with shuffled() as loader:
        return [lists(loader) for _ in range(6)]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_loop_begins_the_next_epoch(epochs, workers):
    with shuffled(num_workers=workers) as loader:
        iter(loader)
        assert (loader.epoch, lists(loader), loader.epoch) == (0, epochs[0], 1)
        for batch in loader:
            assert (loader.epoch, batch.tolist()) == (1, epochs[1][0])
            break
        assert loader.epoch == 2
        older = iter(loader)
        assert lists(next(older) for _ in range(4)) == epochs[2]
        assert lists(loader) == epochs[3]
        with pytest.raises(sl.LoaderError, match="superseded"):
            next(older)


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch(epochs, workers):
    with shuffled(num_workers=workers) as loader:
        for epoch in (4, 4, 5, 0):
            loader.set_epoch(epoch)
            assert (loader.epoch, lists(loader)) == (epoch, epochs[epoch])
        running = iter(loader)
        next(running)
        loader.set_epoch(2)
        assert lists(running) == epochs[1][1:]
        next(running := iter(loader))
        loader.set_epoch(2)
        with pytest.raises(sl.LoaderError, match="set_epoch"):
            next(running)
        assert lists(loader) == epochs[2]


def test_an_error_waits_for_its_own_epoch(tmp_path):
    def fails_the_second_time():
        if (tmp_path / "ran").exists():
            raise KeyError("again")
        (tmp_path / "ran").touch()
        yield from range(3)

    with sl.Loader(fails_the_second_time, num_workers=1) as loader:
        assert [info.last for _, info in loader.with_info()] == [False, False, True]
        with pytest.raises(KeyError, match="again"):
            list(loader)


def test_batches_are_cut_across_chunks_and_files_and_wrap_around(tmp_path):
    for name, values in (("a", range(3)), ("b", []), ("c", range(3, 5))):
        with sl.ChunkWriter(tmp_path / f"{name}.msgpack", chunk_bytes=16) as writer:
            for value in values:
                writer.write(value)
    with inline(tmp_path, batch_size=4, batches_per_epoch=2) as loader:
        assert (lists(loader), lists(loader)) == ([[0, 1, 2, 3], [4, 0, 1, 2]], [[3, 4, 0, 1], [2, 3, 4, 0]])


def test_an_epoch_of_three_samples_marks_every_third_batch_as_last():
    with inline(count_to(2), batch_size=1, samples_per_epoch=3) as loader:
        seen = [(batch.item(), info.last) for _ in range(3) for batch, info in loader.with_info()]
    assert seen == [(i % 2, i % 3 == 2) for i in range(9)]


@pytest.mark.parametrize(("samples", "steps"), [(10, [3, 2, 3, 2]), (8, [2, 2, 2, 2]), (1, [1, 1, 1, 1])])
def test_an_epoch_in_samples_ends_at_the_next_multiple_and_is_never_empty(samples, steps):
    with inline(range(7), batch_size=4, samples_per_epoch=samples) as loader:
        assert [(len(loader), sum(1 for _ in loader)) for _ in steps] == [(each, each) for each in steps]


def test_each_pass_of_a_repeating_source_is_whole_and_shuffled_anew():
    passes = np.reshape(flat(batches(range(10), batch_size=3, shuffle=True, batches_per_epoch=10)), (3, 10))
    assert (np.sort(passes) == np.arange(10)).all() and len(np.unique(passes, axis=0)) == 3


@pytest.mark.parametrize(
    "options", [{"last_batch": "roll"}, {"batches_per_epoch": 2}, {"samples_per_epoch": 6}]
)
def test_one_stream_goes_on_after_a_break_and_starts_anew_after_a_jump(options):
    with inline(count_to(7), batch_size=3, **options) as loader:
        assert lists(next(iter(loader)) for _ in range(4)) == [[0, 1, 2], [3, 4, 5], [6, 0, 1], [2, 3, 4]]
        loader.set_epoch(4)
        assert next(iter(loader)).tolist() == [5, 6, 0]
        loader.set_epoch(9)
        assert (loader.epoch, lists(loader)) == (9, [[0, 1, 2], [3, 4, 5]])


@pytest.mark.parametrize("partition", [None, sl.Partition(1, 2, even=False), (1, 2)])
@pytest.mark.parametrize("taken", range(4))
def test_len_is_exact_in_a_rolling_stream(partition, taken):
    with inline(range(7), batch_size=2, last_batch="roll", partition=partition) as loader:
        loader.set_epoch(1)
        for _ in range(5):
            list(zip(range(taken), loader, strict=False))
            assert len(loader) == sum(1 for _ in loader) > 0


@pytest.mark.parametrize("source", [[], count_to(0), count_to(5).filter(lambda _: False)])
def test_repeating_nothing_is_an_error_and_not_a_spin(source):
    for options in ({"batches_per_epoch": 2}, {"samples_per_epoch": 2, "shuffle": True, "num_workers": 1}):
        with pytest.raises(sl.ConfigError, match=r"empty.*filter"):
            batches(source, batch_size=2, **options)
    with inline(source, batch_size=2) as loader, pytest.raises(sl.ConfigError, match=r"empty.*filter"):
        next(loader.forever())


def test_forever_says_when_every_batch_is_dropped():
    with (
        inline([1], batch_size=2, last_batch="drop") as loader,
        pytest.raises(sl.ConfigError, match='"drop"'),
    ):
        next(loader.forever())
