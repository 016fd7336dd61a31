"""Which fields of a batch are padded, to what shape, and the padding itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shmloader.arrays import Array, Bytes, Ints, round_up
from shmloader.columns.column import LARGE_ROW, Column, gather, windows_of
from shmloader.columns.tree import Names, describe
from shmloader.errors import SampleError
from shmloader.options import Pad, Ragged

Rule = Pad | Ragged
Allocate = Callable[[int], Bytes]
_RISING, _FALLING = np.array([[0, 255], [255, 0]], np.uint8).repeat(LARGE_ROW, 1)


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


class Padder:
    """Writes runs of a column's rows into padded arrays."""

    def __init__(self, column: Column, value: Array, left: bool) -> None:
        self._column = Column(column.dtype, column.count, column.shape, column.data, column.row_starts())
        if column.starts is None and not left and len(column.data) < LARGE_ROW * column.count:
            self._column.data = np.concatenate([column.data, np.empty(LARGE_ROW, np.uint8)])  # see `fill`
        self._value, self._left = value, left
        self._is_zero = not any(value.tobytes())
        self._sizes = column.sizes()
        # Where each row touches the side of the batch that is not padded.
        self._edges = self._column.row_starts() + self._sizes if left else self._column.row_starts()
        room = int(self._edges.min()) if left else len(self._column.data) - int(self._edges.max())
        self._widest = min(room, LARGE_ROW - 1)

    def fill(self, out: Array, start: int, low: Sequence[int]) -> None:
        """Write the rows from `start` on, whose shapes are at least `low`, and pad the rest of `out`."""
        rows, width, is_flat = slice(start, start + len(out)), out.nbytes // len(out), len(low) == 1
        if not (0 < width <= self._widest and (is_flat or tuple(low[1:]) == out.shape[2:])):
            for target, row in zip(out, self._column.take(rows).arrays(), strict=True):
                self._fill_row(target, row)
            return
        # Copy a whole width from where each row lies, and overwrite what came along with it.
        starts = self._edges[rows] - width if self._left else self._edges[rows]
        if low[0] == out.shape[1]:
            gather(self._column.data, starts, out)
            return
        # Each row's mask of bytes is a stretch of one ramp.
        sizes = self._sizes[rows]
        ramp, places = (_RISING, sizes + (LARGE_ROW - width)) if self._left else (_FALLING, LARGE_ROW - sizes)
        real = windows_of(ramp, width)[places].view(np.uint8)
        copied = windows_of(self._column.data, width)[starts].view(np.uint8)
        copied &= real
        if not self._is_zero:
            copied |= ~real & np.full(out.shape, self._value).reshape(-1).view(np.uint8)
        np.ndarray(len(copied), np.uint8, out)[...] = copied

    def _fill_row(self, target: Array, row: Array) -> None:
        if not self._left and row.shape[1:] == target.shape[1:]:
            target[: len(row)], target[len(row) :] = row, self._value
            return
        inside: tuple[slice, ...] = ()
        for size, whole in zip(row.shape, target.shape, strict=True):
            if size < whole:
                target[*inside, slice(whole - size) if self._left else slice(size, None)] = self._value
            inside += (slice(whole - size, None) if self._left else slice(size),)
        target[inside] = row


def mask_of(shapes: Ints, shape: Sequence[int], left: bool, allocate: Allocate) -> Array:
    """True on real values. It has the axes up to the last one that is padded."""
    last = max(np.flatnonzero((shapes != shape).any(axis=0)).tolist(), default=0) if len(shape) > 1 else 0
    mask: Array | None = None
    for axis, size in enumerate(shape[: last + 1]):
        # Each row is a stretch of one ramp, which is much cheaper to copy than to work out.
        ramp = np.array([not left, left], np.uint8).repeat(size)
        is_whole_mask = not last and len(shapes) * size >= LARGE_ROW
        rows = np.ndarray((len(shapes), size), bool, allocate(len(shapes) * size) if is_whole_mask else None)
        gather(ramp, shapes[:, axis] if left else size - shapes[:, axis], rows)
        mask = rows if mask is None else mask[..., None] & np.expand_dims(rows, tuple(range(1, axis + 1)))
    assert mask is not None
    return mask
