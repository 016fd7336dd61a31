"""Pickles of samples, results and errors, which pass only between the processes of one loader."""

import io
import pickle
import sys
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from shmloader.arrays import bytes_of, view_as
from shmloader.columns.tensors import is_plain_tensor, reduce_tensor

_class_of_token: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_token_of_class: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


def share_class(cls: type, token: str) -> str:
    """Note that all processes know this class by a token, and return the one that it has.

    A class from a script or notebook would otherwise go by value with every sample, and each
    arrival would overwrite the methods of the caller's own class.
    """
    _class_of_token[token] = cls
    return _token_of_class.setdefault(cls, token)


def _shared_class(token: str) -> type:
    return _class_of_token[token]


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the bytes of arrays and tensors in one piece, for `buffer_callback` to take."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if (kind is np.ndarray or kind is np.memmap) and not value.dtype.hasobject:
            if not (value.flags.c_contiguous and value.flags.writeable):
                value = value.copy()
            data: Any = bytes_of(value)  # not a memoryview, which crashes the collector in a cycle with this
            return view_as, (pickle.PickleBuffer(data), value.dtype, value.shape)
        if isinstance(value, type) and value in _token_of_class:
            return _shared_class, (_token_of_class[value],)
        return self.reduce_common(value)

    def reduce_common(self, value: Any) -> Any:
        if is_plain_tensor(value):
            return reduce_tensor(value)
        is_file = isinstance(value, io.TextIOWrapper | io.BufferedReader | io.BufferedRandom | io.FileIO)
        if is_file and value is not sys.stdout and value is not sys.stderr:
            # cloudpickle would pass a text file on as a StringIO of its contents.
            raise TypeError(f"cannot pickle the open file {getattr(value, 'name', value)!r}")
        return super().reducer_override(value)


def dumps(value: Any, buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None) -> bytes:
    out = io.BytesIO()
    Pickler(out, 5, buffer_callback).dump(value)
    return out.getvalue()


def detached(value: Any) -> Any:
    """A copy in which each array has memory of its own."""
    buffers: list[pickle.PickleBuffer] = []
    data = dumps(value, buffers.append)
    return pickle.loads(data, buffers=[np.array(buffer.raw()) for buffer in buffers])
