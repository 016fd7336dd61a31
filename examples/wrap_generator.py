"""Run an existing generator on several cores, and get shuffled batches. It needs only NumPy.

python examples/wrap_generator.py
"""

import tempfile
from pathlib import Path

import numpy as np

import shmloader as sl

TRUE_WEIGHTS = np.array([2.0, -1.0, 0.5])


def write_files(folder):
    """Stand-ins for your data: eight CSV files of three inputs and a target."""
    rng = np.random.default_rng(0)
    for number in range(8):
        inputs = rng.normal(size=(500, 3))
        np.savetxt(folder / f"part-{number}.csv", np.c_[inputs, inputs @ TRUE_WEIGHTS], delimiter=",")
    return sorted(folder.iterdir())


def read(path):
    """The generator, as it was before there was a loader."""
    with open(path) as file:
        for line in file:
            *inputs, target = map(float, line.split(","))
            yield inputs, target


with tempfile.TemporaryDirectory() as folder:
    source = sl.from_generator(read, shards=write_files(Path(folder)))
    weights = np.zeros(3)
    with sl.Loader(source, batch_size=64, shuffle=True) as loader:
        for epoch in range(3):
            samples = 0
            for inputs, targets in loader:
                weights -= 0.1 * inputs.T @ (inputs @ weights - targets) / len(inputs)
                samples += len(inputs)
            print(f"epoch {epoch}: {samples} samples, weights {weights.round(2).tolist()}")
