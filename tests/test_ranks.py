import time
from collections import Counter

import numpy as np
import pytest
from support.reading import batches, count_to, flat, in_shards, inline, lists

import shmloader as sl

LENGTHS = np.random.default_rng(0).integers(1, 40, 61)
SAMPLES = [{"id": i, "x": np.ones(length)} for i, length in enumerate(LENGTHS)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven")
    for start, end in ((0, 47), (47, 47), (47, 50), (50, 61)):
        with sl.ChunkWriter(folder / f"{start}-{end}.msgpack", chunk_bytes=1024) as writer:
            for sample in SAMPLES[start:end]:
                writer.write(sample)
    return folder


def ids_by_rank(source, epoch=0, seeds=(0, 1, 2), **options):
    runs = []
    for rank, seed in enumerate(seeds):
        with inline(source, partition=(rank, len(seeds)), seed=seed, **options) as loader:
            loader.set_epoch(epoch)
            steps = len(loader)
            runs.append([(batch["id"][: info.size].tolist()) for batch, info in loader.with_info()])
            assert len(runs[-1]) == steps
    return runs


@pytest.mark.parametrize("shuffle", [False, True, 8])
@pytest.mark.parametrize(
    "rule",
    [None, {}, {"max_tokens": 90}, {"ratio": 1, "count": 3}],
    ids=["plain", "sorted", "budget", "fixed"],
)
@pytest.mark.parametrize("stored", [False, True])
def test_ranks_with_their_own_seeds_take_equal_steps_and_each_sample_once(files, stored, rule, shuffle):
    buckets = None if rule is None else sl.Buckets("x", lengths=None if stored else LENGTHS, **rule)
    runs = ids_by_rank(files if stored else SAMPLES, batch_size=5, pad=0, shuffle=shuffle, buckets=buckets)
    assert len({len(run) for run in runs}) == 1 and all(batch for run in runs for batch in run)
    assert sorted(flat(map(flat, runs))) == list(range(61))


def test_a_rank_that_would_be_short_cuts_smaller_batches():
    runs = [lists(batches(range(9), batch_size=4, partition=(rank, 2))) for rank in range(2)]
    assert runs == [[[0, 2, 4, 6], [8]], [[1, 3], [5, 7]]]


def test_shares_depend_on_the_epoch_and_never_on_the_seed(files):
    def shares(source, **options):
        return [set(flat(run)) for run in ids_by_rank(source, batch_size=5, pad=0, shuffle=True, **options)]

    for source in (files, SAMPLES):
        assert shares(source) == shares(source, seeds=(7, 8, 9)) != shares(source, epoch=1)


@pytest.mark.parametrize("options", [{"batch_size": 1}, {}])
def test_where_equal_steps_cannot_work_opening_names_the_choices(options):
    with (
        pytest.raises(sl.ConfigError, match=r'"drop".*"fill".*even=False'),
        inline(range(3), partition=(0, 2), **options),
    ):
        pass

    def sizes(last_batch, even=True):
        ranks = [sl.Partition(rank, 2, even) for rank in range(2)]
        loaders = [inline(range(3), partition=rank, last_batch=last_batch, **options) for rank in ranks]
        return [[info.size for _, info in loader.with_info()] for loader in loaders]

    assert (sizes("drop"), sizes("fill")) == ([[1], [1]], [[1, 1], [1, 0]])
    assert sizes("keep", even=False) == [[1, 1], [1]]


def test_a_short_batch_as_an_error_stops_every_rank():
    for rank in range(2):
        assert len(batches(range(8), batch_size=4, last_batch="error", partition=(rank, 2))) == 1
        with pytest.raises(sl.ConfigError, match='last_batch="error"'):
            batches(range(9), batch_size=4, last_batch="error", partition=(rank, 2))


def test_unordered_work_keeps_token_budgets_in_step():
    source = sl.from_sequence(SAMPLES).map(
        lambda sample: time.sleep(0.01 * (sample["id"] % 5 == 0)) or sample
    )
    options = {"buckets": sl.Buckets("x", max_tokens=90, lengths=LENGTHS), "shuffle": 6, "reuse": 2}
    runs = ids_by_rank(source, seeds=(0, 1), ordered=False, num_workers=2, **options)
    assert len(runs[0]) == len(runs[1]) and Counter(flat(map(flat, runs))) == dict.fromkeys(range(61), 2)


def test_ranks_follow_a_sampler_whose_length_changes():
    indices = []
    source = sl.from_sequence(range(9), sampler=indices)
    loaders = [inline(source, batch_size=2, partition=(rank, 2)) for rank in range(2)]
    for indices[:] in ([0, 1], range(9), [2, 3]):
        first, second = (lists(iter(loader)) for loader in loaders)
        assert len(first) == len(second) and sorted(flat(first + second)) == indices


def test_rolling_ranks_keep_in_step_and_lose_nothing():
    loaders = [inline(range(7), batch_size=2, last_batch="roll", partition=(rank, 3)) for rank in range(3)]
    epochs = [[lists(loader) for loader in loaders] for _ in range(6)]
    assert all(len(set(map(len, epoch))) == 1 for epoch in epochs)
    assert Counter(i for epoch in epochs for run in epoch for i in flat(run)) == dict.fromkeys(range(7), 6)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (in_shards(9, 3), {}),
        (sl.from_sequence(range(9)).filter(bool), {}),
        (sl.from_sequence(range(9)).flat_map(range), {}),
        (range(9), {"skip_errors": 1}),
        (range(9), {"reuse": sl.WhenStarved()}),
        (range(9), {"buckets": sl.Buckets(abs, max_tokens=9)}),
    ],
)
def test_an_unknown_count_asks_for_batches_per_epoch_or_uneven_steps(source, options):
    options = {"batch_size": 2, **options}
    with pytest.raises(sl.ConfigError, match=r"batches_per_epoch.*even=False"):
        batches(source, partition=(0, 2), **options)
    assert [len(batches(source, partition=(r, 2), batches_per_epoch=7, **options)) for r in range(2)] == [
        7,
        7,
    ]
    uneven = [flat(batches(source, partition=sl.Partition(r, 2, even=False), **options)) for r in range(2)]
    assert sorted(flat(uneven)) == sorted(batches(source))


def test_epochs_in_samples_cannot_keep_token_budgets_in_step():
    with pytest.raises(sl.ConfigError, match=r"samples_per_epoch.*batches_per_epoch"):
        batches(SAMPLES, partition=(0, 2), samples_per_epoch=9, buckets=sl.Buckets("x", max_tokens=90))


def test_fewer_shards_than_ranks():
    with pytest.raises(sl.ConfigError, match=r"1 for 2 ranks.*shards"):
        batches(count_to(9), partition=(0, 2), batches_per_epoch=1)


@pytest.mark.parametrize("last_batch", ["keep", "roll"])
@pytest.mark.parametrize("even", [True, False])
def test_any_ranks_state_resumes_every_rank(files, last_batch, even):
    def open_rank(rank):
        options = {"batch_size": 5, "pad": 0, "shuffle": 16, "last_batch": last_batch}
        return inline(files, partition=sl.Partition(rank, 3, even), seed=rank, **options)

    def ids(loader, steps):
        return [batch["id"].tolist() for _, batch in zip(range(steps), loader.forever(), strict=False)]

    expected = ids(open_rank(1), 15)
    for steps in range(8):
        with open_rank(2) as saving, open_rank(1) as loading:
            ids(saving, steps)
            loading.load_state_dict(saving.state_dict())
            assert ids(loading, 7) == expected[steps : steps + 7]


def test_with_an_unknown_count_each_rank_loads_its_own_state():
    first, second = (inline(in_shards(9, 3), partition=(rank, 2), batches_per_epoch=5) for rank in range(2))
    with pytest.raises(sl.ConfigError, match=r"rank 0's.*rank 1.*its own"):
        second.load_state_dict(first.state_dict())


def test_under_a_launcher(monkeypatch):
    assert batches(range(4), partition="auto") == [0, 1, 2, 3]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sl.ConfigError, match="RANK is not set"):
        batches(range(4), partition="auto")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(sl.ConfigError, match=r'"auto".*\(0, 1\)'):
        batches(range(4))
    assert batches(range(4), partition="auto") == [1, 3]
    assert batches(range(5), partition=sl.Partition(even=False)) == [1, 3]
    assert batches(range(4), partition=(0, 1)) == [0, 1, 2, 3]
