"""Digests of users' data that are the same in every process, on every day and in every folder."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from shmloader.columns import tensors
from shmloader.columns.tree import open_container

_MOST_ITEMS = 1024
_BYTES_PER_ITEM = 16 << 10
_PAGE = 4096


def digest_of(value: Any) -> str:
    """Of a large value only evenly spaced parts count, and of a path only the file's name."""
    digest = xxhash.xxh3_64()
    for part in _parts(value, _MOST_ITEMS):
        digest.update(part)
    return digest.hexdigest()


def _parts(value: Any, most: int) -> Iterator[bytes]:
    if isinstance(value, str | os.PathLike):
        yield repr(os.path.basename(os.fsdecode(value).rstrip("/"))).encode()
    elif isinstance(value, np.ndarray | np.generic) or tensors.is_dense_tensor(value):
        yield from _array_parts(value, most)
    elif isinstance(value, bytes | int | float | complex | None):
        yield repr(value).encode()
    elif isinstance(value, list | tuple | range):
        is_record = isinstance(value, tuple) and len(value) < 16
        yield b"[%d" % len(value)
        for item in _spaced(value, most):
            yield from _parts(item, most if is_record else 8)
    elif (opened := open_container(value)) is not None:
        for key in _spaced(sorted(opened[1], key=str), most):
            yield from _parts(key, 1)
            yield from _parts(opened[1][key], most)
    else:
        yield type(value).__name__.encode()


def _array_parts(value: Any, most: int) -> Iterator[bytes]:
    shape, budget = tuple(value.shape), most * _BYTES_PER_ITEM
    if shape and value.nbytes > budget:
        value = _spaced(value, max(budget // max(value[:1].nbytes, _PAGE), 1))  # a row costs a page to read
    array = tensors.to_array(value) if tensors.is_tensor(value) else np.asarray(value)
    if array.dtype.kind in "OUT":
        yield from _parts(array.tolist(), most)
    else:
        yield f"{array.dtype}{shape}".encode()
        yield array.tobytes()


def _spaced(items: Sequence[Any], most: int) -> Sequence[Any]:
    return items[:: max(len(items) // most, 1)]
