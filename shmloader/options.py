"""The values that a `Loader`'s options take, apart from `Buckets`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from shmloader import checks
from shmloader.errors import ConfigError


@dataclass(frozen=True)
class Pad:
    """Pad every axis that differs between a batch's samples, to the longest.

    Args:
        value: What fills the padding. The field's dtype must be able to hold it.
        multiple: Round the padded size up to a multiple of this. A tuple gives one for each axis.
        to: Pad to exactly this size; a longer sample is an error. A tuple gives a size or None for each axis.
        side: Where the padding goes.
        mask: A key to add to a dict batch, for an array that is true on real values.
        lengths: A key to add to a dict batch, for each sample's length before padding.
    """

    value: Any = 0
    _: KW_ONLY
    multiple: int | tuple[int, ...] = 1
    to: int | tuple[int | None, ...] | None = None
    side: Literal["right", "left"] = "right"
    mask: str | None = None
    lengths: str | None = None

    def __post_init__(self) -> None:
        if not np.isscalar(self.value):
            raise ConfigError(
                f"pad must be a single value, a Pad, Ragged or a dict of these, not {self.value!r}"
            )
        for multiple in self.multiple if isinstance(self.multiple, tuple) else [self.multiple]:
            checks.integer("Pad's multiple", multiple)
        for to in self.to if isinstance(self.to, tuple) else [self.to]:
            checks.optional_integer("Pad's to", to)
        checks.one_of("Pad's side", self.side, ("right", "left"))
        for name, key in (("mask", self.mask), ("lengths", self.lengths)):
            if not isinstance(key, str | None):
                raise ConfigError(
                    f"Pad's {name} must be the key to add, such as {name}={name!r}, not {key!r}"
                )
        if self.mask is not None and self.mask == self.lengths:
            raise ConfigError(f"Pad's mask and lengths must be different keys, but both are {self.mask!r}")


@dataclass(frozen=True)
class Ragged:
    """As a `pad`: do not pad, and give the field as a list of arrays. The class itself will do."""


@dataclass(frozen=True)
class Timeout:
    """Limits in seconds, each off by default.

    Args:
        take: The caller waited this long for a batch. The same iterator can be asked again.
        add: The queues stayed full this long. The loader frees its processes and memory.
        task: A worker made no progress for this long. It is killed, and its work is done again.
    """

    take: float | None = None
    add: float | None = None
    task: float | None = None

    def __post_init__(self) -> None:
        for name, seconds in vars(self).items():
            if seconds is not None and not checks.number(f"timeout ({name})", seconds):
                raise ConfigError(f"timeout ({name}) must be more than 0 seconds; None means no limit")


@dataclass(frozen=True)
class Partition:
    """This process's share of the data. What is left out is found as for `partition="auto"`.

    With `even`, all ranks take the same number of steps.
    """

    rank: int | None = None
    world_size: int | None = None
    even: bool = True

    def __post_init__(self) -> None:
        checks.optional_integer("partition's rank", self.rank, 0)
        checks.optional_integer("partition's world_size", self.world_size)
        checks.flag("partition's even", self.even)
        if self.rank is not None and self.world_size is not None and self.rank >= self.world_size:
            raise ConfigError(
                "partition's rank must be below its world_size, but they are "
                f"{self.rank} and {self.world_size}"
            )


@dataclass(frozen=True)
class WhenStarved:
    """As a `reuse`: when no fresh batch is ready, serve an extra one of recent samples.

    Args:
        buffer: How many of the latest samples the extra batch is drawn from.
        limit: The most times that any sample is served.
    """

    buffer: int = 1000
    limit: int = 4

    def __post_init__(self) -> None:
        checks.integer("WhenStarved's buffer", self.buffer)
        checks.integer("WhenStarved's limit", self.limit)
