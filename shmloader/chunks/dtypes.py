"""NumPy dtypes as plain values, and arrays from untrusted parts."""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from shmloader.arrays import Array
from shmloader.chunks.limits import inside
from shmloader.columns import tensors

# Far less than `np.dtype` accepts, which has a small language of its own.
_NAME = re.compile(r"([<>|=]?[biufcmMSUV]\d+|[a-z]{3}\w*)(\[([1-9]\d*)?[a-zA-Z]+\])?", re.ASCII)
_ML_DTYPES = re.compile(r"bfloat16|float\d_\w+|u?int[124]")
_OBJECTS = re.compile(r"[<>|=]?O\d*|object_?")


def refuse_objects() -> ValueError:
    return ValueError(
        "it holds an array of Python objects, which only unpickling could read. "
        "Write the values as lists, strings or arrays of numbers."
    )


@lru_cache(maxsize=256)
def dtype_named(name: str | bytes) -> np.dtype[Any]:
    name = name.decode() if isinstance(name, bytes) else name
    if _OBJECTS.fullmatch(name):
        raise refuse_objects()
    if _ML_DTYPES.fullmatch(name):
        try:
            import ml_dtypes  # noqa: F401  (it teaches NumPy these names)
        except ImportError:
            raise ValueError(f"the dtype {name} needs `pip install ml_dtypes`") from None
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name[:40]!r} is not a dtype")
    return np.dtype(name)


def encode_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.hasobject:
        raise TypeError("an array of Python objects could only be pickled")
    if dtype.subdtype is not None:
        return [encode_dtype(dtype.base), list(dtype.shape)]
    if dtype.fields is not None:
        parts: list[Any] = [(name, *dtype.fields[name]) for name in dtype.names or ()]
        fields = [[name, encode_dtype(part), *offset_and_title] for name, part, *offset_and_title in parts]
        return {"fields": fields, "size": dtype.itemsize}
    if (torch_name := tensors.widened_from(dtype)) is not None:
        return {"dtype": dtype.str, "torch": torch_name}
    name = dtype.name if _ML_DTYPES.fullmatch(dtype.name) else dtype.str
    if dtype_named(name) != dtype:
        raise TypeError(f"the dtype {dtype} is not one of NumPy's own")
    return name


def decode_dtype(plain: Any, depth: int = 0) -> np.dtype[Any]:
    if isinstance(plain, str):
        return dtype_named(plain)
    if isinstance(plain, list):
        return np.dtype((decode_dtype(plain[0], inside(depth)), tuple(plain[1])))
    if "torch" in plain:
        return tensors.widened_dtype(dtype_named(plain["dtype"]), str(plain["torch"]))
    fields = plain["fields"]
    layout: Any = {
        "names": [field[0] for field in fields],
        "formats": [decode_dtype(field[1], inside(depth)) for field in fields],
        "offsets": [field[2] for field in fields],
        "titles": [field[3] if field[3:] else None for field in fields],
        "itemsize": plain["size"],
    }
    structured: np.dtype[Any] = np.dtype(layout)
    return structured


def array_of(data: bytes, dtype: np.dtype[Any], shape: Any) -> Array:
    """A read-only view of `data`, which the shape must fit exactly."""
    if type(data) is not bytes:  # for None, NumPy would hand out uninitialised memory
        raise TypeError(f"an array's data is a {type(data).__name__}, not bytes")
    array: Array = np.ndarray(shape, dtype, data)
    if array.nbytes != len(data) or list(array.shape) != list(shape):
        raise ValueError(f"an array of {dtype} and shape {shape} does not fit its {len(data)} bytes")
    return array
