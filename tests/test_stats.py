import itertools
import json
import os
import time
from itertools import islice

import numpy as np
import pytest

import shmloader as sl


def slow(sample):
    time.sleep(0.01)
    return sample


def quick(sample):
    return sample


def spin(sample):
    until = time.process_time() + 0.005
    while time.process_time() < until:
        pass
    return sample


def slow_batch(batch):
    time.sleep(0.04)
    return batch


def slow_samples(shard=0):
    return map(slow, itertools.count())


class SlowItems:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return slow(index)


class SlowSampler:
    def __iter__(self):
        return map(slow, range(16))


NUMBERS = sl.from_sequence(range(100_000))


@pytest.fixture
def one_core(monkeypatch):
    """As many local ranks as cores."""
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(len(os.sched_getaffinity(0))))


def stats_after(source, batches=12, step=0.0, **options):
    with sl.Loader(source, **{"batch_size": 4, "num_workers": 2, **options}) as loader:
        for _ in islice(loader.forever(), batches):
            time.sleep(step)
        return loader.stats()


CASES = {
    "one generator": (sl.from_generator(slow_samples).map(quick), {}, "generator(slow_samples)", "`shards`"),
    "few shards": (
        sl.from_generator(slow_samples, 2),
        {"num_workers": 3},
        "generator(slow_samples)",
        "more `shards`",
    ),
    "few open": (
        sl.from_generator(slow_samples, 9, interleave=2),
        {},
        "generator(slow_samples)",
        "`interleave`",
    ),
    "many shards": (
        sl.from_generator(slow_samples, 8),
        {},
        "generator(slow_samples)",
        "`num_workers` to about 8",
    ),
    "live iterator": (slow_samples(), {}, "generator", "live iterator"),
    "second map": (NUMBERS.map(quick).map(slow).filter(bool), {}, "map(slow)", "Raise `num_workers`"),
    "inline": (NUMBERS.map(slow), {"num_workers": 0}, "map(slow)", "Set `num_workers`"),
    "filter": (
        sl.from_generator(itertools.count).map(quick).filter(slow),
        {},
        "filter(slow)",
        "Raise `num_workers`",
    ),
    "dataset": (sl.from_sequence(SlowItems()).map(quick), {}, "SlowItems.__getitem__", "Raise `num_workers`"),
    "sampler": (sl.from_sequence(range(10**6), sampler=SlowSampler()), {}, "sampler", "`sampler`"),
    "in a mix": (
        sl.mix([NUMBERS.map(quick), NUMBERS.map(slow)]),
        {},
        "map(slow) of source 1",
        "`num_workers`",
    ),
    "collate": (NUMBERS, {"collate": slow_batch, "map_batch": quick}, "collate(slow_batch)", "`num_workers`"),
    "map_batch": (
        NUMBERS,
        {"collate": quick, "map_batch": slow_batch},
        "map_batch(slow_batch)",
        "`num_workers`",
    ),
    "short queues": (
        NUMBERS.map(slow),
        {"num_workers": 8, "batch_size": 1, "prefetch_samples": 0, "batches": 40},
        "map(slow)",
        "`prefetch_samples`",
    ),
    "known lengths": (
        sl.from_sequence(np.ones((500, 3))).map(slow),
        {"buckets": sl.Buckets(len, lengths=[3] * 500)},
        "map(slow)",
        "`num_workers`",
    ),
    "caller": (NUMBERS.map(quick), {"step": 0.05}, "the caller", "cannot help"),
    "caller of slow work": (
        NUMBERS.map(slow),
        {"step": 0.08, "num_workers": 4},
        "the caller",
        "`num_workers=1`",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_report_names_the_bottleneck_and_no_other(case):
    source, options, name, remedy = CASES[case]
    stats = stats_after(source, **options)
    assert stats.bottleneck.name == name, stats
    assert remedy in stats.bottleneck.remedy
    assert stats.bottleneck.more_workers_help == ("cannot help" not in stats.bottleneck.remedy)
    verdict = str(stats).partition("\n\n")[0]
    assert verdict.startswith(f"Bottleneck: {name}. ")
    assert not [stage.name for stage in stats.stages if stage.name != name and stage.name in verdict]


def test_decoding_as_the_bottleneck(tmp_path):
    rows = np.random.default_rng(0).integers(0, 16, (64, 1 << 16), np.uint8)
    sl.write_chunks(({"x": row} for row in rows), tmp_path / "data", compression="zstd")
    stats = stats_after(
        sl.from_chunks(tmp_path / "data").map(lambda sample: sample["x"][0]), 100, batch_size=32
    )
    assert stats.bottleneck.kind == "decoding", stats


def test_assembly_as_the_bottleneck():
    source = sl.from_generator(lambda: itertools.cycle([np.ones(1), np.ones(2)]))
    stats = stats_after(source, 60, batch_size=32, pad=sl.Pad(to=1 << 15))
    assert stats.bottleneck.kind == "assembly", stats
    assert stats.padding > 0.99


def test_busy_cores_are_not_mistaken_for_waiting(one_core):
    crowded = stats_after(NUMBERS.map(spin), 30, num_workers=8)
    assert (crowded.bottleneck.name, crowded.bottleneck.more_workers_help) == ("map(spin)", False)
    assert "core is busy" in crowded.bottleneck.remedy
    assert stats_after(NUMBERS.map(spin), 40, num_workers="auto").workers == 1


def test_workers_added_after_the_shards_opened_are_said_not_to_help():
    with sl.Loader(sl.from_generator(slow_samples, 4), batch_size=4, num_workers=1) as loader:
        batches = iter(loader)
        list(islice(batches, 4))
        loader.num_workers = 2
        while loader.stats().is_starting:
            next(batches)
        assert "Open the loader with `num_workers=4`" in loader.stats().bottleneck.remedy


def test_a_pause_after_the_epoch_is_not_blamed_on_the_caller():
    with sl.Loader(
        sl.from_sequence(range(40)).map(slow), batch_size=4, shuffle=True, num_workers=2
    ) as loader:
        list(loader)
        time.sleep(0.6)
        assert loader.stats().bottleneck.name == "map(slow)"
    assert loader.stats().bottleneck.name == "map(slow)"


@pytest.mark.parametrize(
    ("source", "lanes"), [(NUMBERS.map(slow), 1), (sl.from_generator(slow_samples, 12), 12)]
)
def test_auto_passes_the_core_count_for_work_that_waits_and_no_batch_changes(source, lanes, one_core):
    with sl.Loader(source, batch_size=6) as loader:
        seen, deadline = [], time.monotonic() + 30
        for batch in loader:
            seen += batch.tolist()
            if loader.num_workers >= 4 and len(seen) > 100:
                break
            assert time.monotonic() < deadline
    assert seen == [i // lanes for i in range(len(seen))]


def test_the_counters():
    def fails_on_three(sample):
        return np.ones(1 + sample % 2) * (1 / (sample - 3))

    source = sl.mix([sl.from_sequence(range(31)).map(fails_on_three), sl.from_arrays(np.ones((10, 2)))])
    options = {"batch_size": 8, "shuffle": 16, "reuse": 2, "pad": 0, "skip_errors": 1, "memory": "8MiB"}
    with sl.Loader(source, num_workers=2, prefetch_batches=3, prefetch_samples=5, **options) as loader:
        list(loader)
        stats = loader.stats()
    assert (stats.samples, stats.batches, stats.skipped, stats.reuse, stats.restarts) == (80, 10, 1, 2, 0)
    assert (stats.workers, stats.window, stats.batch_queue.limit, stats.sample_queue.limit) == (2, 16, 3, 5)
    assert 0 < stats.memory <= stats.memory_limit == 8 << 20
    assert 0.1 < stats.padding < 0.3
    assert [drawn.samples >= least for drawn, least in zip(stats.mixed, (30, 10), strict=True)] == [True] * 2
    assert next(stage for stage in stats.stages if stage.kind == "map").samples >= 30
    assert json.loads(json.dumps(stats.as_dict()))["batch_queue"]["limit"] == 3
    for words in ("80 samples in 10 batches", "from_arrays", "16 samples", "0 restarts", "skipped  1", "2x"):
        assert words in str(stats)


def test_before_the_first_batch_nothing_is_blamed_and_nothing_starts():
    loader = sl.Loader(NUMBERS)
    assert loader.stats().bottleneck is None
    assert "Take some batches" in str(loader.stats())
    assert loader.stats().workers == 0


def test_it_says_why_workers_start_fresh(tmp_path, monkeypatch):
    (tmp_path / "opens_a_file.py").write_text("file = open(__file__)\ndef same(sample):\n    return sample\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("opens_a_file")
    with module.file:
        (note,) = stats_after(NUMBERS.map(module.same), 1, num_workers=1).notes
    assert "starts fresh" in note and "opens_a_file.py" in note
