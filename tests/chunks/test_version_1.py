"""Every release must read the files in tests/fixtures. Never write them again."""

from pathlib import Path

import msgpack
import numpy as np
import pytest
from chunks.support import exact, read

from shmloader.chunks import ChunkSet

FIXTURES = Path(__file__).parent.parent / "fixtures"

SAMPLES = [
    *(
        {
            "tokens": np.arange(i, dtype=np.int32),
            "pair": (np.full((2, 2), i, ">f2"), np.datetime64(i, "s")),
            "python": {"int": i, "float": i / 2, "bool": i > 1, "complex": 1j * i, 7: None},
            "lists": {"ints": [i] * i, "floats": [0.5]},
            "text": "é" * i,
            b"bytes": bytes(i),
            "struct": np.ones(1, [("a", "u1"), ("b", "<f4", (2,))]),
            "value": [(1, "a"), np.arange(2), np.int8(i), 1j, 1 << 70, {1: None}, msgpack.ExtType(9, b"x")],
        }
        for i in range(4)
    ),
    {"tokens": np.arange(4200, dtype=np.int32) % 7},
]


@pytest.mark.parametrize("name", ["chunks-v1.msgpack", "chunks-v1-zstd.msgpack"])
def test_a_file_of_version_1_opens(name):
    assert exact(read(FIXTURES / name)) == exact(SAMPLES)
    assert ChunkSet(FIXTURES / name).lengths(["tokens"]).tolist() == [0, 1, 2, 3, 4200]


def test_its_fingerprint_stays_so_that_saved_states_still_resume():
    assert ChunkSet(FIXTURES / "chunks-v1.msgpack").fingerprint() == "5da4b603ae6c989d4dac1063690f90c1"
