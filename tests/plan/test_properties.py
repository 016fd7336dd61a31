"""Random combinations of all options, against a serial model and under random schedules."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest
from support.cases import ids_of, plain, random_case
from support.simulation import simulated

import shmloader as sl

EPOCHS = 3


def epochs_of(loader):
    """Each batch with its info, up to the end of the last epoch."""
    while loader.epoch < EPOCHS:
        yield from loader.with_info()


def summary(batch, info):
    return plain(batch), replace(info, lengths=plain(info.lengths))


def reference(case, **options):
    with case.loader(num_workers=0, **options) as loader:
        return list(epochs_of(loader))


def check_against_model(case, batches):
    options = case.options
    by_epoch = [
        [ids_of(*pair, case) for pair in batches if pair[1].epoch == epoch] for epoch in range(EPOCHS)
    ]
    for epoch, each in enumerate(by_epoch):
        infos = [info for _, info in batches if info.epoch == epoch]
        assert [(info.index, info.last) for info in infos] == [
            (i, i == len(each) - 1) for i in range(len(each))
        ]
        assert len(each) == options.get("batches_per_epoch", len(each))
    if case.ids is None:
        return
    expected, size = case.ids * options.get("reuse", 1), options["batch_size"] or 1
    is_in_order = not options["shuffle"] and "buckets" not in options
    has_budget = "buckets" in options and options["buckets"].max_tokens
    is_one_stream = (
        options.keys() & {"batches_per_epoch", "samples_per_epoch"} or options.get("last_batch") == "roll"
    )
    if is_one_stream:
        seen = [number for each in by_epoch for batch in each for number in batch]
        assert not is_in_order or seen == (expected * len(seen))[: len(seen)]
        assert "buckets" in options or all(len(batch) == size for each in by_epoch for batch in each)
    elif is_in_order:
        cut = [expected[start : start + size] for start in range(0, len(expected), size)]
        assert (
            by_epoch
            == [[batch for batch in cut if len(batch) == size or options.get("last_batch") != "drop"]]
            * EPOCHS
        )
    elif "stop='first'" not in repr(case.source):
        for each in by_epoch:
            seen = Counter(number for batch in each for number in batch)
            assert (
                seen <= Counter(expected)
                if options.get("last_batch") == "drop" and not has_budget
                else seen == Counter(expected)
            )


def queue_sizes(draw):
    return {
        "prefetch_samples": draw.choice([None, 0, 1, 7, 500]),
        "prefetch_batches": draw.choice([None, 1, 2, 50]),
    }


def smallest_memory(case):
    """The least `memory` that is not refused."""
    memory = 64
    while True:
        try:
            reference(case, memory=memory)
            return memory
        except sl.ConfigError as error:
            assert "memory=" in str(error)
            memory *= 2


def disturbed_run(case, draw, total, **options):
    """All batches, with a resize and a resume in a new loader at random ones."""
    seen, state = [], None
    for stop in [*sorted(draw.randint(0, total) for _ in range(2)), total + 1]:
        with case.loader(num_workers=draw.choice([1, 2, 5]), **queue_sizes(draw), **options) as loader:
            if state:
                loader.load_state_dict(json.loads(state))
            batches = epochs_of(loader)
            while len(seen) < stop and (pair := next(batches, None)):
                seen.append(pair)
                if draw.random() < 0.1:
                    loader.num_workers = draw.randint(1, 5)
            state = json.dumps(loader.state_dict())
    return seen


@pytest.mark.parametrize("group", range(8))
def test_any_schedule_gives_the_batches_of_the_serial_model(group, tmp_path):
    for seed in range(20 * group, 20 * group + 20):
        print("seed", seed)
        case, draw = random_case(seed, tmp_path), random.Random(seed)
        expected = reference(case)
        check_against_model(case, expected)
        for memory in (None, smallest_memory(case) if seed % 3 == 0 else None):
            with simulated(draw.random(), crash_rate=0.03):
                seen = disturbed_run(case, draw, len(expected), memory=memory)
            # Compared only now, so that a slot that was reused too early would show.
            assert [summary(*pair) for pair in seen] == [summary(*pair) for pair in expected]


@pytest.mark.parametrize("seed", range(1000, 1008))
def test_real_workers_give_the_batches_of_the_serial_model(seed, tmp_path):
    case, draw = random_case(seed, tmp_path), random.Random(seed)
    expected = reference(case)
    check_against_model(case, expected)
    for workers in (1, 2, 5):
        with case.loader(num_workers=workers, **queue_sizes(draw)) as loader:
            assert [summary(*pair) for pair in epochs_of(loader)] == [summary(*pair) for pair in expected]
    assert [summary(*pair) for pair in disturbed_run(case, draw, len(expected))] == [
        summary(*pair) for pair in expected
    ]


@pytest.mark.parametrize("group", range(3))
def test_len_is_exact_wherever_it_is_given(group, tmp_path):
    known = 0
    for seed in range(2000 + 50 * group, 2050 + 50 * group):
        print("seed", seed)
        with random_case(seed, tmp_path).loader(num_workers=0) as loader:
            for _ in range(EPOCHS):
                try:
                    count = len(loader)
                except TypeError:
                    break
                assert count == sum(1 for _ in loader)
                known += 1
    assert known > 30


@pytest.mark.parametrize("group", range(2))
def test_ranks_take_equal_steps_and_resume_from_any_state(group, tmp_path):
    checked = 0
    for seed in range(3000 + 160 * group, 3160 + 160 * group):
        print("seed", seed)
        case, draw = random_case(seed, tmp_path), random.Random(seed)
        ranks = [{"partition": (rank, 3), "seed": rank} for rank in range(3)]
        try:
            runs = [reference(case, **rank) for rank in ranks]
        except sl.ConfigError:
            continue
        if not runs[0] or "samples_per_epoch" in case.options:
            continue
        checked += 1
        assert len({tuple(info.epoch for _, info in run) for run in runs}) == 1
        whole = (
            case.options.get("last_batch", "keep") in ("keep", "fill")
            and "batches_per_epoch" not in case.options
        )
        if whole and "stop='first'" not in repr(case.source):
            seen = Counter(
                n for run in runs for pair in run if pair[1].epoch == 1 for n in ids_of(*pair, case)
            )
            assert seen == Counter(case.ids * case.options.get("reuse", 1))
        stop = draw.randint(1, len(runs[0]))
        with case.loader(num_workers=0, **ranks[0]) as first, case.loader(num_workers=0, **ranks[2]) as last:
            batches = epochs_of(first)
            [next(batches) for _ in range(stop)]
            try:
                last.load_state_dict(first.state_dict())
            except sl.ConfigError as error:
                assert "its own" in str(error) and "batches_per_epoch" in case.options
                continue
            assert [summary(*pair) for pair in epochs_of(last)] == [summary(*pair) for pair in runs[2][stop:]]
    assert checked > 10


@pytest.mark.parametrize("kind", ["sequence", "shards"])
def test_every_state_resumes_exactly_around_skipped_failures(kind):
    def fragile(number):
        return 1 // (number % 7 != 6) * number

    def read(shard):
        return map(fragile, range(shard, 24, 3))

    source = sl.from_sequence(range(24)).map(fragile) if kind == "sequence" else sl.from_generator(read, 3)
    options = {"batch_size": 1, "skip_errors": 3}
    for seed in range(6):
        with simulated(seed), sl.Loader(source, num_workers=2, **options) as loader:
            pairs = [(batch.tolist(), loader.state_dict()) for batch in loader]
        for taken, (_, state) in enumerate(pairs[:-1], 1):
            with sl.Loader(source, num_workers=0, **options) as loader:
                loader.load_state_dict(state)
                assert [batch.tolist() for batch in loader] == [batch for batch, _ in pairs[taken:]]
