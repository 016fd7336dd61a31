"""Sources whose samples can be had by index."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from shmloader.arrays import Ints, bounds_of
from shmloader.chunks import ChunkSet
from shmloader.columns import tensors
from shmloader.columns.batches import batch_length, table_of_batch
from shmloader.columns.table import Table
from shmloader.columns.tree import Node, open_container, walk
from shmloader.errors import ConfigError, SampleError
from shmloader.plan import outline
from shmloader.sources.identity import digest_of
from shmloader.sources.source import Source


@dataclass(frozen=True, eq=False, repr=False)
class InArrays(Source):
    arrays: Any
    count: int

    def __repr__(self) -> str:
        return f"from_arrays(<{self.count} samples>)"

    def __reduce__(self) -> tuple[Any, ...]:
        return InArrays, (self.arrays, self.count)

    def table(self, indices: Ints) -> Table:
        table = self._whole.take(indices) if self._whole else table_of_batch(_rows(self.arrays, indices))
        assert table is not None
        return table

    @cached_property
    def _whole(self) -> Table | None:
        """All samples, if their rows can be gathered from where they lie."""
        leaves = [value for _, value, is_leaf in walk(self.arrays) if is_leaf]
        arrays = [tensors.to_array(leaf[:2]) if tensors.is_dense_tensor(leaf) else leaf for leaf in leaves]
        plain = (
            isinstance(array, np.ndarray)
            and array.flags.c_contiguous
            and not array.dtype.metadata
            and array.dtype.kind not in "OSUT"
            for array in arrays
        )
        return table_of_batch(self.arrays) if all(plain) else None

    def _describe(
        self, number: int, parts: list[Source], length_fields: Sequence[str] | None
    ) -> outline.Outline:
        first = table_of_batch(_rows(self.arrays, np.arange(min(self.count, 1))))
        result = outline.Arrays(number, self.count, int(first.sizes()[0]) if first else 0)
        has_one_shape = all(
            getattr(value, "ndim", 0) > 1
            for names, value, _ in walk(self.arrays)
            if set(names) & set(length_fields or ())
        )
        if first and length_fields and has_one_shape:
            result.lengths = np.broadcast_to(first.lengths(length_fields), self.count)
        return result

    def identity(self) -> dict[str, Any]:
        return {"kind": "arrays", "samples": self.count, "content": digest_of(self.arrays)}


def _rows(value: Any, indices: Ints) -> Any:
    return _map_fields(
        lambda field: field[indices] if hasattr(field, "ndim") else [field[i] for i in indices.tolist()],
        value,
    )


def _map_fields(convert: Callable[[Any], Any], value: Any) -> Any:
    if (opened := open_container(value)) is None:
        return convert(value)
    container, fields = opened
    return Node(container, tuple(fields), ()).build([_map_fields(convert, each) for each in fields.values()])


def _by_position(field: Any) -> Any:
    """pandas would look rows up by label, and JAX would have to start in every worker."""
    if isinstance(field, np.ndarray) or tensors.is_tensor(field):
        return field
    return np.asarray(field) if hasattr(field, "to_numpy") or hasattr(field, "__dlpack__") else field


@dataclass(frozen=True, eq=False, repr=False)
class InSequence(Source):
    data: Any
    sampler: Iterable[int] | None = None

    def __repr__(self) -> str:
        sampler = "" if self.sampler is None else f", sampler=<{type(self.sampler).__name__}>"
        return f"from_sequence(<{type(self.data).__name__} of {len(self.data)}>{sampler})"

    def for_workers(self) -> Source:
        return _SamplerStaysHere(self.data, self.sampler)

    def _describe(
        self, number: int, parts: list[Source], length_fields: Sequence[str] | None
    ) -> outline.Outline:
        sized = self.data if self.sampler is None else self.sampler
        return outline.Items(
            number, len(sized) if isinstance(sized, Sized) else None, self.sampler is not None
        )

    def identity(self) -> dict[str, Any]:
        # A data set class is not asked for items here: that would run its code in the caller.
        content = digest_of(self.data) if isinstance(self.data, list | tuple | range | np.ndarray) else None
        return {
            "kind": "sequence",
            "samples": len(self.data),
            "content": content,
            "sampler": self.sampler is not None,
        }

    def locate(self, shard: int | None, position: int) -> str:
        return f"at index {position}"


class _SamplerStaysHere(InSequence):
    def __reduce__(self) -> tuple[Any, ...]:
        return InSequence, (self.data,)


@dataclass(frozen=True, eq=False, repr=False)
class InChunks(Source):
    chunks: ChunkSet

    def __repr__(self) -> str:
        return f"from_chunks(<{len(self.chunks.paths)} files, {len(self)} samples>)"

    @cached_property
    def _bounds(self) -> Ints:
        return bounds_of(self.chunks.counts)

    def chunks_of(self, indices: list[int]) -> tuple[list[int], list[int]]:
        """The chunk that holds each sample, and the sample's row in it."""
        chunks = self._bounds.searchsorted(indices, "right") - 1
        return chunks.tolist(), (indices - self._bounds[chunks]).tolist()

    def _describe(
        self, number: int, parts: list[Source], length_fields: Sequence[str] | None
    ) -> outline.Outline:
        counts = self.chunks.counts
        lengths = self.chunks.lengths(length_fields) if length_fields else None
        return outline.Chunks(number, int(counts.sum()), counts, self.chunks.nbytes, lengths=lengths)

    def identity(self) -> dict[str, Any]:
        return {"kind": "chunks", "samples": len(self), "content": self.chunks.fingerprint()}

    def locate(self, shard: int | None, position: int) -> str:
        return f"at sample {position}, in the chunk in {self.chunks.where(self.chunks_of([position])[0][0])}"


def from_arrays(arrays: Any) -> Source:
    """The samples along axis 0 of an array, or of a dict or tuple of arrays.

    The arrays are shared with the workers once. A `np.memmap` travels as its path.
    """
    arrays = _map_fields(_by_position, arrays)
    try:
        return InArrays(arrays, batch_length(arrays))
    except SampleError as error:
        raise ConfigError(
            f"from_arrays: {str(error).rstrip('.')}. If each item is one sample, use from_sequence."
        ) from None


def from_sequence(data: Any, *, sampler: Iterable[int] | None = None) -> Source:
    """The items of anything with `__len__` and `__getitem__` or `__getitems__`, such as a PyTorch data set.

    Args:
        data: The sequence. Workers index it.
        sampler: The indices to read, in place of all. The caller iterates it as each epoch begins.
    """
    if not isinstance(data, Sized) or not (hasattr(data, "__getitem__") or hasattr(data, "__getitems__")):
        raise ConfigError(
            "from_sequence needs __len__ and __getitem__, which a "
            f"{type(data).__name__} lacks. Use from_generator."
        )
    if isinstance(data, Mapping) and data and 0 not in data:
        raise ConfigError(
            "from_sequence needs indices, and a mapping has keys. For a dict of arrays use from_arrays."
        )
    if hasattr(data, "iloc"):
        raise ConfigError("pandas indexes by label. For its columns use from_arrays(dict(frame)).")
    if not isinstance(sampler, Iterable | None):
        raise ConfigError(f"sampler must be an iterable of indices, not {sampler!r:.80}")
    return InSequence(data, sampler)


def from_chunks(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    fields: Iterable[str | int] | None = None,
    layout: Literal["auto", "records", "columns", "pscntk"] = "auto",
) -> Source:
    """The samples in MessagePack files: those of `write_chunks`, or other programs'.

    Args:
        paths: A path, folder, glob or URL, or a list of these. Folders and globs are read in natural order.
        fields: Read only these fields.
        layout: How another program's file holds its samples.
    """
    return InChunks(ChunkSet(paths, fields=fields, layout=layout))
