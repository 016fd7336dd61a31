import pickle
import random
from random import random as bound_random

import numpy as np
import pytest
from numpy.random import random_sample as bound_numpy

import shmloader as sl

pytestmark = pytest.mark.usefixtures("nothing_left")


class Augment:
    """Draws from every kind of generator that a function can reach."""

    def __init__(self):
        self.held = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
        self.held.append(np.random.Generator(np.random.Philox(0)))
        enclosed, default = np.random.default_rng(0), random.Random(0)
        self.others = [lambda: enclosed.random(), lambda rng=default: rng.random(), bound_random, bound_numpy]

    def __call__(self, _=None):
        generators = [sl.rng(), sl.rng().spawn(1)[0], random, np.random, *self.held]
        return np.array([*(each.random() for each in generators), *(draw() for draw in self.others)])


def sources():
    augment = Augment()
    in_generator = sl.from_generator(lambda shard: (augment() for _ in range(30)), 4)
    return sl.mix([in_generator, sl.from_sequence(range(120)).map(augment)])


def draws(source, epochs=2, workers=0, **options):
    with sl.Loader(source, batch_size=8, num_workers=workers, **options) as loader:
        return np.concatenate([batch for _ in range(epochs) for batch in loader])


def test_draws_differ_by_sample_shard_epoch_rank_and_seed():
    ranks = [draws(sources(), partition=sl.Partition(rank, 2, even=False)) for rank in range(2)]
    everything = np.concatenate([*ranks, draws(sources(), seed=1)])
    assert everything.shape == (960, 12) and len(np.unique(everything)) == everything.size
    assert abs(everything.mean(0) - 0.5).max() < 0.05
    assert abs(np.corrcoef(everything.T) - np.eye(12)).max() < 0.15


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_draws_repeat_at_any_worker_count(workers):
    options = {"shuffle": 50, "map_batch": lambda batch: batch + np.random.random() + sl.rng().random()}
    np.testing.assert_array_equal(draws(sources(), 2, workers, **options), draws(sources(), **options))


def test_a_function_that_seldom_draws_repeats_too():
    source = sl.from_sequence(range(6000)).map(lambda i: random.random() if i % 997 == 500 else 0.0)
    inline = draws(source)
    np.testing.assert_array_equal(draws(source, workers=2), inline)
    assert len(np.unique(inline)) == 13


@pytest.mark.parametrize("getter", ["getstate", "get_state"])
def test_a_function_that_puts_the_state_back_is_seeded_too(getter):
    def draw(_):
        module = random if getter == "getstate" else np.random
        state, value = getattr(module, getter)(), module.random()
        getattr(module, getter.replace("get", "set"))(state)
        return value

    before, source = (random.getstate, np.random.get_state), sl.from_sequence(range(2000)).map(draw)
    inline = draws(source, 1)
    np.testing.assert_array_equal(draws(source, 1, workers=2), inline)
    assert len(np.unique(inline)) == 2000
    assert (random.getstate, np.random.get_state) == before


def test_each_reuse_is_augmented_anew():
    options = {"shuffle": True, "reuse": 3, "map_batch": lambda batch: np.random.random(len(batch))}
    assert len(np.unique(draws(np.arange(16), **options))) == 96


def test_generators_at_the_top_of_modules(scripts):
    scripts.write("noise.py", "import random\nRNG = random.Random(0)\ndef noise(): return RNG.random()")
    scripts.write(
        "augment.py",
        """
        from noise import noise

        RNG, TABLE = np.random.default_rng(0), {"flip": np.random.RandomState(0)}

        class Crop:
            __slots__ = ("own",)
            rng = np.random.default_rng()

        CROP = Crop()
        CROP.own = np.random.default_rng(0)

        def augment(_):
            return [RNG.random(), TABLE["flip"].rand(), Crop.rng.random(), CROP.own.random(), noise()]
        """,
    )
    scripts.run("""
        from augment import RNG as SHARED, augment

        RNG = np.random.default_rng()

        def draws(**options):
            source = sl.from_sequence(range(50)).map(lambda i: [*augment(i), RNG.random(), SHARED.random()])
            with sl.Loader(source, batch_size=50, **options) as loader:
                return np.array([*loader, *loader])

        inline = draws(num_workers=0)
        assert len(np.unique(inline)) == 700
        assert (draws(num_workers=2) == inline).all()
        assert (draws(num_workers=2, start_method="fork") == inline).all()
    """)


def test_a_generator_that_seeds_itself_again_keeps_its_spare_normal():
    def read():
        for _ in range(100):
            np.random.seed(0)
            yield from (np.random.normal() for _ in range(2))

    with sl.Loader(read, num_workers=0) as loader:
        assert list(loader) == list(read())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_that_seeds_itself_sees_what_it_would_alone(workers):
    def read(shard):
        random.seed(shard)
        np.random.seed(shard)
        for _ in range(400):
            yield random.gauss(), np.random.normal()

    alone = [
        sample for turn in zip(*(list(read(shard)) for shard in range(3)), strict=True) for sample in turn
    ]
    source = sl.from_generator(read, 3).map(lambda sample: np.array(sample) + 0 * np.random.random())
    np.testing.assert_array_equal(draws(source, 1, workers, prefetch_samples=30), alone)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_callers_random_state_is_untouched(workers):
    augment = Augment()

    def state():
        return pickle.dumps([random.getstate(), np.random.get_state(), augment.held])

    before = state()
    with sl.Loader(
        sl.from_generator(lambda: map(augment, range(40))).map(augment), num_workers=workers
    ) as loader:
        assert all(state() == before for _ in loader)
    assert state() == before


def test_seeds_and_epochs_do_not_trade_places():
    orders = np.concatenate([draws(np.arange(64), seed=seed, shuffle=True) for seed in (0, 1)])
    assert len(np.unique(orders.reshape(4, 64), axis=0)) == 4


def test_rng_works_outside_a_loader():
    draws(sources(), 1)
    assert sl.rng().random() != sl.rng().random()
