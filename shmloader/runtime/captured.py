"""What the user's functions capture: how arrays and memory maps travel, and the error for what cannot."""

import contextlib
import functools
import os
import pickle
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from shmloader.arrays import Array, Bytes, address_of, bytes_of, view_as
from shmloader.errors import ConfigError
from shmloader.sources.source import name_of

mapped_files: set[str] = set()
"""Those of the job's memory maps. Each keeps a descriptor, but never reads through it."""


def reduce_array(array: Array) -> tuple[Any, ...]:
    """A view of a mapped file goes as its path, and any other array as one buffer."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if array.size and _is_in_file(whole):
        start = address_of(array) - address_of(whole)  # a slice's own `offset` is its parent's
        mode = "r" if whole.mode == "r" else "r+"  # "w+" would empty the file
        file = (os.fspath(whole.filename), mode, whole.offset, whole.nbytes)
        return _view_of_file, (file, type(array), (array.shape, array.dtype), (start, array.strides))
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return np.transpose, (array.T,)
    contiguous = array if array.flags.c_contiguous else array.copy()
    # Not by a memoryview: Python crashes if it collects one that a PickleBuffer in the same cycle holds.
    data: Any = bytes_of(np.asarray(contiguous))
    return view_as, (pickle.PickleBuffer(data), array.dtype, array.shape)


def _is_in_file(array: Array) -> bool:
    """Not so in mode "c", which may have edits that the file lacks."""
    return isinstance(array, np.memmap) and array.mode != "c" and os.path.exists(array.filename or "")


def _view_of_file(file: tuple[Any, ...], kind: type[Array], form: tuple[Any, Any], place: Any) -> Array:
    whole = _mapped(*file)
    array = np.ndarray.__new__(kind, *form, whole, *place)
    if kind is np.memmap:
        vars(array).update(vars(whole))
    return array


@functools.cache  # or each slice would cost a descriptor
def _mapped(path: str, mode: Any, offset: int, size: int) -> Bytes:
    mapped_files.add(os.path.realpath(path))
    return np.memmap(path, np.uint8, mode, offset, (size,))


def unsendable(seen: list[Any], error: Exception) -> ConfigError:
    """The error, given all that the pickler met, of which the last is what it failed on."""
    culprit = seen[-1]
    holders = (name for owner in reversed(seen) for name, value in _variables(owner) if value is culprit)
    holder = next((f" ({name})" for name in holders), "")
    return ConfigError(
        f"{culprit!r:.200}{holder} cannot be sent to a worker process: {error}. Create or open it inside the "
        'function that uses it, or pass start_method="fork" to inherit it, or num_workers=0.'
    )


def _variables(owner: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, FunctionType):
        for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                yield f"`{name}` in {name_of(owner)}", cell.cell_contents
        for name in owner.__code__.co_names:
            if name in owner.__globals__:
                yield f"`{name}` in {name_of(owner)}", owner.__globals__[name]
    elif not isinstance(owner, type | ModuleType):
        for name, value in getattr(owner, "__dict__", {}).items():
            yield f"`{type(owner).__name__}.{name}`", value
