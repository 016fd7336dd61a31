"""Workers start safely whatever the user's module does with a framework as it is imported."""

from importlib.util import find_spec

import pytest


def needs(framework):
    return pytest.mark.skipif(find_spec(framework) is None, reason=f"{framework} is not installed")


@needs("jax")
def test_a_module_that_runs_jax_as_it_is_imported(scripts):
    scripts.write(
        "model.py", "import jax.numpy as jnp\nONES = jnp.ones(4) * 1\nf = lambda i: int(ONES.sum() * i)"
    )
    scripts.run("""
        import model

        source = sl.from_sequence(range(5)).map(lambda i: model.f(i))
        assert list(sl.Loader(source, num_workers=1, timeout=50)) == [0, 4, 8, 12, 16]
    """)


@needs("torch")
def test_a_module_that_runs_threaded_torch_and_draws_from_it(scripts):
    scripts.write(
        "model.py",
        """
        import torch

        torch.set_num_threads(4)
        ONES, RNG = torch.ones(1 << 20).exp().log(), torch.Generator().manual_seed(0)

        def augment(_):
            assert ONES.mul(2).sum() > 0
            return torch.cat([torch.rand(1, dtype=float), torch.rand(1, dtype=float, generator=RNG)])
        """,
    )
    scripts.run("""
        import model, torch

        def draws(workers):
            source = sl.from_sequence(range(20)).map(model.augment)
            with sl.Loader(source, batch_size=20, num_workers=workers, timeout=50) as loader:
                return np.array([*loader, *loader])

        before = torch.get_rng_state()
        inline = draws(0)
        assert len(np.unique(inline)) == 80 and (draws(1) == inline).all()
        assert torch.equal(torch.get_rng_state(), before)
    """)


@needs("torch")
def test_torch_is_seeded_though_it_is_imported_inside_the_function(scripts):
    scripts.run("""
        def read(shard):
            import torch

            yield from torch.rand(5, dtype=float).tolist()

        first, second = (list(sl.Loader(sl.from_generator(read, 2), num_workers=n)) for n in (1, 0))
        assert first == second and len(set(first)) == 10
    """)


@needs("torch")
def test_a_generator_that_imports_torch_after_some_samples_gives_each_once(scripts):
    scripts.run("""
        def read(shard):
            for i in range(200):
                if (shard, i) == (40, 3):
                    import torch
                yield 200 * shard + i

        loader = sl.Loader(sl.from_generator(read, 48, interleave=4), num_workers=2, timeout=50)
        assert sorted(loader) == list(range(9600))
    """)
