"""Arrays as msgpack-numpy, openpi and flax write them.

The first two write a map with a marker key. flax writes an extension type, and past 1 GiB a map of pieces.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack
import numpy as np

from shmloader.arrays import Array
from shmloader.chunks.dtypes import array_of, dtype_named, refuse_objects
from shmloader.chunks.limits import inside

_FLAX_ARRAY, _FLAX_COMPLEX, _FLAX_SCALAR = 1, 2, 3
_FLAX_PIECES = "__msgpack_chunked_array__"


class Keys(NamedTuple):
    """The keys of a map that stands for an array."""

    marker: Any
    dtype: Any
    shape: Any
    data: Any


def _spellings(*keys: str) -> tuple[Keys, Keys]:
    """Python writes the keys as bytes. Old releases and other languages write them as strings."""
    return Keys(*(key.encode() for key in keys)), Keys(*keys)


_NUMPY = _spellings("nd", "type", "shape", "data")
_OPENPI = _spellings("__ndarray__", "dtype", "shape", "data")
_OPENPI_SCALAR = _spellings("__npgeneric__", "dtype", "shape", "data")
_COMPLEX = _spellings("complex", "type", "shape", "data")
MARKERS = frozenset({_FLAX_PIECES, *(k.marker for k in _NUMPY + _OPENPI + _OPENPI_SCALAR + _COMPLEX)})


def unpack(data: Any) -> Any:
    """One object, with flax's extensions decoded. The maps that stand for arrays wait for `revive`."""
    try:
        return msgpack.unpackb(data, ext_hook=_extension, strict_map_key=False)
    except UnicodeDecodeError:
        return msgpack.unpackb(_with_bin_type(data), ext_hook=_extension, strict_map_key=False)


def unpack_many(data: bytes, count: int) -> list[Any]:
    """Like `unpack`, for so many objects that lie end to end."""
    objects: list[Any] = [unpack(data)] if count == 1 else unpack(struct.pack(">BI", 0xDD, count) + data)
    return objects


def unpack_each(data: bytes) -> Iterator[Any]:
    """Like `unpack_many`, one at a time, for objects that use the bin type."""
    unpacker = msgpack.Unpacker(ext_hook=_extension, strict_map_key=False, max_buffer_size=len(data))
    unpacker.feed(data)
    objects: Iterator[Any] = unpacker
    return objects


def _with_bin_type(data: Any) -> Any:
    """Before 1.0, msgpack wrote bytes as strings. Repack those that are an array's data as bytes."""

    def mend(value: dict[Any, Any]) -> dict[Any, Any]:
        if (
            not MARKERS.isdisjoint(value)
            and type(value.get("data")) is str
            and value.keys() & {"type", "dtype"}
        ):
            value["data"] = value["data"].encode(errors="surrogateescape")
        return value

    mended = msgpack.unpackb(data, object_hook=mend, strict_map_key=False, unicode_errors="surrogateescape")
    try:
        return msgpack.packb(mended)
    except UnicodeEncodeError:
        raise ValueError("a string is not UTF-8. Write bytes with use_bin_type=True.") from None


def array_keys(value: dict[Any, Any]) -> Keys | None:
    for keys in _NUMPY + _OPENPI:
        if value.get(keys.marker) is True and len(value) <= 5 and all(key in value for key in keys):
            return keys
    return None


def revive(value: Any, depth: int = 0, *, arrays: bool = True) -> Any:
    """The value with its depth checked and, with `arrays`, each map that stands for an array replaced."""
    if type(value) is list:
        depth = inside(depth)
        if {list, dict}.isdisjoint(map(type, value)):
            return value
        return [revive(item, depth, arrays=arrays) for item in value]
    if type(value) is not dict:
        return value
    if arrays and not MARKERS.isdisjoint(value) and (meant := _meaning(value)) is not None:
        return meant
    depth = inside(depth)
    return {key: revive(item, depth, arrays=arrays) for key, item in value.items()}


def _meaning(value: dict[Any, Any]) -> Any:
    if (keys := array_keys(value)) is not None:
        if value.get(b"kind", value.get("kind")) in (b"O", "O"):
            raise refuse_objects()
        return array_of(_bytes(value[keys.data]), _dtype(value[keys.dtype]), value[keys.shape])
    for keys in _NUMPY:
        if value.get(keys.marker) is False and value.keys() == {keys.marker, keys.dtype, keys.data}:
            return array_of(_bytes(value[keys.data]), _dtype(value[keys.dtype]), ())[()]
    for keys in _OPENPI_SCALAR:
        if value.keys() == {keys.marker, keys.dtype, keys.data}:
            return _openpi_scalar(value[keys.data], dtype_named(value[keys.dtype]))
    keys = _COMPLEX[0]  # as strings, these two keys could well be a user's own
    if value.keys() == {keys.marker, keys.data}:
        return complex(_bytes(value[keys.data]).decode())
    if value.keys() == {_FLAX_PIECES, "shape", "chunks"}:
        shape, pieces = (
            [part[str(i)] for i in range(len(part))] for part in (value["shape"], value["chunks"])
        )
        joined: Array = np.concatenate(pieces)
        if joined.dtype.hasobject:
            raise refuse_objects()
        return joined.reshape(shape)
    return None


def _bytes(data: Any) -> Any:
    return data.encode() if type(data) is str else data


def _dtype(described: Any, depth: int = 0) -> np.dtype[Any]:
    """From a name, or from a structured dtype's `descr`, in which padding is a field with no name."""
    if type(described) is not list:
        return dtype_named(described)
    descr = [
        (_bytes(name).decode(), _dtype(part, inside(depth)), *map(tuple, shape))
        for name, part, *shape in described
    ]
    return np.dtype(descr)


def _openpi_scalar(item: Any, dtype: np.dtype[Any]) -> Any:
    if type(item) in (list, dict) or dtype.kind == "V":  # np.void(n) would allocate n bytes
        raise ValueError(f"a scalar of {dtype} holds a {type(item).__name__}")
    with np.errstate(all="ignore"):
        return np.array(item, dtype)[()] if dtype.kind in "mM" else dtype.type(item)


def _extension(code: int, payload: bytes) -> Any:
    """Other programs use the same codes, so only a payload of flax's form is taken for flax's."""
    if code in (_FLAX_ARRAY, _FLAX_SCALAR, _FLAX_COMPLEX) and payload[:1] in (b"\x92", b"\x93"):
        try:
            parts = msgpack.unpackb(payload, max_array_len=64, max_map_len=0)
        except (ValueError, msgpack.UnpackException):
            parts = []
        kinds = list(map(type, parts))
        if code == _FLAX_COMPLEX and kinds == [float, float]:
            return complex(*parts)
        if code != _FLAX_COMPLEX and kinds == [list, str, bytes]:
            array = array_of(parts[2], dtype_named(parts[1]), parts[0])
            return array if code == _FLAX_ARRAY else array[()]
    return msgpack.ExtType(code, payload)
