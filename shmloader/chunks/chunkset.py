"""Many files as one list of chunks."""

import operator
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from shmloader import checks
from shmloader.arrays import Bytes, Ints, bounds_of
from shmloader.chunks.chunk import Extent, read_chunk, unpack_ints
from shmloader.chunks.fields import Fields, NoSuchField, checked_fields, pick, stored_selection
from shmloader.chunks.finding import find_files
from shmloader.chunks.foreign import read_foreign, survey
from shmloader.chunks.index import Edges, read_index, read_lengths
from shmloader.chunks.mapped import MappedFiles
from shmloader.chunks.members import is_member
from shmloader.chunks.slabs import Slab
from shmloader.chunks.storage import MALFORMED, File, LocalFile, checksum, is_url, name_of, open_file, place
from shmloader.columns.table import Table
from shmloader.columns.tree import leaf_names
from shmloader.errors import ChunkError, ConfigError

LAYOUTS = ("auto", "records", "columns", "pscntk")
OURS, EMPTY = "shmloader", "empty"

_PARALLEL_REQUESTS = 16
_LINE = len(Extent._fields) + 1


class _Survey(NamedTuple):
    layout: str
    size: int
    lines: "array[int]"
    """For each chunk, its `Extent` and then its decoded bytes."""
    slabs: Mapping[int, Slab] = {}


class ChunkSet:
    """The chunks of some files, in order. It pickles cheaply, and keeps no file open between calls."""

    def __init__(self, paths: Any, *, fields: Any = None, layout: str = "auto") -> None:
        checks.one_of("layout", layout, LAYOUTS)
        self.fields = checked_fields(fields)
        self.paths = find_files(paths)
        surveys = _survey_all(self.paths, self.fields, layout)
        self.layouts = [found.layout for found in surveys]
        self.file_sizes = [found.size for found in surveys]
        self._slabs = {(i, at): slab for i, found in enumerate(surveys) for at, slab in found.slabs.items()}
        if not any(self.file_sizes):
            raise ChunkError(f"{place(self.paths[0], 0)}: the file is empty, and no other holds data")
        self._lines = np.frombuffer(b"".join(found.lines for found in surveys), np.uint64).reshape(-1, _LINE)
        self.files: Ints = np.repeat(
            np.arange(len(surveys)), [len(found.lines) // _LINE for found in surveys]
        )
        """The file of each chunk."""
        self.counts: Ints = self._lines[:, Extent._fields.index("samples")].astype(np.int64)
        self.nbytes: Ints = self._lines[:, -1].astype(np.int64)
        if self.fields and len(self.files) and self.layouts[self.files[0]] != OURS:
            self.read(0)  # a misspelt field should show now

    def fingerprint(self) -> str:
        digest = xxh3_128(repr((self.fields, sorted(set(self.layouts) - {EMPTY}))).encode())
        digest.update(self.counts.tobytes())
        digest.update(self._lines[:, Extent._fields.index("checksum")].tobytes())
        return digest.hexdigest()

    def where(self, chunk: int) -> str:
        return place(self.paths[self.files[chunk]], self._extent(chunk).offset)

    def read(self, chunk: int, *, leave_large: bool = False, defer: bool = False) -> Table:
        """The chunk's samples, verified. The table owns its memory, which may be read-only.

        With `leave_large`, large rows of an uncompressed local file stay there, behind `Filed` columns.
        With `defer`, its long columns are read and verified only as they are copied.
        """
        number, extent = int(self.files[chunk]), self._extent(chunk)
        with open_file(self.paths[number]) as file:
            try:
                if self.layouts[number] == OURS:
                    is_local = isinstance(file, LocalFile)
                    leave_in = number if leave_large and is_local else None
                    return read_chunk(file, extent, self.fields, leave_in, defer and is_local)
                slab = self._slabs.get((number, extent.offset))
                table = read_foreign(file, extent, self.layouts[number], slab)
                return pick(table, self.fields) if self.fields else table
            except NoSuchField as error:
                raise ConfigError(f"{self.where(chunk)}: {error}") from None
            except MALFORMED as error:
                raise file.malformed(extent.offset, "a chunk", error) from error

    def read_rows(self, locators: Ints, sizes: Ints, out: Bytes, maps: MappedFiles | None = None) -> None:
        """Read and verify the rows that `leave_large` left, end to end into `out`."""
        starts = bounds_of(sizes)[:-1]
        order = np.lexsort((locators[:, 1], locators[:, 0]))
        rows = np.column_stack([locators, starts, sizes])[order].view(np.uint64).tolist()
        memory = out.data
        for number, in_file in groupby(rows, key=operator.itemgetter(0)):
            mapped = maps.view(self.paths[number]) if maps else b""
            for _, offset, expected, start, size in in_file:
                row = memory[start : start + size]
                if offset + size <= len(mapped):
                    row[:] = mapped[offset : offset + size]
                    if checksum(row) == expected:
                        continue
                with LocalFile(self.paths[number]) as file:
                    file.read_into(offset, row)
                    file.check(offset, row, expected, "a row")

    def lengths(self, fields: Sequence[str]) -> Ints | None:
        """For each sample, the longest first axis among the fields. None if damage hides some.

        The index has those of arrays and lists of numbers. For all else, the chunks are read.
        """
        lengths = np.empty(self.counts.sum(), np.int64)
        bounds = bounds_of(self.counts).tolist()
        try:
            for chunk, known in enumerate(self._indexed_lengths(fields)):
                own = self.read(chunk).lengths(fields) if known is None else known
                lengths[bounds[chunk] : bounds[chunk + 1]] = own
        except ChunkError:
            return None
        return lengths

    def check_index(self, number: int) -> None:
        """Verify the part of a file that no chunk covers."""
        if self.layouts[number] == OURS:
            with open_file(self.paths[number]) as file:
                _lengths_in(file, self._extents_of(number), None, ())

    def chunks_of(self, number: int) -> range:
        """The chunks of one file."""
        return range(*self.files.searchsorted([number, number + 1]).tolist())

    def _extent(self, chunk: int) -> Extent:
        return Extent(*self._lines[chunk].tolist()[:-1])

    def _extents_of(self, number: int) -> list[Extent]:
        return list(map(self._extent, self.chunks_of(number)))

    def _indexed_lengths(self, names: Sequence[str]) -> Iterator[Any]:
        for number, path in enumerate(self.paths):
            extents = self._extents_of(number)
            if self.layouts[number] != OURS:
                yield from [None] * len(extents)
                continue
            with open_file(path) as file:
                lengths = _lengths_in(file, extents, self.fields, names)
            yield from lengths


def _lengths_in(file: File, extents: list[Extent], fields: Fields, names: Sequence[str]) -> list[Any]:
    """For each chunk, what the index has: one length for all samples, an array of them, or None."""
    try:
        index = read_index(file, Edges.of(file))
        if [entry.extent for entry in index.entries] != extents:
            raise file.error(0, "the file has changed since it was opened")
        lengths: list[Any] = []
        for entry, listed in zip(index.entries, read_lengths(file, index), strict=True):
            columns = _columns_named(entry.schema, fields, tuple(names))
            named = [None if column is None else listed[column] for column in columns]
            if None in named or not named:
                lengths.append(None)
            else:
                each = [
                    unpack_ints(n, entry.extent.samples)
                    if isinstance(n, bytes)
                    else np.int64(operator.index(n or 0))
                    for n in named
                ]
                lengths.append(reduce(np.maximum, each))
    except MALFORMED as error:
        raise file.malformed(0, "the list of lengths", error) from error
    return lengths


@lru_cache(maxsize=256)
def _columns_named(schema: bytes, fields: Fields, names: tuple[str, ...]) -> list[int | None]:
    selection = stored_selection(schema, fields)
    spellings = zip(leaf_names(selection.schema.tree), selection.columns, strict=True)
    by_name = {} if selection.buried else {name: column for own, column in spellings for name in own}
    return list(map(by_name.get, names))


def _survey_all(paths: list[str], fields: Fields, layout: str) -> list[_Survey]:
    if not any(map(is_url, paths)):
        return [_survey(path, fields, layout) for path in paths]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        return list(pool.map(lambda path: _survey(path, fields, layout), paths))


def _survey(path: str, fields: Fields, layout: str) -> _Survey:
    lines = array("Q")
    with open_file(path) as file:
        edges = Edges.of(file)
        if not edges.is_ours() and is_member(name_of(path)):
            state = "cut short or damaged" if edges.size else "empty"
            raise file.error(0, f"the file is {state}, but write_chunks made it. Restore or rewrite it.")
        if not edges.size:
            return _Survey(EMPTY, 0, lines)
        if not edges.is_ours():
            layout, extents, slabs = survey(file, edges, layout)
            for extent in extents:
                lines.extend((*extent, extent.size))  # what it decodes to is not known yet
            return _Survey(layout, edges.size, lines, slabs)
        try:
            for extent, schema, column_bytes in read_index(file, edges).entries:
                columns = stored_selection(schema, fields).columns
                lines.extend((*extent, sum(map(column_bytes.__getitem__, columns))))
        except NoSuchField as error:
            raise ConfigError(f"{path}: {error}") from None
        except MALFORMED as error:
            raise file.malformed(edges.size, "the index that ends here", error) from error
    return _Survey(OURS, edges.size, lines)
