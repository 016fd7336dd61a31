"""A loader of JAX arrays."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from shmloader.arrays import Array
from shmloader.columns import tensors
from shmloader.columns.tree import describe, open_container, walk
from shmloader.errors import ConfigError, SampleError
from shmloader.handover import Courier, DeviceLoader, Transfer, replace_leaves, with_fields
from shmloader.options import Pad
from shmloader.recipe import Recipe, Setup

__all__ = ["JaxLoader"]


class JaxLoader(DeviceLoader):
    """A `Loader` whose batches hold JAX arrays.

    Without JAX's 64-bit mode values narrow as JAX narrows them, and an integer that does not fit raises.

    Args:
        source: What a `Loader` takes.
        sharding: A `Sharding` or a device for all fields, or a dict or tuple of them that mirrors the batch.
            Where it spans processes, each one's batch becomes its part of one global array.
        options: Those of `Loader`. `batch_size` counts this process's rows.
    """

    def __init__(self, source: Any, *, sharding: Any = None, **options: Any) -> None:
        super().__init__(source, **options)
        self.sharding = sharding
        self._courier = _Courier(sharding, self._cursor.recipe)


class _Courier(Courier):
    def __init__(self, sharding: Any, recipe: Recipe) -> None:
        targets = jax.tree.leaves(sharding)
        for target in targets:
            if not isinstance(target, Sharding | jax.Device):
                raise ConfigError(
                    "sharding must be a jax.sharding.Sharding such as NamedSharding(mesh, spec), a device, "
                    f"or a dict or tuple of these, not {target!r:.80}"
                )
        self._sharding, self._world_size = sharding, 1
        if any(map(_spans_processes, targets)):  # then JAX has started, and the rank is settled
            setup = recipe.setup()
            _require_equal_shapes(setup)
            self._world_size = setup.settings.shape.world_size

    def _send(self, batch: Any) -> Transfer:
        placed = self._place(batch, batch, self._sharding)  # JAX copies to an accelerator in the background
        return lambda: placed

    def _place(self, batch: Any, value: Any, target: Any) -> Any:
        if not isinstance(target, Mapping | tuple | list):
            return replace_leaves(partial(self._put, batch, target), value)
        fields = (open_container(value) or (None, {}))[1]
        if not isinstance(target, Mapping) and len(target) == len(fields):
            target = dict(zip(fields, target, strict=True))
        if not isinstance(target, Mapping) or target.keys() - fields.keys():
            raise ConfigError(f"sharding must mirror the batch, whose fields are {list(fields)}: {target!r}")
        return with_fields(
            value, {key: self._place(batch, item, target.get(key)) for key, item in fields.items()}
        )

    def _put(self, batch: Any, target: Any, value: Any) -> Any:
        if (array := _as_array(value)) is None:
            return value
        narrow = array.astype(_jax_dtype(array.dtype), copy=False)
        if narrow.dtype.kind in "iu" and narrow is not array and (changed := narrow != array).any():
            raise SampleError(
                f"{_name_of(value, batch)} holds {array[changed].flat[0]}, which does not fit JAX's "
                f'{narrow.dtype}. Call jax.config.update("jax_enable_x64", True), or change it in a `map`.'
            )
        if not isinstance(target, Sharding):
            return jax.device_put(narrow, target)
        if not narrow.ndim and isinstance(target, NamedSharding):
            target = NamedSharding(target.mesh, PartitionSpec())
        try:
            placed = jax.make_array_from_process_local_data(target, narrow)
        except (ValueError, IndexError) as error:
            raise ConfigError(
                f"{_name_of(value, batch)} has shape {narrow.shape}, which `sharding` cannot divide. Make "
                'batch_size a multiple of the number of devices, and pass last_batch="drop" or "fill". '
                f"JAX says: {error}"
            ) from None
        if target is self._sharding and placed.size < narrow.size * self._world_size:
            raise ConfigError(
                f"`partition` gives {self._world_size} processes different samples, but `sharding` takes "
                "some of their batches for copies of each other. Give those processes the same rank."
            )
        return placed


def _as_array(value: Any) -> Array | None:
    """None for values of which JAX has no kind, such as strings and dates."""
    if tensors.is_dense_tensor(value):
        return tensors.to_array(value)
    is_array = isinstance(value, np.ndarray | np.generic | jax.Array) and not np.ma.isMaskedArray(value)
    if not is_array or value.dtype.kind in "mM" or value.dtype.char in "gG":
        return None
    return (
        np.asarray(value) if value.dtype.kind in "biufc" or jnp.issubdtype(value.dtype, jnp.number) else None
    )


def _jax_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "f" and (name := tensors.widened_from(dtype)):
        return getattr(jnp, name, np.float32)
    return jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder("="))


def _name_of(value: Any, batch: Any) -> str:
    return next(
        (describe(names) for names, each, _ in walk(batch) if each is value and names[0]), "the batch"
    )


def _spans_processes(target: Any) -> bool:
    return isinstance(target, Sharding) and not target.is_fully_addressable


def _require_equal_shapes(setup: Setup) -> None:
    """Each process works out the global shape from its own batch. If they disagree, they hang or go wrong."""
    shape, padding = setup.settings.shape, setup.job.padding
    count = setup.outline.count()
    rules = [padding.blanket, *padding.named.values()] if padding else []
    if shape.world_size == 1:
        return
    if shape.buckets or any(rule and not (isinstance(rule, Pad) and rule.to) for rule in rules):
        remedy = "Pad to one size with Pad(to=...), and leave out `buckets`."
    elif shape.last_batch == "keep" and not shape.repeats and (count is None or count % shape.world_size):
        remedy = 'Pass last_batch="fill", "drop" or "roll", or batches_per_epoch.'
    else:
        return
    raise ConfigError(
        f"`sharding` joins the batches of {shape.world_size} processes, so they must have one shape, and "
        f"with these options they may not. {remedy}"
    )
