"""Bad options are named with their remedy, and all other pairs work."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from support.reading import batches, count_to

import shmloader as sl


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("drop_last", 'last_batch="drop"'),
        ("collate_fn", "use collate"),
        ("sampler", "from_sequence"),
        ("pin_memory", "TorchLoader"),
        ("prefetch_factor", "prefetch_batches"),
        ("worker_count", "use num_workers"),
        ("batchify_fn", "use collate"),
        ("batchsize", "mean batch_size"),
        ("workers", "mean num_workers"),
        ("zzz", "it has batch_size, "),
    ],
)
def test_an_unknown_option_is_answered_with_ours(name, advice):
    with pytest.raises(sl.ConfigError, match=f"'{name}'.*{advice}") as caught:
        sl.Loader([1], **{name: 1})
    assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("partition", [2, (2, 2), (0, 0), (-1, 2), "ddp"]),
        ("reuse", [0, 1.5, True, sl.WhenStarved]),
        ("shuffle", [-1, "yes", 0.5]),
        ("seed", [None, -1, 0.5]),
        ("buckets", ["x", [10, 20]]),
        ("batch_size", [0, 2.0, True, "2"]),
        ("last_batch", ["discard", True]),
        ("pad", [[0], {"x": None}, True, sl.Pad]),
        ("collate", [1]),
        ("map_batch", [[abs]]),
        ("batches_per_epoch", [0]),
        ("samples_per_epoch", [1e3]),
        ("num_workers", [-1, None, "all"]),
        ("prefetch_samples", [-1]),
        ("prefetch_batches", [0.5]),
        ("memory", [0, "lots", "2 GiBs"]),
        ("timeout", [0, -1, "5s", np.nan]),
        ("skip_errors", [True, -1]),
        ("ordered", ["no"]),
        ("start_method", ["forkserver"]),
    ],
)
def test_a_bad_value_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(sl.ConfigError, match=name):
            sl.Loader([1], **{"batch_size": 2, name: value})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.Loader([1], 32), r"by name.*batch_size=32"),
        (lambda: sl.Pad(multiple=0), "multiple"),
        (lambda: sl.Pad(side="both"), "'left'"),
        (lambda: sl.Pad(mask=True), "the key to add"),
        (lambda: sl.WhenStarved(limit=0), "limit"),
        (lambda: sl.Timeout(task=0), "None means no limit"),
        (lambda: sl.Loader([1]).set_epoch(-1), "epoch"),
    ],
)
def test_other_mistakes(make, message):
    with pytest.raises(sl.ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reuse": 2}, "shuffle=True"),
        ({"batches_per_epoch": 1, "samples_per_epoch": 1}, "one of them"),
        ({"batch_size": 2, "collate": list, "pad": 0}, "Pad inside it"),
        ({"buckets": sl.Buckets("x")}, "pass batch_size"),
        ({"pad": 0}, "pass batch_size"),
        ({"collate": list}, "pass batch_size"),
        ({"batch_size": 8, "reuse": sl.WhenStarved(buffer=4)}, "larger"),
        ({"batch_size": 2, "buckets": sl.Buckets("x", lengths=[1])}, "leave `lengths` out"),
    ],
)
def test_pairs_without_meaning(options, message):
    with pytest.raises(sl.ConfigError, match=message):
        sl.Loader(count_to(1), **options)


def test_numpy_values_and_large_ones_will_do():
    options = {"batch_size": np.int64(2), "shuffle": np.True_, "seed": 2**80, "memory": "0.5 GB"}
    assert sorted(np.concatenate(batches(range(5), **options))) == list(range(5))
    assert len(batches(count_to(5), batch_size=10**9, shuffle=10**12)) == 1


SAMPLES = [{"id": i, "x": [1] * 3} for i in range(24)]
CHOICES = [
    {"partition": sl.Partition(0, 1, even=False)},
    {"reuse": 2, "shuffle": True},
    {"reuse": sl.WhenStarved()},
    {"shuffle": 5},
    *({"buckets": sl.Buckets("x", **rule)} for rule in ({}, {"ratio": 1}, {"max_tokens": 12})),
    *({"last_batch": mode} for mode in ("drop", "fill", "roll", "error")),
    {"pad": sl.Pad(to=3, mask="mask")},
    {"collate": lambda samples: {"id": np.array([sample["id"] for sample in samples])}},
    {"map_batch": dict},
    {"samples_per_epoch": 24},
    {"prefetch_samples": 0, "prefetch_batches": 0},
    {"memory": "64KiB"},
    {"timeout": sl.Timeout(60, 60, 60)},
    {"skip_errors": 1},
    {"ordered": False},
]


@pytest.mark.parametrize("source", [SAMPLES, lambda: SAMPLES], ids=["sequence", "generator"])
def test_every_other_pair_gives_every_sample(source):
    for one, other in combinations(CHOICES, 2):
        options = {"batch_size": 4, **one, **other}
        if {"pad", "collate"} <= options.keys():
            continue
        print(options)
        cut = batches(source, **options)
        seen = Counter(i for batch in cut for i in batch["id"].tolist())
        if "samples_per_epoch" in options:
            assert 24 <= seen.total() < 28
        elif "max_tokens=12" in repr(options) or "last_batch" not in options:
            assert seen == dict.fromkeys(range(24), 2 if options.get("reuse") == 2 else 1)
        else:
            assert len(seen) == 24 and {len(batch["id"]) for batch in cut} == {4}
