"""Which fields of a batch are padded, to what shape, and the padding itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shmloader.arrays import Array, Ints, round_up
from shmloader.columns.column import LARGE_ROW, Column, gather
from shmloader.columns.tree import Names, describe
from shmloader.errors import SampleError
from shmloader.options import Pad, Ragged

Rule = Pad | Ragged


@dataclass(frozen=True)
class Padding:
    blanket: Rule | None = None
    """For any field whose shapes differ."""
    named: Mapping[str, Rule] = field(default_factory=dict)
    """For these fields and all below them, whether or not their shapes differ."""

    def rule_for(self, names: Names) -> Rule | None:
        keys = [key for key in self.named if covers(key, names)]
        return self.named[max(keys, key=len)] if keys else None

    def also_padded(self, padded: Sequence[int], alike: Mapping[int, Sequence[int]]) -> list[int]:
        """The fields that the blanket rule takes although their shapes happen to agree in this batch.

        `padded` has the longest length of each field that is padded anyway, and `alike` the other
        fields' shapes. Without this, `to` or `mask` would skip a batch of equally long samples.
        """
        if self.blanket is None or not alike:
            return []
        if padded:
            return [i for i, shape in alike.items() if shape[0] in padded]
        to = self.blanket.to if isinstance(self.blanket, Pad) and isinstance(self.blanket.to, int) else None
        fitting = {i: shape for i, shape in alike.items() if to is None or shape[0] <= to} or alike
        fewest_axes = min(map(len, fitting.values()))
        lengths = {shape[0] for shape in fitting.values() if len(shape) == fewest_axes}
        if len(lengths) == 1:
            return [i for i, shape in fitting.items() if shape[0] in lengths]
        if isinstance(self.blanket, Pad) and (self.blanket.to or self.blanket.mask or self.blanket.lengths):
            raise SampleError(
                f"no field's shape differs within a batch, so it is unclear which {self.blanket} is for. "
                "Name the field: pad={field: Pad(...)}."
            )
        return []


def covers(key: str, names: Names) -> bool:
    return any(name == key or name.startswith(key + ".") for name in names)


def padded_shape(pad: Pad, names: Names, low: Sequence[int], high: Sequence[int]) -> tuple[int, ...]:
    """The shape that rows between `low` and `high` are padded to."""
    if pad.to is None and pad.multiple == 1:
        return tuple(high)
    axes = [axis for axis in range(len(high)) if low[axis] != high[axis]] or [0]

    def along(setting: Any, axis: int) -> Any:
        if isinstance(setting, tuple):
            return setting[axis] if axis < len(setting) else None
        return setting if axis in axes else None

    shape = []
    for axis, size in enumerate(high):
        to = along(pad.to, axis)
        if to is not None and size > to:
            raise SampleError(
                f"{describe(names)} has a sample of size {size} along axis {axis}, "
                f"more than Pad(to={pad.to}). "
                "Raise `to`, or cut the sample in a `map`."
            )
        shape.append(to or round_up(size, along(pad.multiple, axis) or 1))
    return tuple(shape)


def fill_value(pad: Pad, dtype: np.dtype[Any], names: Names) -> Array:
    if type(pad.value) is int and pad.value == 0:
        return np.zeros((), dtype)
    try:
        with np.errstate(all="raise"):
            value = np.array(pad.value, dtype)
        rounds = dtype.kind in "fc" and not isinstance(pad.value, int | np.integer | str)
        if rounds or dtype.kind in "mM" or value.item() == pad.value:
            return value
    except (ArithmeticError, TypeError, ValueError):
        pass
    raise SampleError(
        f"{describe(names)} is {dtype}, which cannot hold the pad value {pad.value!r}. "
        "Choose another value, or a wider dtype."
    )


def pad_rows(column: Column, low: Sequence[int], value: Array, left: bool, out: Array) -> None:
    """Write the rows, whose shapes are at least `low`, into `out` and fill the rest."""
    if not out.size:
        return
    count, length, *rest = out.shape
    width = out.nbytes // count
    lengths = column.shapes()[:, 0]
    if list(low[1:]) == rest and width < LARGE_ROW:
        # Copy a whole width from where each row lies, and overwrite what came along with it.
        starts = column.row_starts()
        if left:
            starts = starts - (length - lengths) * (width // length)
        if (not left or starts.min() >= 0) and starts.max() + width <= len(column.data):
            gather(column.data, starts, out.reshape(count, -1).view(np.uint8))
            if low[0] < length:
                tail = (out[:, ::-1] if left else out)[:, low[0] :]
                tail[np.arange(low[0], length) >= lengths[:, None]] = value
            return
    for target, row in zip(out, column.arrays(), strict=True):
        for size in row.shape:  # each axis in turn: fill its margin, and go on with the rest
            margin = len(target) - size
            target[slice(margin) if left else slice(size, None)] = value
            target = (
                np.moveaxis(target, 0, -1)[..., margin:] if left else np.moveaxis(target, 0, -1)[..., :size]
            )
        target[...] = row


def mask_of(shapes: Ints, shape: Sequence[int], left: bool) -> Array:
    """True on real values. It has the axes up to the last one that is padded."""
    last = max(np.flatnonzero((shapes != shape).any(axis=0)), default=0)
    mask: Array = np.ones(len(shapes), bool)
    for axis in range(last + 1):
        places = np.arange(shape[axis])[:: -1 if left else 1]
        mask = mask[..., None] & (places < shapes[:, axis].reshape(-1, *[1] * (axis + 1)))
    return mask
