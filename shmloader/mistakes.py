"""Answer an option that `Loader` lacks with the one that does its job."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import ParamSpec

from shmloader.errors import ConfigError

P = ParamSpec("P")

_OF_OTHER_LOADERS = {
    "batch_sampler": "use batch_size with from_sequence(data, sampler=...), or buckets=Buckets(...)",
    "batchify_fn": "use collate",
    "buffer_size": "use shuffle=<samples> for the window, or prefetch_samples for the queue",
    "collate_fn": "use collate",
    "dataset": "pass the data as the first argument",
    "device": "use shmloader.torch.TorchLoader(source, device=...)",
    "drop_last": 'use last_batch="drop"',
    "drop_remainder": 'use last_batch="drop"',
    "generator": "use seed",
    "in_order": "use ordered",
    "max_tokens": "use buckets=Buckets(field, max_tokens=...)",
    "multiprocessing_context": "use start_method",
    "num_epochs": "loop over the loader once for each epoch, or use loader.forever()",
    "persistent_workers": "leave it out, since workers always persist",
    "pin_memory": "leave it out, since shmloader.torch.TorchLoader(source, device=...) sees to the copy",
    "prefetch_factor": "use prefetch_batches, which counts for all workers together",
    "rank": "use partition=(rank, world_size)",
    "sampler": "use from_sequence(data, sampler=...), or partition in place of a DistributedSampler",
    "shards": "use from_generator(fn, shards=...)",
    "transform": "use source.map(fn) for samples, or map_batch for batches",
    "worker_count": "use num_workers",
    "worker_init_fn": "leave it out, since random generators are seeded for you",
    "world_size": "use partition=(rank, world_size)",
}


class ArgumentError(ConfigError, TypeError):
    """Also a TypeError, as Python would have raised."""


def explaining_unknown_options(init: Callable[P, None]) -> Callable[P, None]:
    """A decorator, and not `**unknown`, so that editors and type checkers still catch them too."""
    known = inspect.signature(init).parameters.keys() - {"self"}

    @functools.wraps(init)
    def checked(*args: P.args, **options: P.kwargs) -> None:
        if len(args) > 2:
            raise ArgumentError("Loader's options go by name: Loader(source, batch_size=32)")
        if unknown := [name for name in options if name not in known]:
            raise ArgumentError(
                " ".join(f"Loader has no option {name!r}: {_advice(name, known)}." for name in unknown)
            )
        init(*args, **options)

    return checked


def _advice(name: str, known: Collection[str]) -> str:
    if name in _OF_OTHER_LOADERS:
        return _OF_OTHER_LOADERS[name]
    close = difflib.get_close_matches(name, known, 1)
    return f"you may mean {close[0]}" if close else f"it has {', '.join(sorted(known))}"
