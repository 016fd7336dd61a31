"""Digests of users' values that are the same in every process and on every day."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from shmloader.columns import tensors
from shmloader.columns.tree import open_container

_MOST_ITEMS = 1024
_MOST_BYTES = 16 << 20


def digest_of(value: Any, *, paths: bool = False) -> str:
    """Of a large value, only evenly spaced parts count. With `paths`, a file's folder does not."""
    digest = xxhash.xxh3_64()

    def add(value: Any, most: int) -> None:
        if paths and isinstance(value, str | os.PathLike) and ("://" in str(value) or os.path.exists(value)):
            value = os.path.basename(value)
        if isinstance(value, str | bytes | int | float | complex | range | None):
            digest.update(repr(value).encode())
        elif isinstance(value, np.ndarray | np.generic) or tensors.is_dense_tensor(value):
            shape = tuple(value.shape)
            if shape:
                row_bytes = max(value[:1].nbytes, 4096)
                value = value[
                    :: max(len(value) * row_bytes * _MOST_ITEMS // (_MOST_BYTES * most), 1)
                    if value.nbytes * _MOST_ITEMS > _MOST_BYTES * most
                    else 1
                ]
            array = tensors.to_array(value) if tensors.is_tensor(value) else np.asarray(value)
            digest.update(f"{array.dtype}{shape}".encode())
            digest.update(b"" if array.dtype.hasobject else array.tobytes())
        elif isinstance(value, list | tuple):
            digest.update(b"[%d" % len(value))
            for item in _spaced(value, most):
                add(item, most if isinstance(value, tuple) and len(value) < 16 else 8)
        elif (opened := open_container(value)) is not None:
            for key, item in _spaced(sorted(opened[1].items(), key=lambda pair: str(pair[0])), most):
                add(key, 1)
                add(item, most)
        else:
            digest.update(type(value).__name__.encode())

    add(value, _MOST_ITEMS)
    return digest.hexdigest()


def _spaced(items: Sequence[Any], most: int) -> Sequence[Any]:
    return items[:: max(len(items) // most, 1)]
