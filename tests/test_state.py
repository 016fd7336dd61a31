import json
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support.reading import Calls, count_to, in_shards, inline, lists

import shmloader as sl

SOURCES = {
    "arrays": lambda _: np.arange(14),
    "sequence": lambda _: sl.from_sequence(range(14)).map(lambda x: x + sl.rng().random()),
    "sampler": lambda _: sl.from_sequence(range(9), sampler=[3, 3, 8, 0, 1, 5, 2, 2, 7]),
    "generator": lambda _: count_to(12),
    "shards": lambda _: in_shards(5, 0, 2, 7, interleave=2).filter(lambda x: x != 3),
    "batched": lambda _: sl.from_generator(lambda: np.arange(15).reshape(3, 5), batched=True),
    "flat_map": lambda _: count_to(6).flat_map(range),
    "chunks": lambda folder: sl.write_chunks(range(14), folder, chunk_bytes=32) and folder,
    "mix": lambda _: sl.mix([count_to(8), range(50, 56)]),
    "weighted": lambda _: sl.mix([count_to(7), range(50, 70)], [1, 1], stop="first"),
}
OPTIONS = {
    "plain": {},
    "shuffled": {"shuffle": 6, "last_batch": "drop"},
    "rolled": {"shuffle": True, "last_batch": "roll", "buckets": sl.Buckets(int, edges=[4, 9])},
    "repeated": {"shuffle": 5, "reuse": 2, "samples_per_epoch": 10},
}


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def until_epoch(end, loader):
    """The loop that users write. It gives each batch with its epoch, and fails on an empty epoch."""
    for epoch in range(loader.epoch, end):
        loader.set_epoch(epoch)
        batch = None
        for batch in loader:
            yield epoch, batch.tolist()
        assert batch is not None


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("kind", SOURCES)
def test_resume_after_every_batch_and_then_again(kind, options, tmp_path):
    source = SOURCES[kind](tmp_path)

    def resumed(state=None):
        loader = inline(source, batch_size=4, **OPTIONS[options])
        if state:
            loader.load_state_dict(through_json(state))
        return loader

    with resumed() as loader:
        expected, states = [], [(0, loader.state_dict())]
        for epoch in range(2):
            for batch in loader:
                expected.append((epoch, batch.tolist()))
                states.append((len(expected), loader.state_dict()))
            states.append((len(expected), loader.state_dict()))
    for taken, state in states:
        with resumed(resumed(state).state_dict()) as first:
            seen = list(islice(until_epoch(2, first), 1))
            with resumed(first.state_dict()) as second:
                assert seen + list(until_epoch(2, second)) == expected[taken:]


def test_a_state_saved_with_workers_even_after_closing_resumes_with_any_number():
    options = {
        "source": in_shards(40, 9, 31).map(lambda x: x + np.random.rand()),
        "batch_size": 4,
        "shuffle": 16,
    }
    with inline(**options) as loader:
        expected = list(until_epoch(2, loader))
    seen, state = [], None
    for workers, steps in ((2, 7), (1, 13), (3, 20)):
        with inline(num_workers=workers, prefetch_batches=workers, **options) as loader:
            if state:
                loader.load_state_dict(state)
            seen += islice(until_epoch(2, loader), steps)
        state = through_json(loader.state_dict())
    assert seen == expected


def test_loading_ends_the_loop_in_progress():
    with inline(range(5)) as loader:
        next(epoch := iter(loader))
        state = loader.state_dict()
        next(epoch)
        loader.load_state_dict(state)
        with pytest.raises(sl.LoaderError, match="load_state_dict"):
            next(epoch)
        assert (len(loader), list(loader)) == (5, [1, 2, 3, 4])


@pytest.mark.parametrize("source", [range(3), count_to(3)])
def test_set_epoch_means_the_same_whether_or_not_the_end_was_known_on_saving(source):
    with inline(source, prefetch_samples=0, prefetch_batches=1) as saving, inline(source) as loading:
        list(islice(saving, 3))
        saving.close()
        loading.load_state_dict(saving.state_dict())
        loading.set_epoch(0)
        assert [info.epoch for _, info in loading.with_info()] == [0, 0, 0]


def state_after(steps, source, **options):
    with inline(source, **options) as loader:
        list(islice(loader, steps))
        return through_json(loader.state_dict())


def test_a_generator_replays_only_its_open_shards_and_without_map(tmp_path):
    reads, maps = Calls(tmp_path / "reads"), Calls(tmp_path / "maps")
    shards = sl.from_generator(lambda i: map(reads, range(500 * i, 500 * i + 500)), 8, interleave=2)
    options = {"source": shards.map(maps), "batch_size": 10, "prefetch_samples": 10, "prefetch_batches": 1}
    state = state_after(280, **options)
    reads.clear()
    maps.clear()
    with sl.Loader(num_workers=2, **options) as loader:
        loader.load_state_dict(state)
        assert next(iter(loader))[:2].tolist() == [2400, 2900]
    assert {i // 500 for i in reads.read()} == {4, 5}
    assert len(maps.read()) <= 50 and min(maps.read()) == 2400


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("buckets", [None, sl.Buckets(lambda i: i % 7, count=3, ratio=1)])
def test_resuming_costs_about_one_window_and_the_state_is_small(tmp_path, stored, buckets):
    maps = Calls(tmp_path / "maps")
    sl.write_chunks(range(3000), tmp_path / "data", chunk_bytes=256)
    source = sl.from_chunks(tmp_path / "data") if stored else sl.from_sequence(range(3000))
    options = {"source": source.map(maps), "batch_size": 10, "shuffle": 100, "buckets": buckets}
    state = state_after(150, **options)
    maps.clear()
    with inline(**options) as loader:
        loader.load_state_dict(state)
        next(iter(loader))
    assert len(maps.read()) <= 220 and len(json.dumps(state)) < 1500


def test_moved_data_resumes_and_changed_data_does_not(tmp_path):
    def sources(folder):
        paths = sorted(folder.glob("*.txt"))
        return [
            sl.from_chunks(folder / "chunks"),
            sl.from_generator(lambda path: map(int, path.read_text()), paths),
            sl.from_sequence(list(map(str, paths))).map(lambda path: int(Path(path).read_text())),
        ]

    old, new = tmp_path / "old", tmp_path / "new"
    sl.write_chunks(range(4), old / "chunks")
    for name in ("12", "34"):
        (old / f"{name}.txt").write_text(name)
    states = [state_after(1, source) for source in sources(old)]
    shutil.copytree(old, new, copy_function=shutil.copy)
    shutil.rmtree(old)
    for source, state, rest in zip(sources(new), states, ([1, 2, 3], [3, 2, 4], [34]), strict=True):
        with inline(source) as loader:
            loader.load_state_dict(state)
            assert list(loader) == rest

    sl.write_chunks(range(1, 5), new / "chunks", overwrite=True)
    (new / "12.txt").write_text("92")
    for source, state in zip(sources(new)[:2], states, strict=False):
        with inline(source) as loader, pytest.raises(sl.ConfigError, match="other data"):
            loader.load_state_dict(state)
            list(loader)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 3}, "batch_size was 2 and is now 3"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"shuffle": 1}, "shuffle was True and is now 1"),
        ({"reuse": 2}, "reuse was 1 and is now 2"),
        ({"last_batch": "drop"}, "last_batch was 'keep' and is now 'drop'"),
        ({"buckets": sl.Buckets(abs)}, "buckets was None"),
        ({"pad": 0}, "pad for all fields was None"),
        ({"partition": (0, 2)}, "world_size was 1 and is now 2"),
        ({"batches_per_epoch": 2}, "batches_per_epoch was None and is now 2"),
        ({"source": np.arange(9)}, "samples was 8 and is now 9"),
        ({"source": np.arange(8)[::-1]}, "source's content was"),
        ({"source": count_to(8)}, "options: source's kind was 'arrays' and is now 'generator'. Restore"),
        (
            {"source": sl.from_arrays(np.arange(8)).filter(bool)},
            r"functions was None and is now \['filter'\]",
        ),
        ({"ordered": False}, "ordered=False"),
    ],
)
def test_a_refusal_names_the_difference(change, message):
    options = {"source": np.arange(8), "batch_size": 2, "shuffle": True}
    with pytest.raises(sl.ConfigError, match=message):
        inline(**options | change).load_state_dict(state_after(1, **options))


def test_a_damaged_or_newer_state_is_refused():
    state = state_after(1, range(3))
    for bad, message in (
        (json.dumps(state), "the dict that state_dict returned"),
        ({"loader": state}, "the dict that state_dict returned"),
        (state | {"version": 2}, "version 2.*Upgrade"),
        ({"version": 1}, "damaged"),
        (state | {"epoch": "1"}, "damaged.*epoch"),
    ):
        with pytest.raises(sl.ConfigError, match=message):
            inline(range(3)).load_state_dict(bad)


def test_skip_errors_can_be_turned_on_to_get_past_a_bad_sample():
    source = sl.from_sequence([1, 2, 0, 4]).map(lambda x: 4 // x)
    with inline(source) as failing, inline(source, skip_errors=1) as skipping:
        with pytest.raises(ZeroDivisionError):
            list(failing)
        skipping.load_state_dict(failing.state_dict())
        assert list(skipping) == [1]


def test_without_replay_a_resume_starts_the_shards_afresh():
    source = in_shards(2, 2, replay=False)
    with inline(source) as loader:
        loader.load_state_dict(state_after(3, source))
        assert list(loader) == [0, 100, 1, 101]


def test_a_sampler_that_gives_another_order_is_refused():
    with inline(sl.from_sequence(range(3), sampler=[2, 1, 0])) as loader:
        loader.load_state_dict(state_after(1, sl.from_sequence(range(3), sampler=[0, 1, 2])))
        with pytest.raises(sl.ConfigError, match="other indices"):
            list(loader)


FIXTURES = Path(__file__).parent / "fixtures"
VERSION_1 = {
    "arrays": lambda: inline(np.arange(20), batch_size=3, shuffle=True, seed=5, partition=(1, 2)),
    "shards": lambda: inline(in_shards(9, 4, 7, interleave=2).map(abs), batch_size=3, shuffle=8),
    "chunks": lambda: inline(
        sl.from_chunks(FIXTURES / "chunks-v1.msgpack").map(lambda row: len(row["tokens"])),
        batch_size=1,
        shuffle=True,
    ),
    "mix": lambda: inline(
        sl.mix([count_to(9), range(20, 30)], [2, 1], stop="never"),
        batch_size=3,
        shuffle=7,
        reuse=2,
        buckets=sl.Buckets(abs, edges=[5, 9]),
        batches_per_epoch=5,
    ),
}


@pytest.mark.parametrize("name", VERSION_1)
def test_a_state_of_format_version_1_resumes(name):
    """The fixture is never made anew: users' checkpoints are like it."""
    saved = json.loads((FIXTURES / "states-v1.json").read_text())[name]
    with VERSION_1[name]() as loader:
        loader.load_state_dict(saved["state"])
        assert [lists(loader), lists(loader)] == saved["epochs"]


def test_a_shard_that_failed_and_was_skipped_does_not_fail_again_after_a_resume():
    def read(shard):
        for i in range(12):
            if (shard, i) == (0, 3):
                raise OSError("unreadable")
            yield 100 * shard + i

    options = {"batch_size": 1, "skip_errors": 1, "num_workers": 0}
    with sl.Loader(sl.from_generator(read, 3), **options) as loader:
        pairs = [(batch.tolist(), loader.state_dict()) for batch in loader]
    for taken, (_, state) in enumerate(pairs[:-1], 1):
        with sl.Loader(sl.from_generator(read, 3), **options) as loader:
            loader.load_state_dict(state)
            assert [batch.tolist() for batch in loader] == [batch for batch, _ in pairs[taken:]]
