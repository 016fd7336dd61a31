"""JaxLoader in one process, which conftest.py gives four devices."""

from collections import namedtuple
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import shmloader as sl
from shmloader.jax import JaxLoader

Pair = namedtuple("Pair", "x y")
TABLE = np.arange(80, dtype=np.float32).reshape(20, 4)


def epoch_of(source, **options):
    with JaxLoader(source, **{"num_workers": 0} | options) as loader:
        return list(loader)


def over_devices(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec(*spec))


@pytest.mark.parametrize("x64", [False, True])
def test_values_narrow_as_jax_narrows_them(x64):
    kinds = ["bool", "int8", "uint16", "int64", "uint64", "float16", "float64", "complex128", ">i8"]
    arrays = {kind: (np.arange(6) * 1.1).astype(kind) for kind in kinds}
    arrays["bfloat16"] = np.arange(12).reshape(6, 2).astype(jnp.bfloat16)
    with jax.enable_x64(x64):
        [batch] = epoch_of(arrays, batch_size=6, num_workers=1)
        for kind, array in arrays.items():
            expected = jnp.asarray(array.astype(array.dtype.newbyteorder("=")))
            assert isinstance(batch[kind], jax.Array)
            assert (batch[kind].dtype, batch[kind].tolist()) == (expected.dtype, expected.tolist())


@pytest.mark.parametrize("value", [np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32)])
def test_an_integer_that_does_not_fit_raises_in_its_own_batch(value):
    ids, batches = np.array([0, 2**31 - 1, 2, value], value.dtype), []
    with (
        JaxLoader({"user": {"id": ids}}, batch_size=1, num_workers=1) as loader,
        pytest.raises(sl.SampleError, match=rf"'user.id' holds {value}.*jax_enable_x64"),
    ):
        batches += loader
    assert [batch["user"]["id"].item() for batch in batches] == [0, 2**31 - 1, 2]
    with jax.enable_x64(True):
        assert epoch_of(ids, batch_size=4)[0].tolist() == ids.tolist()


def test_the_structure_stays_and_what_jax_has_no_kind_for_passes():
    samples = [Pair([1] * n, {"name": "a", "day": np.datetime64("2020"), "t": jnp.ones(2)}) for n in (1, 2)]
    [batch] = epoch_of(samples, batch_size=2, pad=sl.Ragged)
    assert type(batch) is Pair
    assert all(isinstance(row, jax.Array) for row in [*batch.x, batch.y["t"]])
    assert batch.y["name"] == ["a", "a"]
    assert batch.y["day"].dtype == "M8[Y]"


@pytest.mark.parametrize("options", [{}, {"collate": torch.stack}], ids=["stacked", "collated"])
def test_torch_samples_keep_their_dtype(options):
    [batch] = epoch_of([torch.full((2,), 1.5).bfloat16()] * 2, batch_size=2, **options)
    assert (batch.dtype, batch.tolist()) == (jnp.bfloat16, [[1.5, 1.5]] * 2)


def test_arrays_are_views_of_shared_memory_and_stay_right_when_kept():
    def read():
        return (np.full(50_000, i, np.float32) for i in range(400))

    kept = epoch_of(read, batch_size=4, memory="32MiB", num_workers=2)
    assert np.concatenate([np.asarray(batch)[:, -1] for batch in kept]).tolist() == list(range(400))
    rings = [
        line.split()[0].split("-")
        for line in Path("/proc/self/maps").read_text().splitlines()
        if "memfd:" in line
    ]
    assert any(int(start, 16) <= kept[0].unsafe_buffer_pointer() < int(end, 16) for start, end in rings)


def test_a_sharding_divides_every_field():
    sharding = over_devices("data")
    batches = epoch_of((TABLE, np.arange(20)), batch_size=8, sharding=sharding)
    assert {array.sharding for batch in batches for array in batch} == {sharding}
    assert [shard.data.tolist() for shard in batches[1][1].addressable_shards] == [
        [8, 9],
        [10, 11],
        [12, 13],
        [14, 15],
    ]
    assert (np.concatenate([x for x, _ in batches]) == TABLE).all()


def test_fields_can_have_shardings_of_their_own_and_scalars_are_copied_to_all():
    device, columns = jax.devices()[2], over_devices(None, "data")
    arrays = {"a": TABLE, "b": (TABLE, TABLE), "c": TABLE}
    [batch] = epoch_of(arrays, batch_size=20, sharding={"a": columns, "b": (device, over_devices())})
    assert (batch["a"].sharding, batch["b"][0].devices()) == (columns, {device})
    assert batch["b"][1].sharding == over_devices()
    assert isinstance(batch["c"], jax.Array)
    [total] = epoch_of(TABLE, batch_size=20, map_batch=np.sum, sharding=over_devices("data"))
    assert (total.item(), len(total.devices())) == (TABLE.sum(), 4)


def test_mistakes_name_the_remedy():
    with pytest.raises(sl.ConfigError, match=r"'x' has shape \(2, 4\).*last_batch"):
        epoch_of({"x": TABLE[:18]}, batch_size=8, sharding=over_devices("data"))
    assert len(epoch_of(TABLE[:18], batch_size=8, sharding=over_devices("data"), last_batch="fill")) == 3
    with pytest.raises(sl.ConfigError, match="mirror the batch"):
        epoch_of({"x": TABLE}, batch_size=4, sharding={"y": over_devices()})
    with pytest.raises(sl.ConfigError, match="NamedSharding"):
        JaxLoader(TABLE, sharding=PartitionSpec("data"))
