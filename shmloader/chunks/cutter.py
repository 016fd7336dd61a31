"""Gather samples and batches into chunks of about one size."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from shmloader import checks
from shmloader.arrays import Array, bytes_of, round_up, view_as
from shmloader.chunks.chunk import Encoded, encode_chunk
from shmloader.chunks.limits import MAX_CHUNK_BYTES, MAX_NESTING, MAX_RECORD
from shmloader.chunks.schemas import encode_schema
from shmloader.chunks.values import OBJECTS
from shmloader.columns.batches import table_of_batch
from shmloader.columns.capture import Capture
from shmloader.columns.column import LARGE_ROW
from shmloader.columns.table import Table
from shmloader.errors import ConfigError, SampleError

CHUNK_BYTES = 1 << 20

_LEAST_SAMPLE = 8  # what an empty sample counts for, which bounds the samples in a chunk
_LONGEST_STRIDE = 128


def checked_chunk_bytes(chunk_bytes: int | str) -> int:
    if (size := checks.byte_count("chunk_bytes", chunk_bytes)) > MAX_CHUNK_BYTES:
        raise ConfigError(f"chunk_bytes must be at most {MAX_CHUNK_BYTES >> 30} GiB, not {chunk_bytes!r}")
    return size


class _Arena:
    """Large arrays wait here. Fresh memory for each would cost more than writing them does."""

    def __init__(self, is_written_at_once: Callable[[int], bool]) -> None:
        self._is_written_at_once = is_written_at_once
        self._own = np.empty(0, np.uint8)
        self.clear()

    def clear(self) -> None:
        self.memory, self._used = self._own, 0

    def takes(self, nbytes: int, leaf: int) -> bool:
        return nbytes >= LARGE_ROW

    def put(self, array: Array, leaf: int) -> int:
        start = round_up(self._used)
        end = start + array.nbytes
        if not start and array.flags.c_contiguous and self._is_written_at_once(end):
            self.memory = bytes_of(array)
        else:
            if end > len(self._own):
                self._own = np.empty(max(end, 2 * start), np.uint8)
            if self.memory is not self._own:
                self._own[: self._used], self.memory = self.memory[: self._used], self._own
            view_as(self.memory[start:end], array.dtype, array.shape)[...] = array
        self._used = end
        return start


class Cutter:
    emit: Callable[[Encoded], None]
    """Set by the writer once the options have passed, so that a bad one leaves nothing on disk."""

    def __init__(self, chunk_bytes: int | str, compression: str | None) -> None:
        self._chunk_bytes = checked_chunk_bytes(chunk_bytes)
        self._compressor = _compressor_for(compression)
        self._arena = _Arena(lambda nbytes: self._stride == 1 and nbytes >= self._chunk_bytes)
        self._capture = Capture(OBJECTS, self._arena)
        self._captured = 0
        self._stride = 1
        """How many samples are captured before they are weighed."""
        self._waiting: list[Table] = []
        self._room = self._chunk_bytes
        self.intact = True
        """False once samples that were accepted have been lost to an error."""

    def write(self, sample: Any) -> None:
        try:
            self._capture.add((sample,))
        except RecursionError:
            raise _too_deep() from None
        self._captured += 1
        if self._captured >= self._stride:
            self._collect()

    def write_all(self, samples: Iterable[Any]) -> None:
        """As `write` for each, but faster. After an error the cutter is not intact."""
        samples = iter(samples)
        self._collect()
        while True:
            self.intact = False
            stride, numbers = self._stride, iter(range(self._stride))
            self._capture.add(sample for sample, _ in zip(islice(samples, stride), numbers, strict=False))
            self._captured = next(numbers, stride)
            self.intact, ended = True, self._captured < stride
            self._collect()
            if ended:
                return

    def write_batch(self, batch: Any) -> None:
        if (table := table_of_batch(batch, OBJECTS)) is not None:
            self.write_table(table)

    def write_table(self, table: Table) -> None:
        self._collect()
        self.intact = False
        self._add(table, borrowed=True)
        self.intact = True

    def finish(self) -> None:
        self._collect()
        self._cut()

    def _collect(self) -> None:
        if not self.intact:
            raise SampleError("an earlier write failed and lost samples, so this writer cannot go on")
        self.intact = False
        table = self._capture.flush()
        if (0 if table is None else table.count) != self._captured:
            raise _too_deep()  # only then can a captured sample fail to move to a column of values
        self._captured = 0
        if table is not None:
            largest = self._add(table, borrowed=False)
            self._stride = min(-(-self._room // largest), 2 * self._stride, _LONGEST_STRIDE)
        self.intact = True

    def _add(self, table: Table, borrowed: bool) -> int:
        """Emit the chunks that the table fills and keep the rest. Return its largest sample's size."""
        if self._waiting and self._waiting[0].schema != table.schema:
            self._cut()
            borrowed = True  # a cut frees the arena
        sizes = np.maximum(Table(table.schema, table.count, table.columns).sizes(), _LEAST_SAMPLE)
        if (largest := int(sizes.max())) > MAX_RECORD:
            raise SampleError(f"a sample of {largest:,} bytes is past the limit of {MAX_RECORD >> 30} GiB")
        ends, start, done = sizes.cumsum(), 0, 0
        while ends[-1] - done >= self._room:
            stop = int(ends.searchsorted(done + self._room)) + 1
            self._waiting.append(_slice(table, start, stop))
            self._cut()
            start, done, borrowed = stop, int(ends[stop - 1]), True
        if start < table.count:
            rest = _slice(table, start, table.count)
            if borrowed:
                rest = Table(rest.schema, rest.count, [column.copy() for column in rest.columns])
            self._waiting.append(rest)
            self._room -= int(ends[-1]) - done
        return largest

    def _cut(self) -> None:
        if not self._waiting:
            return
        try:
            schema = encode_schema(self._waiting[0].schema)
        except (TypeError, ValueError) as error:
            raise SampleError(f"a sample cannot be stored: {error}") from error
        self.emit(encode_chunk(schema, self._waiting, self._compressor))
        self._waiting, self._room = [], self._chunk_bytes
        self._arena.clear()
        if self._capture.widened:  # one odd sample should not slow down all later chunks
            self._capture = Capture(OBJECTS, self._arena)


def _slice(table: Table, start: int, stop: int) -> Table:
    """Like `Table.take`, but rows that lie end to end are known to, and so are written in one piece."""
    if stop - start == table.count:
        return table
    columns = []
    for column in table.columns:
        if column.starts is None and (size := column.row_bytes()) is not None:
            columns.append(replace(column, count=stop - start, data=column.data[start * size : stop * size]))
        else:
            columns.append(column.take(slice(start, stop)))
    return Table(table.schema, stop - start, columns)


def _compressor_for(compression: str | None) -> Any:
    checks.one_of("compression", compression, (None, "zstd"))
    if compression is None:
        return None
    import zstandard

    return zstandard.ZstdCompressor()


def _too_deep() -> SampleError:
    return SampleError(f"a sample holds itself, or nests deeper than the limit of {MAX_NESTING}")
