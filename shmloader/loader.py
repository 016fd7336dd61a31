"""The loader that users hold."""

import inspect
import weakref
from collections.abc import Callable, Generator, Mapping
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

from shmloader import checks, state
from shmloader.buckets import Buckets
from shmloader.columns.tree import walk
from shmloader.cursor import NO_BATCHES, BatchInfo, Cursor
from shmloader.errors import ConfigError, LoaderError, LoaderTimeout
from shmloader.mistakes import explaining_unknown_options
from shmloader.options import Pad, Partition, Ragged, Timeout, WhenStarved
from shmloader.recipe import Convert, Recipe, worker_count
from shmloader.sources import as_source
from shmloader.stats import Stats, collect

PadRule = int | float | Pad | Ragged | type[Ragged]
T = TypeVar("T")

_MOST_EMPTY_EPOCHS = 8
"""More than one, because a random filter may let nothing of a tiny source through by chance."""


class FieldSpec(NamedTuple):
    """A field of a batch. For a list, the shape is its length and the dtype is `object`."""

    shape: tuple[int, ...]
    dtype: Any


class _Spec(dict[str, FieldSpec]):
    def __missing__(self, key: Any) -> FieldSpec:
        """A position or an integer key names its field too."""
        if str(key) not in self:
            raise KeyError(key)
        return self[str(key)]


class Loader:
    """Batches of a source's samples, made by worker processes and handed over in shared memory.

    Use it in a `with` block, and loop over it once for each epoch.

    Args:
        source: A `Source`, or the thing itself: a path, arrays, a sequence, an iterable, or a function that
            returns one.
        partition: This process's share of the data: `(rank, world_size)`, "auto" or a `Partition`.
        reuse: How many times to serve each sample that is read, or a `WhenStarved`.
        shuffle: True, or the size of the shuffle's window in samples.
        seed: With the epoch, it fixes the order and every random draw.
        buckets: Batch samples of like length together.
        batch_size: The rows of a batch. None hands on each item as it is.
        last_batch: What becomes of an epoch's short batch.
        pad: How to pad fields whose shapes differ: a value, a `Pad` or `Ragged`, or a dict of these by field.
        collate: Makes a batch of a list of samples, in place of stacking and padding. It runs in workers.
        map_batch: Applied to each batch, in workers.
        batches_per_epoch: Repeat the source without end, and cut epochs of this many batches.
        samples_per_epoch: The same, with an epoch ending on the batch that reaches the next multiple of this.
        num_workers: A count; 0 to run in this process; or "auto" to grow and shrink while running.
        prefetch_samples: How many samples are decoded ahead of the window.
        prefetch_batches: How many batches are ready ahead of the caller.
        memory: The most shared memory to use, in bytes or as "2GiB".
        timeout: The seconds to wait for a batch, or a `Timeout`.
        skip_errors: How many failing samples, shards or chunks an epoch may skip.
        ordered: False takes work as it finishes, and gives up a repeatable order and `state_dict`.
        start_method: "fork" inherits what cannot be pickled, with the hazards of forking.
    """

    _finish: Convert | None = None
    """For subclasses: what workers do to batches just before sending them."""

    @explaining_unknown_options
    def __init__(
        self,
        source: Any,
        *,
        partition: tuple[int, int] | Literal["auto"] | Partition | None = None,
        reuse: int | WhenStarved = 1,
        shuffle: bool | int = False,
        seed: int = 0,
        buckets: Buckets | None = None,
        batch_size: int | None = None,
        last_batch: Literal["keep", "drop", "fill", "roll", "error"] = "keep",
        pad: PadRule | Mapping[Any, PadRule] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        map_batch: Callable[[Any], Any] | None = None,
        batches_per_epoch: int | None = None,
        samples_per_epoch: int | None = None,
        num_workers: int | Literal["auto"] = "auto",
        prefetch_samples: int | None = None,
        prefetch_batches: int | None = None,
        memory: int | str | None = None,
        timeout: float | Timeout | None = None,
        skip_errors: int = 0,
        ordered: bool = True,
        start_method: Literal["spawn", "fork"] = "spawn",
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "source")}
        self._cursor = Cursor(Recipe(as_source(source), options, type(self)._finish), self._converter())
        self._shown = {name: value for name, value in options.items() if value is not _OPTIONS[name].default}
        self._loop: weakref.ref[Epoch[Any]] | None = None
        self._identity: dict[str, Any] | None = None
        weakref.finalize(self, self._cursor.close)

    def _converter(self) -> Convert:
        """For subclasses: what turns batches as they arrive into those to hand out.

        It must not refer to the loader.
        """
        return iter

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._shown.items())
        return f"{type(self).__name__}({self._cursor.recipe.source!r}{options})"

    def __enter__(self) -> Self:
        self._cursor.reopen()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End all processes and free the memory. Batches that you hold stay valid."""
        self._cursor.close()

    def __iter__(self) -> "Epoch[Any]":
        """One epoch, which begins at the first `next`. Each new loop begins the next one."""
        return Epoch(self, self._cursor.take)

    def with_info(self) -> "Epoch[tuple[Any, BatchInfo]]":
        """One epoch of `(batch, info)`. To learn `info.last`, it waits for the batch after."""
        return Epoch(self, self._cursor.take_with_info)

    def forever(self) -> Generator[Any, None, None]:
        """The batches of epoch after epoch."""
        cursor, empty_epochs = self._cursor, 0
        shape = cursor.settings.shape
        # A tiny source rolls through many epochs before it fills a batch.
        while empty_epochs < _MOST_EMPTY_EPOCHS + shape.rolls * shape.rows:
            handed = cursor.handed
            yield from self
            empty_epochs = empty_epochs + 1 if cursor.handed == handed else 0
        raise ConfigError(f"forever() finds no batch in any epoch: {NO_BATCHES}")

    def __len__(self) -> int:
        """The exact number of batches in the epoch. Raises TypeError where that cannot be known."""
        return self._cursor.count(self._is_in_loop())

    def __bool__(self) -> bool:
        return True

    @property
    def batch_size(self) -> int | None:
        """The option of that name."""
        return self._shown.get("batch_size")

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the next."""
        return self._cursor.place.epoch if self._is_in_loop() else self._cursor.next_epoch()

    def set_epoch(self, epoch: int) -> None:
        """Have the next loop serve this epoch.

        If it would anyway, nothing changes, so a loaded position stays.
        """
        epoch = checks.integer("epoch", epoch, 0)
        if epoch != self._cursor.next_epoch():
            self._end_loop("set_epoch has moved the loader to another epoch")
            self._cursor.jump(state.Place.at_start(epoch))

    def peek(self) -> Any:
        """The next batch, which is not consumed."""
        if not self._is_in_loop():
            self._cursor.begin()
        return self._cursor.peek()

    @property
    def spec(self) -> dict[str, FieldSpec]:
        """The shape and dtype of each field of the next batch, by dotted name."""
        return _Spec((names[0], _spec_of(value)) for names, value, is_leaf in walk(self.peek()) if is_leaf)

    def state_dict(self) -> dict[str, Any]:
        """The position just after the last batch handed out. It is small, and safe for JSON."""
        rank, identity = self._identify()
        return state.save(self._cursor.saved_place(), rank, identity)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next loop go on from a saved position. A state from other data or options is refused."""
        rank, identity = self._identify()
        place = state.load(state_dict, rank, identity)
        if state_dict["rank"] != rank:
            setup, epochs = self._cursor.setup()
            if setup.outline.count() is None:
                raise ConfigError(
                    f"the state is rank {state_dict['rank']}'s, and this is rank {rank}. "
                    "Where the number of samples is unknown, each rank must save and load its own."
                )
            place = epochs.of_this_rank(place)
        self._end_loop("load_state_dict has moved the loader to another position")
        self._cursor.jump(place)

    @property
    def num_workers(self) -> int:
        """The number of workers. It can be set while running, also to "auto", and no batch changes."""
        cursor = self._cursor
        if cursor.recipe.workers is not None:
            return cursor.recipe.workers
        report = cursor.feed.ask() if cursor.feed else None
        return report.workers if report else cursor.settings.cores

    @num_workers.setter
    def num_workers(self, count: int | Literal["auto"]) -> None:
        self._cursor.resize(worker_count(count))

    def stats(self) -> Stats:
        """Counters of every stage. Printed, they name the bottleneck and the remedy."""
        return collect(self._cursor)

    def _identify(self) -> tuple[int, dict[str, Any]]:
        """This rank, and all that a saved position depends on."""
        setup = self._cursor.setup()[0]
        if not setup.settings.shape.ordered:
            raise ConfigError(
                "with ordered=False the order depends on timing, so there is no position to save or load. "
                "Use ordered=True, or keep only the epoch and pass it to set_epoch."
            )
        identity = self._identity or self._cursor.recipe.identity(setup)
        self._identity = identity if self._cursor.feed else None  # only opening settles it
        return setup.settings.rank, identity

    def _is_in_loop(self) -> bool:
        return self._open_loop() is not None

    def _open_loop(self) -> "Epoch[Any] | None":
        loop = self._loop() if self._loop else None
        return loop if loop and loop.end is None else None

    def _end_loop(self, reason: str) -> None:
        if loop := self._open_loop():
            loop.end = LoaderError(
                f"this iterator was superseded: {reason}. Use one loop over a loader at a time."
            )


def _spec_of(value: Any) -> FieldSpec:
    if hasattr(value, "dtype"):
        return FieldSpec(tuple(value.shape), value.dtype)
    return FieldSpec((len(value),) if isinstance(value, list) else (), object)


class Epoch(Generic[T]):
    """The iterator of one loop over a loader."""

    def __init__(self, loader: Loader, take: Callable[[], T]) -> None:
        self.end: BaseException | type[StopIteration] | None = None
        """What `next` raises from now on.

        An error stays an error, and never turns into the end of the data.
        """
        self._loader, self._take = loader, take
        self._has_begun = False

    def __repr__(self) -> str:
        return f"<an epoch of {self._loader!r}>"

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self.end is not None:
            raise self.end
        try:
            if not self._has_begun:
                self._begin()
            return self._take()
        except StopIteration:
            self.end = StopIteration
            raise
        except LoaderTimeout:
            raise
        except Exception as error:
            self.end = error if self._has_begun else None
            raise

    def _begin(self) -> None:
        loader = self._loader
        loader._end_loop("a newer loop has begun the next epoch")
        loader._cursor.begin()
        loader._loop, loader._cursor.has_begun, self._has_begun = weakref.ref(self), True, True


_OPTIONS = inspect.signature(Loader).parameters
