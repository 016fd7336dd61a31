"""Files with flax's arrays, and the arrays and tensors of frameworks in files of ours."""

import jax.numpy as jnp
import numpy as np
import torch
from chunks.support import exact, read, run_python, write, write_records
from flax import serialization

from shmloader.chunks import ChunkWriter
from shmloader.columns.tensors import to_tensor


def test_what_flax_writes_comes_back_equal_and_can_be_kept(tmp_path):
    records = [
        {
            "x": np.full((2, i), i, np.float16),
            "jax": jnp.arange(3, dtype=jnp.bfloat16) + i,
            "nested": {"scalar": np.int8(i), "complex": 1 + 2j, "list": [np.array(True)], "text": "a"},
        }
        for i in range(3)
    ]
    expected = [record | {"jax": np.asarray(record["jax"])} for record in records]
    path = write_records(tmp_path / "a", records, serialization.msgpack_serialize)
    assert exact(read(path)) == exact(expected)
    for samples in (records, expected):
        assert exact(read(write(tmp_path / "b", samples))) == exact(expected)
    code = "print(ChunkSet(sys.argv[1]).read(0).samples()[0]['jax'].dtype, 'jax' in sys.modules)"
    assert run_python(code, path).stdout == "bfloat16 False\n"


def test_an_array_that_flax_cut_into_pieces_is_whole_again(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 64)
    x = np.arange(300).reshape(100, 3)
    path = write_records(tmp_path / "a", [{"x": x}], serialization.to_bytes)
    assert b"chunked" in path.read_bytes()
    assert exact(read(path, layout="columns")) == exact([{"x": row} for row in x])


def test_tensors_come_back_as_arrays_that_remember_their_dtype(tmp_path):
    x = torch.arange(6).reshape(3, 2)
    with ChunkWriter(tmp_path / "a") as writer:
        writer.write({"x": x[0], "half": x[0].bfloat16()})
        writer.write_batch({"x": x[1:], "half": x[1:].bfloat16()})
    samples = read(tmp_path / "a")
    assert exact([sample["x"] for sample in samples]) == exact(list(x.numpy()))
    assert [to_tensor(sample["half"]).dtype for sample in samples] == [torch.bfloat16] * 3
    code = "print(ChunkSet(sys.argv[1]).read(0).samples()[0]['half'], 'torch' in sys.modules)"
    assert run_python(code, tmp_path / "a").stdout == "[0. 1.] False\n"
