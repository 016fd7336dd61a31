"""A loader's options, checked and free of user code."""

from dataclasses import dataclass, field

from shmloader.options import Timeout, WhenStarved
from shmloader.plan.cuts import BucketRule

WINDOW_BYTES = 256 << 20
WINDOW_SAMPLES = 16_384
"""The default window's limit for samples that user code makes."""
STORED_WINDOW_SAMPLES = 1 << 21
"""The same for samples from files and arrays, where only the plan's own memory sets one."""


@dataclass(frozen=True)
class Shape:
    """All that the stream of batches depends on, besides the source."""

    seed: int = 0
    shuffle: bool = False
    window: int | None = None
    reuse: int = 1
    starved: WhenStarved | None = None
    buckets: BucketRule | None = None
    batch_size: int | None = None
    last_batch: str = "keep"
    batches_per_epoch: int | None = None
    samples_per_epoch: int | None = None
    world_size: int = 1
    even: bool = True
    ordered: bool = True

    @property
    def rows(self) -> int:
        """The rows of a batch, or 1 where there is no such number."""
        return self.batch_size or 1

    @property
    def repeats(self) -> bool:
        return self.batches_per_epoch is not None or self.samples_per_epoch is not None

    @property
    def has_token_budget(self) -> bool:
        return self.buckets is not None and self.buckets.max_tokens is not None

    @property
    def rolls(self) -> bool:
        return self.last_batch == "roll" and not self.has_token_budget and not self.repeats

    @property
    def in_step(self) -> bool:
        """Whether the plan must see to it that all ranks take the same number of steps."""
        return self.even and self.world_size > 1 and not self.repeats

    @property
    def endless(self) -> bool:
        """Whether the plan makes one stream without end, from which the caller cuts the epochs."""
        return self.repeats or (self.rolls and self.in_step)

    @property
    def counts_by_length(self) -> bool:
        """Whether the number of batches depends on the samples' lengths."""
        return self.buckets is not None and (self.has_token_budget or self.buckets.is_fixed)


@dataclass(frozen=True)
class Settings:
    shape: Shape
    rank: int = 0
    skip_errors: int = 0
    stacks: bool = True
    """False if `collate` or `map_batch` makes the batches."""
    workers: int | None = None
    """None to choose the count while running, and 0 to work in the caller."""
    cores: int = 1
    prefetch_samples: int | None = None
    prefetch_batches: int | None = None
    memory: int = 1 << 32
    free_memory: int = 1 << 33
    """This rank's share of what was free on opening."""
    timeout: Timeout = field(default_factory=Timeout)
