import numpy as np
import pytest

from shmloader.columns.column import Column


@pytest.mark.parametrize("row_bytes", [8, 250, 5000, 20_000])
@pytest.mark.parametrize("aligned", [True, False])
def test_rows_gather_into_the_memory_that_they_lie_in(row_bytes, aligned):
    rng, count = np.random.default_rng(row_bytes), 700_000 // row_bytes
    ring = rng.integers(256, size=3 * count * row_bytes + 1, dtype=np.uint8)
    lines = rng.permutation(np.r_[:count, 2 * count : 3 * count])[:count]
    starts = lines * row_bytes + (not aligned)
    expected = ring[starts[:, None] + np.arange(row_bytes)].ravel()

    places = (lines, row_bytes) if aligned else (starts, 1)
    out = ring[count * row_bytes + (not aligned) :][: count * row_bytes]
    Column(np.dtype(np.uint8), count, (row_bytes,), ring, *places).copy_to(out)
    assert np.array_equal(out, expected)
