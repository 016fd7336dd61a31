"""Values that have no column of their own kind, as MessagePack. Nothing is ever pickled."""

from collections import namedtuple
from enum import IntEnum
from functools import cache, partial
from typing import Any

import msgpack
import numpy as np

from shmloader.chunks.dtypes import array_of, decode_dtype, encode_dtype
from shmloader.chunks.limits import inside
from shmloader.chunks.storage import MALFORMED
from shmloader.columns import tensors
from shmloader.columns.leaves import Objects
from shmloader.columns.tree import open_container
from shmloader.errors import ChunkError


class Extension(IntEnum):
    """The payload of each is a MessagePack array."""

    TUPLE = 1
    NAMED_TUPLE = 2
    ARRAY = 3
    SCALAR = 4
    COMPLEX = 5
    BIG_INT = 6
    FOREIGN = 7


_AS_THEY_ARE = frozenset({str, bytes, float, bool, type(None), msgpack.Timestamp})
_ROW = "Row:"


def dumps(value: Any) -> bytes:
    return _pack(_plain(value, 0))


def loads(blob: bytes) -> Any:
    try:
        return _unpack(blob, 0)
    except MALFORMED as error:
        raise ChunkError(f"a value in a chunk file cannot be read: {error!r}") from error


OBJECTS = Objects(dumps, loads)


@cache
def row_type(fields: tuple[str, ...]) -> type:
    """Stands in for the user's named tuple, whose class a file must not need."""
    row: Any = namedtuple("Row", fields, rename=True, module=__name__)  # type: ignore[misc]
    row.__qualname__ = _ROW + ",".join(row._fields)
    made: type = row
    return made if row._fields == fields else row_type(row._fields)


def __getattr__(name: str) -> type:
    """Let pickle find a `row_type` by its name, so that every process has one class for it."""
    if not name.startswith(_ROW):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return row_type(tuple(filter(None, name.removeprefix(_ROW).split(","))))


def _pack(plain: Any) -> bytes:
    packed: bytes = msgpack.Packer(unicode_errors="surrogatepass", buf_size=256).pack(plain)
    return packed


def _extension(code: Extension, *parts: Any) -> Any:
    return msgpack.ExtType(int(code), _pack(parts))


def _plain(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if isinstance(value, np.generic) or kind is np.ndarray or kind is np.memmap:
        array = np.asarray(value)
        code = Extension.SCALAR if isinstance(value, np.generic) else Extension.ARRAY
        return _extension(code, encode_dtype(array.dtype), array.shape, array.tobytes())
    if isinstance(value, int):
        if -(1 << 63) <= value < 1 << 64:
            return value
        return _extension(Extension.BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True))
    if isinstance(value, str | bytes | bytearray | float):
        return value
    if isinstance(value, complex):
        return _extension(Extension.COMPLEX, value.real, value.imag)
    if kind is msgpack.ExtType:
        return _extension(Extension.FOREIGN, value.code, value.data)
    if tensors.is_dense_tensor(value):
        return _plain(tensors.to_array(value), depth)
    if hasattr(value, "__array_namespace__") and not isinstance(value, np.ndarray):  # such as JAX's
        return _plain(np.asarray(value), depth)
    return _plain_container(value, inside(depth))


def _plain_container(value: Any, depth: int) -> Any:
    if isinstance(value, list):
        if _AS_THEY_ARE.issuperset(map(type, value)):
            return value
        return [_plain(item, depth) for item in value]
    opened = open_container(value)
    if opened is None:
        raise TypeError("a chunk file never holds pickles")
    container, fields = opened
    items = [_plain(item, depth) for item in fields.values()]
    if container is tuple:
        return _extension(Extension.TUPLE, *items)
    if issubclass(container, tuple):
        return _extension(Extension.NAMED_TUPLE, list(fields), items)
    for key in fields:
        if type(key) is not str:
            hash(loads(dumps(key)))  # a frozen dataclass would come back as a dict, which is no key
    return dict(zip([_plain(key, depth) for key in fields], items, strict=True))


def _unpack(blob: bytes, depth: int) -> Any:
    revive = partial(_revive, depth)
    return msgpack.unpackb(blob, ext_hook=revive, strict_map_key=False, unicode_errors="surrogatepass")


def _revive(depth: int, code: int, payload: bytes) -> Any:
    holds_values = code in (Extension.TUPLE, Extension.NAMED_TUPLE)
    parts = _unpack(payload, inside(depth)) if holds_values else msgpack.unpackb(payload)
    match code:
        case Extension.TUPLE:
            return tuple(parts)
        case Extension.NAMED_TUPLE:
            return row_type(tuple(parts[0]))(*parts[1])
        case Extension.ARRAY | Extension.SCALAR:
            array = array_of(parts[2], decode_dtype(parts[0]), parts[1]).copy()
            return array if code == Extension.ARRAY else array[()]
        case Extension.COMPLEX:
            return complex(*parts)
        case Extension.BIG_INT:
            return int.from_bytes(parts[0], "big", signed=True)
        case Extension.FOREIGN:
            return msgpack.ExtType(*parts)
    raise ValueError(f"extension type {code} is unknown")
