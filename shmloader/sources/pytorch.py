"""PyTorch's `IterableDataset`, read as a fixed number of `DataLoader` workers would read it."""

import copy
import gc
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from shmloader import checks
from shmloader.errors import ConfigError
from shmloader.randomness import Dice, global_generators, is_generator, rng
from shmloader.sources.generators import from_generator
from shmloader.sources.source import Source

_END = object()


class WorkerInfo:
    """What `get_worker_info()` returns. Nothing can be divided among workers without reading their number."""

    rng = None
    worker_method = "multiprocessing"

    def __init__(self, shard: int, shards: int, dataset: Any) -> None:
        self.id, self.seed, self.dataset = shard, int(rng().integers(1 << 31)), dataset
        self.was_counted = False
        self._shards = shards

    @property
    def num_workers(self) -> int:
        self.was_counted = True
        return self._shards


class _Share:
    """The generator function of one shard."""

    def __init__(self, dataset: Iterable[Any], shards: int) -> None:
        self.dataset, self.shards = dataset, shards
        is_hugging_face = type(dataset).__module__.startswith("datasets.")
        self._is_told = (
            shards > 1 or not is_hugging_face
        )  # which shuffles otherwise if told even of one worker
        # These decide which samples come, so the loader must not seed them anew: workers often slice one
        # shuffled list, and `shuffle(seed).take(n)` sets a validation set aside.
        self._held = _generators_in(dataset) if shards > 1 or is_hugging_face else {}
        self._held_states = Dice(self._held).save()[: len(self._held)]

    @property
    def __name__(self) -> str:
        return type(self.dataset).__name__

    def __call__(self, shard: int = 0) -> Iterator[Any]:
        from torch.utils.data._utils import worker

        Dice(self._held).restore(self._held_states)
        dataset = copy.copy(self.dataset)  # several shards run in one process, and may each note a position
        info: Any = WorkerInfo(shard, self.shards, dataset)
        samples = _lazily(dataset)
        while True:
            # Only for the data set's own code: `default_collate` would take it as a cue to use /dev/shm.
            outer, worker._worker_info = worker._worker_info, info if self._is_told else None
            try:
                sample = next(samples, _END)
            finally:
                worker._worker_info = outer
            if sample is _END:
                return
            if shard and not info.was_counted:
                raise ConfigError(
                    f"{self.__name__} does not divide its samples by get_worker_info(), so each of the "
                    f"{self.shards} shards would give them all. Leave out `shards`, and move the slow part "
                    "into `.map(...)`."
                )
            yield sample


def _generators_in(dataset: Any) -> dict[str, Any]:
    """The random generators among its attributes, at any depth, apart from the global ones."""
    seen, waiting, found = set(map(id, global_generators().values())), [dataset], []
    while waiting:
        if id(value := waiting.pop()) in seen or issubclass(type(value), type | ModuleType | FunctionType):
            continue
        seen.add(id(value))
        if is_generator(value):
            found.append(value)
        else:
            waiting += [
                each for each in gc.get_referents(value) if type(each) not in (str, bytes, int, float)
            ]
    return {str(number): generator for number, generator in enumerate(found)}


def _lazily(dataset: Iterable[Any]) -> Iterator[Any]:
    samples = iter(dataset)
    while (sample := next(samples, _END)) is not _END:  # `for` would need the iterator to be iterable
        yield sample


def from_iterable_dataset(dataset: Iterable[Any], shards: int = 1, *, interleave: int = 32) -> Source:
    """The samples of a PyTorch or Hugging Face `IterableDataset`.

    Args:
        dataset: Each shard iterates a shallow copy of it.
        shards: For a data set that divides its samples by `get_worker_info()`: the number of workers that it
            is told of. They are read in parallel, by however many processes the loader has.
        interleave: How many shards are open at once.
    """
    if not isinstance(dataset, Iterable):
        raise ConfigError(f"from_iterable_dataset needs __iter__, which a {type(dataset).__name__} lacks")
    shards = checks.integer("shards", shards)
    return from_generator(_Share(dataset, shards), shards if shards > 1 else None, interleave=interleave)
