"""How many batches an epoch has, and how all ranks come to take the same number."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from shmloader.arrays import Ints
from shmloader.errors import ConfigError
from shmloader.plan.batcher import Batcher, Batches, EpochEnd, Quota, State
from shmloader.plan.context import Context
from shmloader.plan.cuts import even_sizes
from shmloader.plan.outline import Outline, Shards
from shmloader.plan.pipeline import is_foreseeable
from shmloader.plan.settings import Settings

_DRY_ROWS = 1 << 16
"""How many rows a dry run plans at a time."""


class Steps:
    def __init__(self, outline: Outline, settings: Settings) -> None:
        self._outline, self._settings, self._shape = outline, settings, settings.shape
        self.quota = lru_cache(maxsize=4)(self._quota)
        self.in_epoch = lru_cache(maxsize=4)(self._in_epoch)

    def unknown_because(self) -> str | None:
        """Why the number of batches in a pass cannot be known, if it cannot."""
        if self._outline.count() is None:
            return "a generator, `filter`, `flat_map`, a weighted mix or a sampler without a length hides it"
        if self._settings.skip_errors:
            return "skip_errors may leave samples out"
        if self._shape.starved:
            return "WhenStarved adds batches"
        if self._shape.counts_by_length and not self._shape.ordered:
            return "with ordered=False, these buckets' batches depend on timing"
        if self._shape.counts_by_length and not is_foreseeable(self._outline, self._settings):
            return "these buckets depend on lengths that are not known in advance (see `lengths` of Buckets)"
        return None

    def check(self, epoch: int) -> None:
        """Refuse a partition that cannot work."""
        shape = self._shape
        for part in self._outline.parts():
            if isinstance(part, Shards) and part.shards < shape.world_size > 1:
                raise ConfigError(
                    f"partition shares a generator out by its shards, but there are {part.shards} for "
                    f"{shape.world_size} ranks. Pass more `shards`, or partition=(0, 1) if each rank makes "
                    "its own data."
                )
        reason = self.unknown_because() if shape.in_step else None
        if shape.samples_per_epoch and shape.counts_by_length and shape.even and shape.world_size > 1:
            reason = "with these buckets, the batches in samples_per_epoch depend on the samples' lengths"
        if reason:
            raise ConfigError(
                f"the ranks cannot be given equal numbers of steps, since the count is unknown: {reason}. "
                "Pass batches_per_epoch, or partition=Partition(even=False) if they need not keep in step."
            )
        self.quota(epoch)

    def samples(self, rank: int) -> int:
        return (self._outline.count(rank, self._shape.world_size) or 0) * self._shape.reuse

    def _in_epoch(self, epoch: int) -> int:
        """The batches of an epoch that is one pass."""
        quota = self.quota(epoch)
        return quota.steps if quota else len(self._sizes(self._settings.rank, epoch))

    def rolled(self, start: int, passes: int) -> int:
        """The full batches in the first so many passes of a rolling stream from epoch `start`.

        Ranks take turns at the larger shares. Those that keep in step wait for all to have a batch.
        """
        shape = self._shape
        if shape.in_step:
            return passes * self._samples_of_all() // (shape.world_size * shape.rows)
        rounds, rest = divmod(passes, shape.world_size)
        turns = range(self._settings.rank + start, self._settings.rank + start + rest)
        extra = sum(self.samples(turn % shape.world_size) for turn in turns)
        return (rounds * self._samples_of_all() + extra) // shape.rows

    def next_rolled(self, batches: int) -> int:
        """The least of those counts that is more than `batches`, for ranks that roll in step."""
        total, needed = self._samples_of_all(), (batches + 1) * self._shape.world_size * self._shape.rows
        return self.rolled(0, -(-needed // total)) if total else batches + 1

    def state_after(self, start: int, batches: int) -> State:
        """This rank's state so many batches after the start of a stream, found from another rank's count."""
        shape = self._shape
        if batches and is_foreseeable(self._outline, self._settings):
            batcher = Batcher(Context(self._settings, dry=True), self._outline, {"pass": start}, self.quota)
            left = batches
            for cut in _cuts(batcher, min(batches * shape.rows, _DRY_ROWS), past_ends=shape.rolls):
                if left <= len(cut):
                    return cut.bookmark.after(cut.first + left)
                left -= len(cut)
        if not (shape.endless or shape.rolls or self.unknown_because()):
            batches = min(batches, self.in_epoch(start))  # with even=False, this rank may have fewer
        return {"pass": start, "skip": batches}

    def _samples_of_all(self) -> int:
        return sum(map(self.samples, range(self._shape.world_size)))

    def _sizes(self, rank: int, epoch: int) -> Ints:
        """The batches that a rank would cut if left alone."""
        shape = self._shape
        if shape.counts_by_length:
            keeping = replace(shape, last_batch="drop" if shape.last_batch == "drop" else "keep")
            context = Context(replace(self._settings, shape=keeping, rank=rank), dry=True)
            cuts = _cuts(Batcher(context, self._outline, {"pass": epoch}, lambda epoch: None))
            return np.concatenate([np.empty(0, np.int64), *(cut.real for cut in cuts)])
        count = self.samples(rank)
        return even_sizes(count - count % shape.rows if shape.last_batch == "drop" else count, shape.rows)

    def _quota(self, epoch: int) -> Quota | None:
        shape = self._shape
        if not shape.in_step or shape.endless:
            return None
        each = [self._sizes(rank, epoch) for rank in range(shape.world_size)]
        steps, fewest_rows = max(map(len, each)), min(int(sizes.sum()) for sizes in each)
        if shape.last_batch == "drop" and (not shape.has_token_budget or fewest_rows < steps):
            return Quota(min(map(len, each)), {})
        if shape.last_batch == "error" and not shape.has_token_budget:
            self._refuse_short_batches(each, steps)
        fills = shape.last_batch == "fill" and not shape.has_token_budget and fewest_rows
        if fewest_rows < steps and not fills:
            raise ConfigError(
                f"the {shape.world_size} ranks cannot take equal steps without filler: one needs {steps} "
                f'steps, and another has only {fewest_rows} samples. Choose last_batch="drop" or "fill" '
                "(which needs a sample for each rank), or partition=Partition(even=False)."
            )
        return Quota(steps, _splits(each[self._settings.rank], steps))

    def _refuse_short_batches(self, each: list[Ints], steps: int) -> None:
        """On every rank and at once: an error on one alone would leave the others waiting for it."""
        if any(len(sizes) < steps or (sizes < self._shape.rows).any() for sizes in each):
            raise ConfigError(
                f"the ranks' shares do not make equally many full batches of {self._shape.rows}, and "
                'last_batch="error". Choose "keep", "drop", "fill" or "roll".'
            )


def _splits(sizes: Ints, steps: int) -> dict[int, int]:
    """Into how many to split which batches, so that there are `steps`."""
    splits: dict[int, int] = {}
    missing = steps - len(sizes)
    for most in (2, steps):  # halve batches from the end, and cut finer only if that is not enough
        for index in reversed(range(len(sizes))):
            if not missing:
                return splits
            parts = splits.get(index, 1)
            splits[index] = min(parts + missing, most, int(sizes[index]))
            missing -= splits[index] - parts
    if missing:
        splits[len(sizes) - 1] += missing  # batches of filler alone
    return splits


def _cuts(batcher: Batcher, rows: int = _DRY_ROWS, past_ends: bool = False) -> Iterator[Batches]:
    """The batches of a dry run, up to the end of the first epoch unless `past_ends`."""
    while True:
        batcher.rows.pump(batcher.want() + rows)
        cut = batcher.take(rows)
        if isinstance(cut, Batches):
            yield cut
        elif cut is not None and not (past_ends and isinstance(cut, EpochEnd)):
            return
