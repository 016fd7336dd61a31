from collections import namedtuple

import numpy as np
import pytest
from chunks.support import exact, read, write, write_records

from shmloader.chunks import ChunkSet
from shmloader.errors import ChunkError, ConfigError

SAMPLES = [{"id": i, "meta": {"name": str(i), "tags": [i, i]}, "text": "t"} for i in range(5)]


@pytest.mark.parametrize("save", [write, write_records])
@pytest.mark.parametrize("odd", [[], [{"meta": {"more": 1, "name": "5"}, "id": 5}]])
def test_fields_by_key_and_dotted_path(tmp_path, save, odd):
    path = save(tmp_path / "a", SAMPLES + odd)
    expected = [{"id": i, "meta": {"name": str(i)}} for i in range(5 + len(odd))]
    assert read(path, fields=["meta.name", "id"]) == expected
    assert read(path, fields="meta") == [{"meta": sample["meta"]} for sample in SAMPLES + odd]


@pytest.mark.parametrize("save", [write, write_records])
def test_a_field_that_a_sample_lacks_is_named_with_those_it_has(tmp_path, save):
    with pytest.raises(ConfigError, match=r"'label'.*'meta\.tags'"):
        ChunkSet(save(tmp_path / "a", SAMPLES), fields=["id", "label"])
    with pytest.raises(ConfigError, match="'text'"):
        read(save(tmp_path / "b", [*SAMPLES, {"id": 5}]), fields=["text"])


def test_tuples_keep_the_chosen_positions(tmp_path):
    assert read(write(tmp_path / "a", [(1, "b", {"c": 3, "d": 4})]), fields=[0, "2.d"]) == [(1, {"d": 4})]
    [row] = read(write(tmp_path / "a", [namedtuple("T", "a b c")(1, 2, 3)]), fields=["c", 0])
    assert (row, row._fields) == ((1, 3), ("a", "c"))


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_other_columns_are_not_read(tmp_path, compression):
    rng = np.random.default_rng(0)
    samples = [{"id": i, "noise": rng.bytes(1000), "x": np.ones(i)} for i in range(20)]
    path = write(tmp_path / "a", samples, compression=compression)
    with open(path, "r+b") as file:
        file.seek(10000)
        file.write(b"damage")
    assert exact(read(path, fields=["x", "id"])) == exact([{"id": i, "x": np.ones(i)} for i in range(20)])
    assert ChunkSet(path, fields=["id"]).nbytes.tolist() == [160]
    assert ChunkSet(path, fields=["x"]).lengths(["x"]).tolist() == list(range(20))
    with pytest.raises(ChunkError):
        read(path)
