"""Consecutive windows of a stream, each repeated for `reuse` and permuted whole."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import islice

from shmloader.checks import format_bytes
from shmloader.columns.column import WIDE_ROW
from shmloader.errors import ConfigError
from shmloader.plan.context import Pass
from shmloader.plan.failure import Failure
from shmloader.plan.forecast import LARGE_WINDOW, Forecast
from shmloader.plan.placement import Placement
from shmloader.plan.rows import concat
from shmloader.plan.stream import Opener, Position, Stream, split


@dataclass(frozen=True)
class WindowRule:
    source: int
    most_rows: int
    most_bytes: int | None
    """With this, the size is ours to choose, and is a whole number of batches."""
    reuse: int
    permute: bool
    in_ring: bool


class Window(Stream):
    """Each window is emitted as one piece. Its mark is the position of its input, and the rows before."""

    def __init__(
        self, run: Pass, rule: WindowRule, placement: Placement | None, open_input: Opener, position: Position
    ) -> None:
        super().__init__(*split(position))
        (before, self._start), _ = split(position, (None, 0))
        self._run, self._rule = run, rule
        self._totals = [0]
        """The bytes before each piece that the input has ready, and after the last."""
        size = rule.most_rows if rule.most_bytes is None else None
        self._forecast = Forecast(run, rule.source, rule.reuse, self._start, size)
        if placement and rule.permute:
            placement.forecast = self._forecast
        self._input = open_input(before)

    def under_way(self) -> int | None:
        coming = self._input.under_way()
        return (
            super().under_way()
            if self.ended or coming is None
            else (coming + self._input.ready) * self._rule.reuse
        )

    def _advance(self, want: int) -> None:
        while not self.ended:
            goal = self._goal(want)
            self._input.pump(goal)
            if count := self._complete():
                self._close(count)
                if self._missing(want) <= 0 and not self._input.ended:
                    self._input.pump(self._goal(want))
                    break
            elif self._input.ended and not self.ended:
                self._run.context.pass_sizes[self._rule.source] = self._start
                self._end(self._input.failure)
            elif self._goal(want) <= goal:
                if self._rule.permute and (ready := self._input.ready):
                    self._forecast.prepare(ready, not self._rule.most_bytes or self._totals[-1] % ready == 0)
                break

    def _goal(self, want: int) -> int:
        """The rows to have ready in the input. A window is known to be full only from a row past it."""
        rule, size, missing = self._rule, self._forecast.size, self._missing(want)
        goal = (size or 1) + missing // rule.reuse
        if missing <= 0:
            return goal
        enough = min((size or 0) + self._run.context.shape.rows, rule.most_rows) if size else 1
        return max(goal, enough, self._input.ready + 1)

    def _complete(self) -> int:
        """The size of the next window if all its rows are ready, and else 0."""
        rule, source, context = self._rule, self._input, self._run.context
        if not source.ready:
            return 0
        for piece in islice(source.pieces, len(self._totals) - 1, None):
            self._totals.append(self._totals[-1] + piece.nbytes())
        nbytes = self._totals[-1]
        mean = nbytes / source.ready
        self._forecast.size = size = self._rounded(
            rule.most_bytes / mean if rule.most_bytes and mean else rule.most_rows
        )
        context.window_samples = context.window_sizes[rule.source] = size
        count = self._rounded(rule.most_rows)
        if rule.most_bytes is not None and nbytes > rule.most_bytes:
            whole = bisect_right(self._totals, rule.most_bytes) - 1
            totals = self._totals[whole] + source.pieces[whole].each_size().cumsum()
            before = sum(map(len, islice(source.pieces, whole)))
            count = self._rounded(before + int(totals.searchsorted(rule.most_bytes, "right")))
        if rule.in_ring:
            context.window_bytes[rule.source] = int(mean * size)
            if mean * min(source.ready, count) > context.settings.memory:
                self._end(
                    Failure.of(
                        too_little_memory(
                            context.settings.memory, f"a window of {size:,} samples", mean * size
                        )
                    )
                )
                return 0
        if count <= source.ready:
            return count
        return source.ready if source.ended and not source.failure else 0

    def _rounded(self, rows: float) -> int:
        if self._rule.most_bytes is None:
            return self._rule.most_rows
        batch = self._run.context.shape.rows
        return max(int(min(rows, self._rule.most_rows)) // batch, 1) * batch

    def _close(self, count: int) -> None:
        pieces, rule = self._input.take_pieces(count), self._rule
        if count > LARGE_WINDOW:  # the mean will do from here on, and need not be permuted
            mean = sum(piece.nbytes() for piece in pieces) // count
            pieces = [replace(piece, sizes=mean) for piece in pieces]
        elif self._input.ready and self._input.pieces[0].nbytes() >= WIDE_ROW * len(self._input.pieces[0]):
            self._input.pieces[0] = self._input.pieces[0].compact()  # or it would keep this window's blocks
        rows = concat(pieces)
        if rule.permute:
            order = self._forecast.order(self._start, count * rule.reuse)
            rows = rows[order % count if rule.reuse > 1 else order]
        self._start = self._forecast.start = self._start + count
        self._totals = [0]
        self._emit(rows)
        self._mark([self._input.position(), self._start])


def too_little_memory(limit: int, what: str, nbytes: float) -> ConfigError:
    comfortable = format_bytes(3 * nbytes)
    return ConfigError(
        f"{what} needs {format_bytes(nbytes)} ({int(nbytes):,} bytes) of memory, but the ring is limited to "
        f"{format_bytes(limit)}, by `memory` or by what this process may use. Pass "
        f"memory={comfortable!r}, which "
        "leaves room for the queues, or make it smaller with shuffle=<samples> or batch_size."
    )
