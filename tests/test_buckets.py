import numpy as np
import pytest
from support.reading import batches, flat, inline

import shmloader as sl

LENGTHS = np.random.RandomState(100).randint(1, 100, 1000)
EDGES = list(range(18, 100, 9))
COUNTS = [177, 86, 86, 91, 97, 91, 92, 82, 102, 96]


def rows(lengths):
    return [{"id": i, "x": np.ones(length, "i2")} for i, length in enumerate(lengths)]


def lengths_in(cut):
    return [batch["x"].sum(axis=1).tolist() for batch in cut]


def wasted(cut):
    return 1 - sum(batch["x"].sum() for batch in cut) / sum(batch["x"].size for batch in cut)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("ratio", "sizes", "steps"), [(0, [8] * 10, 130), (0.5, [22, 14, 11] + [8] * 7, 109)]
)
def test_gluonnlps_published_table(ratio, sizes, steps, shuffle):
    options = {"scheme": "constant", "ratio": ratio}
    plan = sl.Buckets("x", **options).plan(LENGTHS, 8)
    assert (plan.edges, plan.counts, plan.batch_sizes, plan.batch_count) == (EDGES, COUNTS, sizes, steps)
    assert f"{steps} batches" in str(plan) and str(plan).splitlines()[2].split() == [
        "18",
        "177",
        str(sizes[0]),
    ]

    samples = rows(LENGTHS)
    for source, lengths in ((samples, LENGTHS), (lambda: samples, None)):
        cut = batches(
            source, batch_size=8, shuffle=shuffle, buckets=sl.Buckets("x", lengths=lengths, **options)
        )
        by_bucket = [[] for _ in EDGES]
        for each in lengths_in(cut):
            (bucket,) = set(np.searchsorted(EDGES, each))
            by_bucket[bucket].append(len(each))
        assert (len(cut), list(map(sum, by_bucket)), list(map(max, by_bucket))) == (steps, COUNTS, sizes)
        assert shuffle or wasted(cut) == pytest.approx(plan.padding)


def test_the_default_buckets_waste_under_two_percent():
    plan = sl.Buckets("x").plan(LENGTHS, 8)
    cut = batches(rows(LENGTHS), batch_size=8, shuffle=True, buckets=sl.Buckets("x"))
    assert wasted(cut) == pytest.approx(plan.padding) and plan.padding < 0.02 and plan.edges is None
    assert len(cut) == plan.batch_count == 125 and sorted(flat(b["id"] for b in cut)) == list(range(1000))
    assert abs(np.corrcoef([batch["x"].shape[1] for batch in cut], range(125))[0, 1]) < 0.3


@pytest.mark.parametrize(
    ("scheme", "lengths", "edges"),
    [
        ("constant", range(1, 101), [25, 50, 75, 100]),
        ("linear", range(1, 101), [12, 32, 61, 100]),
        ("exponential", range(1, 101), [22, 46, 72, 100]),
        ("constant", [1, 2, 100], [25, 100]),
        ("linear", [5, 5], [5]),
        ("exponential", [], []),
    ],
)
def test_schemes(scheme, lengths, edges):
    assert sl.Buckets("x", scheme=scheme, count=4).plan(lengths, 2).edges == edges


def test_sorted_buckets_set_the_remainder_aside():
    cut = batches(rows([5, 9, 1, 7, 2]), batch_size=2, buckets=sl.Buckets("x"))
    assert lengths_in(cut) == [[1, 5], [7, 9], [2]]


def test_edges_are_inclusive_and_a_longer_sample_is_never_lost():
    buckets, lengths = sl.Buckets("x", edges=[2, 4]), [2, 3, 50, 0, 4, 1]
    assert lengths_in(batches(rows(lengths), batch_size=2, buckets=buckets)) == [[2, 0], [3, 4], [1], [50]]
    assert buckets.plan(lengths, 2).counts == [3, 2, 1]


def test_a_buckets_leftovers_wait_at_most_one_window():
    lengths = np.r_[9, np.ones(99, int)]
    cut = batches(lambda: rows(lengths), batch_size=4, shuffle=12, buckets=sl.Buckets("x", edges=[1, 9]))
    assert flat(lengths_in(cut)).index(9) < 24 and {len(batch["x"]) for batch in cut} == {4}


@pytest.mark.parametrize("pad", [None, sl.Pad(multiple=16)])
@pytest.mark.parametrize("batch_size", [None, 6])
@pytest.mark.parametrize("edges", [None, [10, 50]])
def test_max_tokens_is_a_hard_limit_and_no_batch_counts_as_short(pad, batch_size, edges):
    lengths = np.r_[LENGTHS[:200], 0, 500]
    buckets = sl.Buckets("x", max_tokens=200, edges=edges, lengths=lengths)
    options = {"batch_size": batch_size, "pad": pad, "shuffle": 64, "last_batch": "drop"}
    with inline(rows(lengths), buckets=buckets, **options) as loader:
        steps, cut = len(loader), list(loader)
    assert len(cut) == steps and sorted(flat(batch["id"] for batch in cut)) == list(range(202))
    assert [batch["id"].tolist() for batch in cut if batch["x"].size > 200] == [[201]]
    assert batch_size is None or max(len(batch["x"]) for batch in cut) == batch_size


def test_of_several_fields_the_longest_counts_and_all_are_padded():
    samples = [([1] * a, [1] * b) for a, b in ((1, 9), (2, 1), (8, 1), (1, 3))]
    short, long = batches(samples, batch_size=2, buckets=sl.Buckets((0, 1)), pad={1: -1})
    assert (short[0].tolist(), short[1].tolist()) == ([[1, 1], [1, 0]], [[1, -1, -1], [1, 1, 1]])
    assert (long[0].shape, long[1].shape) == ((2, 8), (2, 9))


def test_a_budget_holds_for_each_fields_own_multiple():
    pad = {0: sl.Pad(multiple=8), 1: sl.Pad(multiple=5)}
    cut = batches([([1] * 16, [1] * 16)] * 9, buckets=sl.Buckets((0, 1), max_tokens=48), pad=pad)
    assert max(field.size for batch in cut for field in batch) <= 48


def test_a_function_measures_samples_of_any_kind():
    words = sl.from_sequence(["ccc", "a", "dddd", "bb"])
    assert batches(words, batch_size=2, buckets=sl.Buckets(len)) == [["a", "bb"], ["ccc", "dddd"]]
    (padded,) = batches([[1, 2], [3]], batch_size=2, buckets=sl.Buckets(len))
    assert padded.tolist() == [[3, 0], [1, 2]]


def test_chunk_files_know_their_lengths(tmp_path):
    sl.write_chunks(rows(LENGTHS), tmp_path, chunk_bytes=4096)
    with inline(tmp_path, shuffle=300, buckets=sl.Buckets("x", max_tokens=500)) as loader:
        assert all(len(loader) == sum(1 for _ in loader) for _ in range(2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.Buckets(None), "a field, a tuple of fields or a function"),
        (lambda: sl.Buckets("x", edges=[4, 2]), "rising order"),
        (lambda: sl.Buckets("x", edges=[4], scheme="sorted"), "for fixed buckets"),
        (lambda: sl.Buckets("x", scheme="log"), "'linear'"),
        (lambda: sl.Buckets("x", lengths=[0.5]), "integers"),
        (lambda: sl.Buckets("x").plan([1]), "batch_size"),
        (lambda: batches(rows([1]), batch_size=1, buckets=sl.Buckets("z")), "'z'.*'x'"),
        (lambda: batches(rows([1]), batch_size=1, buckets=sl.Buckets("id")), "'id'"),
        (lambda: batches(rows([1]), batch_size=1, buckets=sl.Buckets(str)), "length must be an integer"),
        (lambda: inline(rows([1]), batch_size=1, buckets=sl.Buckets("x", lengths=[1, 2])), "2 lengths for 1"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(sl.LoaderError, match=message):
        make()
