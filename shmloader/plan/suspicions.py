"""Warn of two mistakes with shards that lose or repeat data, and that no error would show."""

import math

from shmloader.plan.context import Pass
from shmloader.plan.outline import Shards

_UNOPENED = (
    "{unopened:,} of the generator's {count:,} shards have not been opened, because none of the {lanes} "
    "that are open has ended. If the shards are endless, the others never will be: pass max_per_shard to "
    "from_generator, or interleave={count}."
)
_IDENTICAL = (
    "the generator's shards begin with the same samples. If the function ignores its shard, each sample "
    "comes {count:,} times. Have it yield only its own part, as in `for i in range(shard, len(data), "
    "{count})`, or leave out `shards` and move the slow work into `.map(...)`."
)


class Suspicions:
    def __init__(self, run: Pass, outline: Shards, count: int) -> None:
        self._run, self._source, self._count = run, outline.source, count
        self._lanes = min(outline.interleave, count)
        self._openings: list[tuple[int | None, int | None]] = []
        shape = run.context.shape
        epoch_rows = shape.samples_per_epoch or (shape.batches_per_epoch or 0) * shape.rows
        # Long shards look just like endless ones, so how soon to speak depends on what else is known.
        if outline.is_endless is not None:
            self._patience = 2 * self._lanes if outline.is_endless else math.inf
        else:
            self._patience = max(epoch_rows, 50 * self._lanes) if shape.repeats else 20_000 * self._lanes

    def note_no_end(self, rows: int) -> None:
        """So many rows have been read, and no shard has ended."""
        if self._lanes < self._count and rows >= self._patience:
            text = _UNOPENED.format(unopened=self._count - self._lanes, count=self._count, lanes=self._lanes)
            self._run.context.warn(self._run.epoch, ("unopened", self._source), text)

    def note_opening(self, first: int | None, second: int | None) -> None:
        """The digests of a shard's first two samples."""
        if len(self._openings) < (enough := min(self._count, max(self._lanes, 2))):
            self._openings.append((first, second))
            if len(self._openings) == enough > 1 and len(set(self._openings)) == 1:
                text = _IDENTICAL.format(count=self._count)
                self._run.context.warn(self._run.epoch, ("identical", self._source), text)
