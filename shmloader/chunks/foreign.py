"""The layouts of other programs' MessagePack."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import Any

import msgpack
import numpy as np

from shmloader.arrays import Array
from shmloader.chunks.chunk import Extent
from shmloader.chunks.conventions import revive, unpack, unpack_each, unpack_many
from shmloader.chunks.index import Edges
from shmloader.chunks.joining import joined
from shmloader.chunks.limits import MAX_ITEMS
from shmloader.chunks.records import table_of_records
from shmloader.chunks.scanning import Run, first_object, record_ends, scan
from shmloader.chunks.slabs import LARGE_MAP, Slab, cut_map
from shmloader.chunks.sniffing import other_format
from shmloader.chunks.storage import MALFORMED, File
from shmloader.chunks.values import OBJECTS
from shmloader.columns.batches import batch_length, table_of_batch
from shmloader.columns.column import LARGE_ROW
from shmloader.columns.table import Table

_PIECE = 128 << 10


def survey(file: File, edges: Edges, layout: str) -> tuple[str, list[Extent], dict[int, Slab]]:
    """The file's layout, its chunks, and by their offsets the maps that were cut into several."""
    if (other := other_format(edges.first, guess=layout == "auto")) is not None:
        raise file.error(0, f"the file is not MessagePack: it is {other}")
    if layout == "auto":
        layout = "pscntk" if _is_pscntk(file, edges) else "records"
    runs = scan(file, edges.size, edges.first, singly=layout != "records")
    if layout == "records":
        return layout, [_extent(run, run.objects) for run in runs], {}
    extents, slabs = [], {}
    for run in runs:
        try:
            slab, own = _chunks_of_map(file, run, layout)
        except MALFORMED as error:
            raise file.malformed(run.offset, f"a chunk in the layout {layout!r}", error) from error
        extents += own
        if slab is not None:
            slabs[run.offset] = slab
    return layout, extents, slabs


def read_foreign(file: File, extent: Extent, layout: str, slab: Slab | None) -> Table:
    if slab is not None:
        return _table(slab.read(file, extent))
    data = file.read(extent.offset, extent.size)
    file.check(extent.offset, data, extent.checksum, "what was here when the file was opened")
    if layout != "records":
        return _table(_batch(unpack(data), layout))
    try:
        with _collector_paused():
            return _table_in_pieces(data, extent.samples) or table_of_records(
                unpack_many(data, extent.samples)
            )
    except MALFORMED:
        _blame_record(file, extent.offset, data)
        raise


def _table(batch: Any) -> Table:
    table = table_of_batch(batch, OBJECTS)
    assert table is not None
    return table


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Decoding makes no cycles, and looking for them would take a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _table_in_pieces(data: bytes, count: int) -> Table | None:
    """Twice as fast for small records, whose objects then stay in the cache. None unless they are alike."""
    if len(data) <= _PIECE or len(data) >= LARGE_ROW * count:
        return None
    records, step = unpack_each(data), _PIECE * count // len(data)
    pieces: list[Table] = []
    try:
        for _ in range(0, count, step):
            pieces.append(table_of_records(list(islice(records, step))))
            if pieces[-1].schema != pieces[0].schema:
                return None
    except UnicodeDecodeError:
        return None
    return joined(pieces)


def _blame_record(file: File, offset: int, data: bytes) -> None:
    """Raise for the first record that is at fault by itself, with its own offset."""
    for start, end in pairwise([0, *record_ends(file, offset, data)]):
        try:
            revive(unpack(data[start:end]))
        except MALFORMED as error:
            raise file.malformed(offset + start, "a record", error) from error


def _extent(run: Run, samples: int) -> Extent:
    return Extent(run.offset, run.size, run.size, samples, run.checksum)


def _chunks_of_map(file: File, run: Run, layout: str) -> tuple[Slab | None, list[Extent]]:
    packed = file.read(run.offset, run.size)
    batch = _batch(unpack(packed), layout)
    if (count := batch_length(batch)) > MAX_ITEMS:
        raise ValueError(f"it holds {count:,} samples, past the limit of {MAX_ITEMS:,}")
    is_large = layout == "columns" and run.size > LARGE_MAP and count > 1
    cut = cut_map(batch, count, packed, run.offset) if is_large else None
    return cut or (None, [_extent(run, count)] * (count > 0))


def _batch(value: Any, layout: str) -> Any:
    if type(value) is not dict and not isinstance(value, np.ndarray):
        raise ValueError(f"it is a {type(value).__name__}, not a map. Try layout='records'.")
    if layout == "columns":
        return revive(value)
    return {name: _pscntk_array(name, entry) for name, entry in dict(value).items()}


def _pscntk_array(name: Any, entry: Any) -> Array:
    """Column-major with the sample axis last is row-major with it first, once the dims are reversed."""
    if type(entry) is not list or list(map(type, entry)) != [list, list]:
        raise ValueError(f"{name!r} is not [values, dims]. Try layout='records'.")
    values, dims = entry
    if set(map(type, dims)) != {int} or len(dims) > 32 or min(dims) < 0 or math.prod(dims) != len(values):
        raise ValueError(f"{name!r} has {len(values)} values, which do not fit the dims {dims!r:.80}")
    if not {float, int}.issuperset(map(type, values)):
        raise ValueError(f"{name!r} has values that are not numbers")
    with np.errstate(over="ignore"):
        array = np.array(values, np.float32)
    return array.reshape(dims[::-1])


def _starts_like_pscntk(first: bytes) -> bool:
    """A cheap test that spares decoding an ordinary record: a map that starts with a pair of lists."""
    unpacker = msgpack.Unpacker(read_size=len(first))
    unpacker.feed(first)
    try:
        unpacker.read_map_header()
        unpacker.skip()
        is_pair: bool = unpacker.read_array_header() == 2
        unpacker.read_array_header()
    except MALFORMED:
        return False
    return is_pair


def _is_pscntk(file: File, edges: Edges) -> bool:
    """Whether the first map has PSCNTK's form, and values that float32 holds exactly."""
    if not _starts_like_pscntk(edges.first):
        return False
    run = first_object(file, edges.size)
    try:
        value = unpack(file.read(run.offset, run.size))
        batch = _batch(value, "pscntk")
        batch_length(batch)
    except MALFORMED:
        return False
    return all(
        {float}.issuperset(map(type, values)) and np.array_equal(batch[name].ravel(), values, equal_nan=True)
        for name, (values, _) in value.items()
    )
