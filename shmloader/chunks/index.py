"""What surrounds the chunks in a file of ours: header, lengths, index and trailer."""

import struct
from typing import Any, NamedTuple

import msgpack

from shmloader.chunks.chunk import Encoded, Extent
from shmloader.chunks.limits import MAX_ITEMS, MAX_RECORD
from shmloader.chunks.storage import File, checksum

VERSION = 1

_HEADER_MARK = b"\x92\xb0shmloader chunks"
HEADER = _HEADER_MARK + bytes([VERSION])

_TRAILER_MARK = b"\xafshmloader index"
_TRAILER = struct.Struct(f">2sQcQ{len(_TRAILER_MARK)}s")

_INDEX_START = b"\x83\xa7schemas"
_EDGE = 4096  # holds the whole index of a small file


def _trailer(index_offset: int, index_checksum: int) -> bytes:
    """A MessagePack array of three, spelt out so that its size is fixed."""
    return _TRAILER.pack(b"\x93\xcf", index_offset, b"\xcf", index_checksum, _TRAILER_MARK)


class Edges(NamedTuple):
    """The first and last bytes of a file, which tell what it is."""

    size: int
    first: bytes
    last: bytes

    @classmethod
    def of(cls, file: File) -> "Edges":
        size = file.size()
        first = file.read(0, min(size, _EDGE))
        return cls(size, first, first if size <= _EDGE else file.read(size - _EDGE, _EDGE))

    def is_ours(self) -> bool:
        return self.first.startswith(_HEADER_MARK) or self.last.endswith(_TRAILER_MARK)


class Entry(NamedTuple):
    extent: Extent
    schema: bytes
    column_bytes: list[int]


class Index(NamedTuple):
    entries: list[Entry]
    lengths_offset: int
    lengths_size: int
    lengths_checksum: int


class IndexBuilder:
    def __init__(self) -> None:
        self.size = len(HEADER)
        """Where the next chunk goes."""
        self._schemas: dict[bytes, int] = {}
        self._chunks: list[list[Any]] = []
        self._lengths: list[list[Any]] = []

    def add(self, chunk: Encoded) -> None:
        head, schema = chunk.parts[0], self._schemas.setdefault(chunk.schema, len(self._schemas))
        self._chunks.append(
            [chunk.size, len(head), chunk.samples, checksum(head), schema, chunk.column_bytes]
        )
        self._lengths.append(chunk.lengths)
        self.size += chunk.size

    def ending(self) -> list[bytes]:
        """All that follows the last chunk."""
        lengths = msgpack.packb(self._lengths, buf_size=1024)
        contents = {"schemas": list(self._schemas), "chunks": self._chunks, "lengths": checksum(lengths)}
        index = msgpack.packb(contents, buf_size=1024)
        return [lengths, index, _trailer(self.size + len(lengths), checksum(index))]


def read_index(file: File, edges: Edges) -> Index:
    offset, index = _read_packed_index(file, edges)
    contents = msgpack.unpackb(index)
    entries, start = [], len(HEADER)
    for size, head_size, samples, head_checksum, schema, column_bytes in contents["chunks"]:
        if not (0 < head_size <= size <= offset - start and 0 < samples <= MAX_ITEMS):
            raise ValueError("it lists a chunk that the file cannot hold")
        extent = Extent(start, size, head_size, samples, head_checksum)
        entries.append(Entry(extent, contents["schemas"][schema], column_bytes))
        start += size
    return Index(entries, start, offset - start, contents["lengths"])


def read_lengths(file: File, index: Index) -> list[list[int | bytes | None]]:
    """For each chunk and column: the length of all rows, or of each (see `pack_ints`), if they have one."""
    packed = file.read(index.lengths_offset, index.lengths_size)
    file.check(index.lengths_offset, packed, index.lengths_checksum, "the list of lengths")
    lengths: list[list[int | bytes | None]] = msgpack.unpackb(packed)
    return lengths


def _read_packed_index(file: File, edges: Edges) -> tuple[int, bytes]:
    if not edges.first.startswith(_HEADER_MARK):
        raise file.error(0, "the header is damaged or missing, though the file ends with shmloader's index")
    version = edges.first[len(_HEADER_MARK) : len(HEADER)]
    if version and version[0] != VERSION:
        raise file.error(
            len(_HEADER_MARK),
            f"the format version is {version[0]}, and this release reads version {VERSION}. "
            "Upgrade shmloader, unless the file is damaged.",
        )
    end = edges.size - _TRAILER.size
    if end < len(HEADER) or not edges.last.endswith(_TRAILER_MARK):
        raise file.error(
            edges.size, "the file ends without its index: it is cut short or damaged. Restore or rewrite it."
        )
    trailer = edges.last[-_TRAILER.size :]
    _, offset, _, expected, _ = _TRAILER.unpack(trailer)
    if trailer != _trailer(offset, expected) or not max(len(HEADER), end - MAX_RECORD) <= offset < end:
        raise file.error(end, "the trailer is damaged: it points at no index. Restore or rewrite the file.")
    at_hand = offset - (edges.size - len(edges.last))
    if at_hand >= 0:
        index = edges.last[at_hand : -_TRAILER.size]
    elif file.read(offset, len(_INDEX_START)) == _INDEX_START:  # before trusting the offset with memory
        index = file.read(offset, end - offset)
    else:
        index = b""
    file.check(offset, index, expected, "the index")
    return offset, index
