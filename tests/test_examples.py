"""The example that needs no framework. The others are run in frameworks/test_examples.py."""

from support.launching import run_example


def test_a_wrapped_generator_gives_every_sample_and_a_model_learns_from_it():
    lines = run_example("wrap_generator.py").splitlines()
    assert [line.partition(",")[0] for line in lines] == [f"epoch {n}: 4000 samples" for n in range(3)]
    assert lines[-1].endswith("[2.0, -1.0, 0.5]")
