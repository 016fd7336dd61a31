"""The source that a user means by passing the thing itself."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np

from shmloader.columns import tensors
from shmloader.columns.tree import open_container, walk
from shmloader.errors import ConfigError
from shmloader.sources.generators import Generated, Live, from_generator
from shmloader.sources.indexed import from_arrays, from_chunks, from_sequence
from shmloader.sources.source import Source


def as_source(thing: Any) -> Source:
    if isinstance(thing, Source):
        return thing
    if isinstance(thing, str | os.PathLike):
        return from_chunks(thing)
    if (
        isinstance(thing, list | tuple)
        and thing
        and all(isinstance(item, str | os.PathLike) for item in thing)
    ):
        raise ConfigError(
            "a list of strings or paths could be files or samples. "
            "Say which: from_chunks(paths) reads the files, and from_sequence(strings) serves the strings."
        )
    if isinstance(thing, list | tuple) and thing and isinstance(thing[0], Source):
        raise ConfigError("to read several sources, combine them with mix(sources)")
    if isinstance(thing, Mapping) or _holds_only_arrays(thing):
        return from_arrays(thing)
    if isinstance(thing, Iterator):
        return Generated(Live(thing))
    indexable = hasattr(thing, "__getitem__") or hasattr(thing, "__getitems__")
    if indexable and isinstance(thing, Sized) and not _is_iterable_dataset(thing):
        return from_sequence(thing)
    if isinstance(thing, Iterable) and not isinstance(thing, type):
        return Generated(partial(iter, thing))
    if callable(thing):
        return from_generator(thing)
    raise ConfigError(
        f"cannot load samples from a {type(thing).__name__}. Pass a source, a path, arrays, a sequence, "
        "an iterable or a function that returns one."
    )


def _holds_only_arrays(thing: Any) -> bool:
    if isinstance(thing, tuple) and not (thing and _holds_only_arrays(thing[0])):
        return False
    if open_container(thing) is not None and not isinstance(thing, tuple | Mapping):
        return False
    leaves = (value for _, value, is_leaf in walk(thing) if is_leaf)
    return all(isinstance(leaf, np.ndarray) or tensors.is_tensor(leaf) for leaf in leaves)


def _is_iterable_dataset(thing: Any) -> bool:
    """PyTorch's has a `__getitem__` that only raises."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(thing, data.IterableDataset)
