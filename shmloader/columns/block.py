"""A table laid out in shared memory, and rows picked from many such blocks at once.

    header   int64s: the schema's key, where its pickle starts and its size; then four for each column:
             where its data starts, where its records start, records per row (0 or 1), bytes per row
    records  int64s: a start and a shape, once for a column of one shape and else for each row
    data     the rows end to end

Offsets count from the block's start. A column whose rows were written straight to the ring has no data
here: its offset is -1, and its records hold addresses. Picking rows reads all headers with a few NumPy
calls, so it does no Python work for each block.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np
import xxhash

from shmloader.arrays import Bytes, Ints, bounds_of, round_up
from shmloader.columns import pickling
from shmloader.columns.capture import table_of
from shmloader.columns.column import LARGE_ROW, Column
from shmloader.columns.merging import merged_alike
from shmloader.columns.table import Schema, Table

_LEAD, _PER_COLUMN, _IN_RING = 3, 4, -1


class Layout:
    """Where everything of some tables with one schema goes, in a block at `address`."""

    def __init__(self, tables: Sequence[Table], address: int, ring: Bytes) -> None:
        key, self._schema = _pickled(tables[0].schema)
        self._columns = list(zip(*(table.columns for table in tables), strict=True))
        self._records = [_records(pieces, ring) for pieces in self._columns]
        records_at = 8 * (_LEAD + _PER_COLUMN * len(self._columns))
        schema_at = records_at + sum(records.nbytes for records in self._records)
        self._header = [key, schema_at, len(self._schema)]
        end = schema_at + len(self._schema)
        for pieces, records in zip(self._columns, self._records, strict=True):
            each_row = len(records) > 1
            stride = 0 if each_row else pieces[0].row_bytes() or 0
            data_at = _IN_RING
            if pieces[0].data is not ring:
                # At a multiple of the row size, one `take` can gather from all blocks of the ring.
                data_at = round_up(address + end, stride if 0 < stride < LARGE_ROW else 64) - address
                end = data_at + sum(piece.nbytes() for piece in pieces)
            self._header += [data_at, records_at, each_row, stride]
            records_at += records.nbytes
        self.size = round_up(end)

    def write(self, out: Bytes) -> None:
        schema_at = self._header[1]
        words = [np.array(self._header, np.int64), *(records.ravel() for records in self._records)]
        np.concatenate(words, out=out[:schema_at].view(np.int64))
        out.data[schema_at : schema_at + len(self._schema)] = self._schema
        for pieces, at in zip(self._columns, self._header[_LEAD::_PER_COLUMN], strict=True):
            for piece in pieces if at != _IN_RING else ():
                piece.copy_to(out[at : (at := at + piece.nbytes())])


def _records(pieces: Sequence[Column], ring: Bytes) -> Ints:
    first = pieces[0]
    if first.data is not ring and all(isinstance(p.shape, tuple) and p.shape == first.shape for p in pieces):
        return np.array([[0, *first.shape]], np.int64)
    if first.data is ring:
        starts = np.concatenate([piece.row_starts() for piece in pieces])
    else:
        starts = bounds_of(np.concatenate([piece.sizes() for piece in pieces]))[:-1]
    records, at = np.empty((len(starts), 1 + first.ndim), np.int64), 0
    records[:, 0] = starts
    for piece in pieces:
        records[at : (at := at + piece.count), 1:] = piece.shape
    return records


def pick(
    ring: Bytes,
    addresses: Ints,
    blocks: Ints,
    rows: Ints,
    spilled: Mapping[int, bytes],
    finish: Callable[[Table], Table],
) -> Table:
    """Row `rows[i]` of the block at `addresses[blocks[i]]`, for each i.

    Blocks that found no room in the ring are in `spilled`. `finish` sees each table of one schema.
    """
    keys = ring[: len(ring) // 8 * 8].view(np.int64)[addresses >> 3]
    keys[list(spilled)] = -1 - np.array(list(spilled), np.int64)
    if not spilled and (keys == keys[0]).all():
        return finish(_pick_alike(ring, ring, addresses, blocks, rows))
    tables, places = [], []
    for key in np.unique(keys[blocks]).tolist():
        places.append(np.flatnonzero(keys[blocks] == key))
        memory = ring if key >= 0 else np.frombuffer(spilled[-1 - key], np.uint8)
        own = addresses[blocks[places[-1]]]
        tables.append(finish(_pick_alike(ring, memory, own, np.arange(len(own)), rows[places[-1]])))
    if len(tables) == 1:
        return tables[0]
    order = np.argsort(np.concatenate(places))
    if all(table.schema == tables[0].schema for table in tables):
        return merged_alike(tables, order)
    samples = [sample for table in tables for sample in table.samples(borrow=True)]
    merged = table_of(samples[i] for i in order.tolist())
    assert merged is not None
    return merged


def _pick_alike(ring: Bytes, memory: Bytes, addresses: Ints, blocks: Ints, rows: Ints) -> Table:
    words = memory[: len(memory) // 8 * 8].view(np.int64)
    first = int(addresses[0])
    _, schema_at, schema_size = words[first >> 3 :][:_LEAD].tolist()
    schema = _unpickled(memory[first + schema_at :][:schema_size].tobytes())
    headers = words[(addresses >> 3)[:, None] + np.arange(_LEAD, _LEAD + _PER_COLUMN * len(schema.leaves))]
    columns = []
    for i, leaf in enumerate(schema.leaves):
        data_at, records_at, each_row, stride = headers[:, _PER_COLUMN * i : _PER_COLUMN * (i + 1)].T
        in_ring = data_at == _IN_RING
        bases = np.where(in_ring, 0, addresses + data_at)
        record = (addresses + records_at) >> 3
        shapes = words[record[:, None] + np.arange(1, 1 + leaf.ndim)]
        unit = 1
        if each_row.any() or (shapes != shapes[0]).any():
            is_all_ragged = each_row.all()
            record = record[blocks] + rows * (
                1 + leaf.ndim if is_all_ragged else (each_row * (1 + leaf.ndim))[blocks]
            )
            starts, shapes = bases[blocks] + words.take(record), np.empty((len(rows), leaf.ndim), np.int64)
            for axis in range(leaf.ndim):  # twice as fast as one gather of whole records
                shapes[:, axis] = words[1 + axis :].take(record)
            starts = starts if is_all_ragged else starts + rows * stride[blocks]
        else:
            size, bases = int(stride.max()), bases + words[record]
            unit = size if size and not (bases % size).any() else 1
            starts = (bases // unit)[blocks] + (rows if unit == size else rows * size)
        shape = tuple(shapes[0].tolist()) if (shapes == shapes[0]).all() else shapes
        columns.append(Column(leaf.dtype, len(rows), shape, ring if in_ring[0] else memory, starts, unit))
    return Table(schema, len(rows), columns)


@lru_cache(maxsize=256)
def _pickled(schema: Schema) -> tuple[int, bytes]:
    # The key comes from the repr, since equal schemas need not pickle to equal bytes.
    return xxhash.xxh3_64_intdigest(repr(schema).encode()) >> 1, pickling.dumps(schema)


@lru_cache(maxsize=256)
def _unpickled(data: bytes) -> Schema:
    schema: Schema = pickle.loads(data)
    return schema
