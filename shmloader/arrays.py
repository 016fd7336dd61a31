"""Array types and the few array idioms that every layer shares."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]

ALIGNMENT = 64  # a cache line, and what JAX needs to use memory without copying it


def round_up(number: int, multiple: int = ALIGNMENT) -> int:
    return -(-number // multiple) * multiple


def bounds_of(sizes: Any) -> Ints:
    """Where each of `sizes` starts when they lie end to end, and then where the last one ends."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def ints_of(numbers: list[int]) -> Ints:
    """Twice as fast as NumPy's own conversion."""
    try:
        return np.frombuffer(struct.pack(f"{len(numbers)}q", *numbers), np.int64)
    except struct.error as error:
        raise OverflowError(error) from None


def bytes_of(array: Array) -> Bytes:
    """The memory of a C-contiguous array, flat."""
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def view_as(data: Any, dtype: np.dtype[Any], shape: Any) -> Array:
    return np.ndarray(shape, dtype, data)


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address
