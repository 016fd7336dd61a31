"""The layouts of other programs' MessagePack."""

import math
import struct
from itertools import pairwise
from typing import Any

import msgpack
import numpy as np

from shmloader.arrays import Array
from shmloader.chunks.chunk import Extent
from shmloader.chunks.conventions import revive, unpack
from shmloader.chunks.index import Edges
from shmloader.chunks.limits import MAX_ITEMS
from shmloader.chunks.records import table_of_records
from shmloader.chunks.scanning import Run, record_ends, scan
from shmloader.chunks.sniffing import other_format
from shmloader.chunks.storage import MALFORMED, File
from shmloader.chunks.values import OBJECTS
from shmloader.columns.batches import batch_length, table_of_batch
from shmloader.columns.table import Table


def survey(file: File, edges: Edges, layout: str) -> tuple[str, list[tuple[Extent, int]]]:
    """The file's layout, and its chunks with about how many bytes each decodes to."""
    if (other := other_format(edges.first, guess=layout == "auto")) is not None:
        raise file.error(0, f"the file is not MessagePack: it is {other}")
    if layout == "auto" and _starts_like_pscntk(edges.first):
        runs = scan(file, edges.size, edges.first, singly=True)
        layout = "pscntk" if _is_pscntk(file, runs[0]) else "records"
    elif layout not in ("auto", "records"):
        runs = scan(file, edges.size, edges.first, singly=True)
    if layout in ("auto", "records"):
        runs = scan(file, edges.size, edges.first)
        return "records", [(_extent(run, run.objects), run.size) for run in runs]
    counted = [(run, _count(file, run, layout)) for run in runs]
    return layout, [(_extent(run, count), run.size) for run, count in counted if count]


def read_foreign(file: File, extent: Extent, layout: str) -> Table:
    data = file.read(extent.offset, extent.size)
    file.check(extent.offset, data, extent.checksum, "what was here when the file was opened")
    if layout != "records":
        table = table_of_batch(_batch(unpack(data), layout), OBJECTS)
        assert table is not None
        return table
    if extent.samples == 1:
        return table_of_records([unpack(data)])
    try:
        return table_of_records(unpack(struct.pack(">BI", 0xDD, extent.samples) + data))
    except MALFORMED:
        _blame_record(file, extent.offset, data)
        raise


def _blame_record(file: File, offset: int, data: bytes) -> None:
    """Raise for the first record that is at fault by itself, with its own offset."""
    for start, end in pairwise([0, *record_ends(file, offset, data)]):
        try:
            revive(unpack(data[start:end]))
        except MALFORMED as error:
            raise file.malformed(offset + start, "a record", error) from error


def _extent(run: Run, samples: int) -> Extent:
    return Extent(run.offset, run.size, run.size, samples, run.checksum)


def _count(file: File, run: Run, layout: str) -> int:
    try:
        count = batch_length(_batch(unpack(file.read(run.offset, run.size)), layout))
        if count > MAX_ITEMS:
            raise ValueError(f"it holds {count:,} samples, past the limit of {MAX_ITEMS:,}")
    except MALFORMED as error:
        raise file.malformed(run.offset, f"a chunk in the layout {layout!r}", error) from error
    return count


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
    """A cheap test that spares ordinary records a second scan: a map that starts with a pair of lists."""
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


def _is_pscntk(file: File, run: Run) -> bool:
    """Whether the first map has PSCNTK's form, and values that float32 holds exactly."""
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
