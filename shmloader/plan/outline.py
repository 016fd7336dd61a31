"""What the plan knows of a source: counts and lengths, but none of its data or code.

`source` numbers each part, and is how a task names it to a worker.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from shmloader.arrays import Ints, bounds_of


@dataclass
class Outline:
    source: int

    def parts(self) -> Iterator["Outline"]:
        yield self

    def count(self, rank: int = 0, world_size: int = 1) -> int | None:
        """The samples in one rank's pass, where that is known."""
        return None

    def known_lengths(self) -> Ints | None:
        """Every sample's length for bucketing, where that is known."""
        return None


@dataclass
class Shards(Outline):
    shards: int
    interleave: int
    replay: bool = True
    in_caller: bool = False
    is_endless: bool | None = None
    """Whether the shards are, as far as can be told without running them."""


@dataclass
class Indexed(Outline):
    size: int | None
    """The samples of a pass over all ranks. Only a sampler can leave it unknown."""
    lengths: Ints | None = field(default=None, kw_only=True)

    def count(self, rank: int = 0, world_size: int = 1) -> int | None:
        return None if self.size is None else len(range(rank, self.size, world_size))

    def known_lengths(self) -> Ints | None:
        return self.lengths


@dataclass
class Arrays(Indexed):
    sample_bytes: int


@dataclass
class Items(Indexed):
    sampled: bool = False


@dataclass
class Chunks(Indexed):
    counts: Ints
    nbytes: Ints

    def __post_init__(self) -> None:
        self.bounds = bounds_of(self.counts)


@dataclass
class Mapped(Outline):
    parent: Outline
    one_to_one: bool

    def parts(self) -> Iterator[Outline]:
        yield self
        yield from self.parent.parts()

    def count(self, rank: int = 0, world_size: int = 1) -> int | None:
        return self.parent.count(rank, world_size) if self.one_to_one else None

    def known_lengths(self) -> Ints | None:
        return self.parent.known_lengths()  # only the user can have given them: see `Source.describe`


@dataclass
class Mixed(Outline):
    children: list[Outline]
    weights: list[float] | None
    stop: str

    def parts(self) -> Iterator[Outline]:
        yield self
        for child in self.children:
            yield from child.parts()

    def count(self, rank: int = 0, world_size: int = 1) -> int | None:
        counts = [count for child in self.children if (count := child.count(rank, world_size)) is not None]
        if self.weights is not None or self.stop == "never" or len(counts) < len(self.children):
            return None
        return sum(counts) if self.stop == "all" else min(counts) * len(counts) + counts.index(min(counts))

    def known_lengths(self) -> Ints | None:
        known = [lengths for child in self.children if (lengths := child.known_lengths()) is not None]
        return np.concatenate(known) if len(known) == len(self.children) else None


def reads_once(outline: Outline) -> bool:
    """Whether reading the source ahead of its epoch would change what that epoch gets."""
    return any(
        (isinstance(part, Shards) and (part.in_caller or not part.replay))
        or (isinstance(part, Items) and part.sampled)
        for part in outline.parts()
    )
