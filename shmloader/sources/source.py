"""What all sources share, and the functions that can be applied to one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

from shmloader import checks
from shmloader.plan import outline

_LOADERS_OPTIONS = {
    "batch": "batch_size=32",
    "prefetch": "prefetch_batches=8",
    "repeat": "batches_per_epoch=1000",
    "shard": "partition=(rank, world_size)",
    "shuffle": "shuffle=True",
}
"""For the stages that other libraries chain as methods."""


class Step(NamedTuple):
    kind: Literal["map", "filter", "flat_map", "Buckets"]
    fn: Callable[[Any], Any]

    def __str__(self) -> str:
        return f"{self.kind}({name_of(self.fn)})"


class Source(ABC):
    """An immutable recipe for samples.

    Make one with a `from_...` function or `mix`, and pass it to a `Loader`.
    """

    def map(self, fn: Callable[[Any], Any]) -> "Source":
        """Replace each sample with `fn(sample)`. It runs on all workers."""
        return self.then(Step("map", fn))

    def filter(self, fn: Callable[[Any], object]) -> "Source":
        """Keep the samples for which `fn(sample)` is true. Batches stay full."""
        return self.then(Step("filter", fn))

    def flat_map(self, fn: Callable[[Any], Iterable[Any]]) -> "Source":
        """Replace each sample with those in `fn(sample)`, which are all in memory at once."""
        return self.then(Step("flat_map", fn))

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} is only a recipe: for its samples, loop over Loader(source)")

    def __len__(self) -> int:
        """The number of samples. Raises TypeError where only reading would tell."""
        count = self.describe([], None).count()
        if count is None:
            raise TypeError(f"the number of samples in {self!r} is known only after reading it")
        return count

    def __bool__(self) -> bool:
        return True

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if option := _LOADERS_OPTIONS.get(name):
                raise AttributeError(f"a source has no method {name!r}: use Loader(source, {option})")
            return object.__getattribute__(self, name)

    def then(self, step: Step) -> "Source":
        checks.function(f"{step.kind}'s argument", step.fn)
        return Mapped(self, (step,))

    def for_workers(self) -> "Source":
        """The same source, whose pickle leaves out what only the caller uses."""
        return self

    def describe(self, parts: list["Source"], length_fields: Sequence[str] | None) -> outline.Outline:
        """Describe this source to the plan, and add it and all that it is made of to `parts`."""
        parts.append(self)
        return self._describe(len(parts) - 1, parts, length_fields)

    @abstractmethod
    def _describe(
        self, number: int, parts: list["Source"], length_fields: Sequence[str] | None
    ) -> outline.Outline: ...

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON that differs for other data, but not for the same data in another place."""

    def locate(self, shard: int | None, position: int) -> str:
        """A sample's place, in words."""
        return f"at sample {position}"


@dataclass(frozen=True, eq=False, repr=False)
class Mapped(Source):
    parent: Source
    steps: tuple[Step, ...]

    def __repr__(self) -> str:
        return ".".join([repr(self.parent), *map(str, self.steps)])

    def then(self, step: Step) -> Source:
        checks.function(f"{step.kind}'s argument", step.fn)
        return Mapped(self.parent, (*self.steps, step))

    def for_workers(self) -> Source:
        return Mapped(self.parent.for_workers(), self.steps)

    def _describe(
        self, number: int, parts: list[Source], length_fields: Sequence[str] | None
    ) -> outline.Outline:
        one_to_one = all(step.kind in ("map", "Buckets") for step in self.steps)
        return outline.Mapped(number, self.parent.describe(parts, None), one_to_one)

    def identity(self) -> dict[str, Any]:
        return {**self.parent.identity(), "functions": [step.kind for step in self.steps]}


def name_of(fn: Any) -> str:
    fn = getattr(fn, "func", fn)
    return str(getattr(fn, "__name__", type(fn).__name__))
