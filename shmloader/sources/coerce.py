"""The source that a user means by passing the thing itself."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

from shmloader.errors import ConfigError
from shmloader.sources.generators import Generated, Live, from_generator
from shmloader.sources.indexed import from_arrays, from_chunks, from_sequence
from shmloader.sources.pytorch import from_iterable_dataset
from shmloader.sources.source import Source


def as_source(thing: Any) -> Source:
    if isinstance(thing, Source):
        return thing
    if isinstance(thing, str | os.PathLike):
        return from_chunks(thing)
    listed = thing if isinstance(thing, list | tuple) else ()
    if listed and all(isinstance(item, str | os.PathLike) for item in listed):
        raise ConfigError(
            "a list of strings or paths could be files or samples. "
            "Say which: from_chunks(paths) reads the files, and from_sequence(strings) serves the strings."
        )
    if listed and isinstance(listed[0], Source):
        raise ConfigError("to read several sources, combine them with mix(sources)")
    if isinstance(thing, Mapping) or _is_array(thing) or _is_tuple_of_fields(thing):
        return from_arrays(thing)
    if _is_iterable_dataset(thing):
        return from_iterable_dataset(thing)
    if isinstance(thing, Iterator):
        return Generated(Live(thing))
    indexable = hasattr(thing, "__getitem__") or hasattr(thing, "__getitems__")
    if indexable and isinstance(thing, Sized):
        return from_sequence(thing)
    if isinstance(thing, Iterable) and not isinstance(thing, type):
        return Generated(partial(iter, thing))
    if callable(thing):
        return from_generator(thing)
    raise ConfigError(
        f"cannot load samples from a {type(thing).__name__}. Pass a source, a path, arrays, a sequence, "
        "an iterable or a function that returns one."
    )


def _is_array(thing: Any) -> bool:
    """NumPy's, PyTorch's, JAX's or another library's."""
    return hasattr(thing, "__dlpack__") and not isinstance(thing, type)


def _is_tuple_of_fields(thing: Any) -> bool:
    """`(images, labels)` is one, even if the labels are a list. A tuple of dicts or lists holds samples."""
    return isinstance(thing, tuple) and any(_is_array(item) and item.shape for item in thing)


def _is_iterable_dataset(thing: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(thing, data.IterableDataset)
