"""Where a failure either is skipped or ends the stream."""

from dataclasses import replace

from shmloader.plan.context import Pass
from shmloader.plan.stream import Opener, Position, Stream, skipped, split


class Screen(Stream):
    """Its mark is the position of its input, the rows passed, and the failures skipped in which period."""

    def __init__(self, run: Pass, open_input: Opener, position: Position) -> None:
        (before, passed, self._skipped, self._period), skip = split(position, (None, 0, 0, 0))
        before, self._passed = skipped(before, skip), passed + skip
        super().__init__([before, self._passed, self._skipped, self._period])
        self._run, self._input = run, open_input(before)

    def under_way(self) -> int | None:
        return 0 if self.ended else self._input.under_way()

    def _advance(self, want: int) -> None:
        while not self.ended:
            self._input.pump(self._missing(want))
            if not self._input.ready:
                break
            while self._input.ready and not self.ended:
                self._screen_piece()
        if not self.ended and self._input.drained:
            self._end(self._input.failure)

    def _screen_piece(self) -> None:
        failure_at = self._input.pieces[0].first_failure()
        if failure_at != 0:
            rows = self._input.take(failure_at or len(self._input.pieces[0]))
            self._passed += len(rows)
            self._emit(rows)
        else:
            self._skip_or_end()
        if not self.ended:
            self._mark([self._input.position(), self._passed, self._skipped, self._period])

    def _skip_or_end(self) -> None:
        context, shape = self._run.context, self._run.context.shape
        failure, allowed = self._input.take(1).block(0).failure, context.settings.skip_errors
        assert failure is not None
        # A pass may never end, so where epochs are cut from it, the allowance returns with each one's worth.
        epoch_rows = shape.samples_per_epoch or (shape.batches_per_epoch or 0) * shape.rows
        period = self._passed // epoch_rows if epoch_rows else 0
        if period != self._period:
            self._skipped, self._period = 0, period
        if failure.skippable and self._skipped < allowed:
            self._skipped += 1
            context.notices.append((self._run.epoch, failure))
        elif failure.skippable and allowed:
            where = f"after skip_errors={allowed} was used up, {failure.where}"
            self._end(replace(failure, where=where.strip(", ")))
        else:
            self._end(failure)
