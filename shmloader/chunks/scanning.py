"""Find where the objects of another program's file begin and end, without decoding them.

Memory stays at about one block, whatever a header claims.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack

from shmloader.chunks.limits import MAX_ITEMS, MAX_NESTING, MAX_RECORD
from shmloader.chunks.sniffing import is_array, is_map
from shmloader.chunks.storage import File, checksum, joint_checksum
from shmloader.errors import ChunkError

BLOCK = 1 << 20

# For a first byte: the size of the length that follows, and of what follows that.
_SIZED = {
    **dict.fromkeys((0xC4, 0xD9), (1, 0)),
    **dict.fromkeys((0xC5, 0xDA, 0xDC, 0xDE), (2, 0)),
    **dict.fromkeys((0xC6, 0xDB, 0xDD, 0xDF), (4, 0)),
    0xC7: (1, 1),
    0xC8: (2, 1),
    0xC9: (4, 1),
}


class Run(NamedTuple):
    """Whole objects that lie end to end."""

    offset: int
    size: int
    objects: int
    checksum: int


class _NotAllMaps(Exception):
    pass


def scan(file: File, size: int, first: bytes, *, singly: bool = False) -> list[Run]:
    """The records, in runs of about a block or one to a run. A lone array of maps gives its maps."""
    if is_array(first[0]):
        start, count = _header(first)
        if start > size or (start < size and not is_map(first[start])):
            return list(_runs(file, size, 0, singly))
        try:
            runs = list(_runs(file, size, start, singly, maps=count))
        except _NotAllMaps:
            pass
        else:
            if (found := sum(run.objects for run in runs)) < count:
                raise _cut(file, 0, size, f"its array holds {found:,} of {count:,} records")
            return runs
    return list(_runs(file, size, 0, singly))


def first_object(file: File, size: int) -> Run:
    return next(_runs(file, size, 0, singly=True))


def _runs(file: File, size: int, offset: int, singly: bool, maps: int | None = None) -> Iterator[Run]:
    """With `maps`, raise `_NotAllMaps` unless the rest of the file is up to that many maps."""
    while offset < size:
        block = file.read(offset, min(BLOCK, size - offset))
        ends = record_ends(file, offset, block)
        if maps is not None:
            maps -= len(ends) or 1
            if maps < 0 or not all(map(is_map, set(map(block.__getitem__, [0, *ends[:-1]])))):
                raise _NotAllMaps
        if not ends:
            end = _end_of_large(file, size, offset)
            yield Run(offset, end - offset, 1, _checksum_of(file, offset, end))
            offset = end
            continue
        start, view = 0, memoryview(block)
        for end in ends if singly else ends[-1:]:
            yield Run(offset + start, end - start, 1 if singly else len(ends), checksum(view[start:end]))
            start = end
        offset += start


def record_ends(file: File, offset: int, block: bytes, most: int = BLOCK) -> list[int]:
    """Where each whole object in the block ends."""
    unpacker = msgpack.Unpacker(read_size=len(block), max_buffer_size=len(block))
    unpacker.feed(block)
    ends: list[int] = []
    skip, tell, append = unpacker.skip, unpacker.tell, ends.append
    try:
        for _ in range(most):
            skip()
            append(tell())
    except msgpack.OutOfData:
        pass
    except (ValueError, msgpack.UnpackException) as error:
        too_deep = isinstance(error, msgpack.StackError)
        cause = f"it nests deeper than the limit of {MAX_NESTING}" if too_deep else "it is not MessagePack"
        raise file.error(offset + (ends[-1] if ends else 0), f"a record cannot be read: {cause}") from error
    return ends


def _end_of_large(file: File, size: int, start: int) -> int:
    """Step through an object that no block holds. Long payloads are jumped over, unread."""
    offset, pending, descents = start, 1, 0
    while pending:
        if offset + pending > size:  # every object takes a byte at least
            raise _cut(file, start, size, "the record needs more")
        block = file.read(offset, min(BLOCK, size - offset))
        if ends := record_ends(file, offset, block, pending):
            offset, pending, descents = offset + ends[-1], pending - len(ends), 0
            continue
        is_container = is_map(block[0]) or is_array(block[0])
        if not is_container and block[0] not in _SIZED:
            raise _cut(file, start, size, "the record needs more")
        header_size, length = _header(block)
        items = length * (1 + is_map(block[0])) if is_container else 0
        offset += header_size + (0 if is_container else length)
        pending, descents = pending - 1 + items, descents + is_container
        if offset + pending > size:
            raise _cut(file, start, size, f"the record needs at least {offset + pending:,}")
        if descents > MAX_NESTING:
            raise file.error(start, f"a record nests deeper than the limit of {MAX_NESTING}")
        if is_container and length > MAX_ITEMS:
            raise file.error(start, f"a record lists {length:,} items, past the limit of {MAX_ITEMS:,}")
        if offset + pending - start > MAX_RECORD:
            break
    if offset + pending - start > MAX_RECORD:
        raise file.error(start, f"a record is larger than the limit of {MAX_RECORD >> 30} GiB")
    return offset


def _header(data: Any) -> tuple[int, int]:
    """The size of the header of an array, a map, a string, bytes or an extension, and its length."""
    if data[0] not in _SIZED:
        return 1, data[0] & 0x0F
    width, more = _SIZED[data[0]]
    return 1 + width + more, int.from_bytes(data[1 : 1 + width], "big")


def _checksum_of(file: File, start: int, end: int) -> int:
    return joint_checksum(file.read(at, min(8 * BLOCK, end - at)) for at in range(start, end, 8 * BLOCK))


def _cut(file: File, start: int, size: int, detail: str) -> ChunkError:
    return file.error(
        start,
        f"the file is cut short inside a record, or is not MessagePack: it has {size:,} bytes, and {detail}",
    )
