"""One pass over a source after another."""

import math
from collections.abc import Callable

from shmloader.errors import ConfigError
from shmloader.plan.failure import Failure
from shmloader.plan.stream import Position, Stream, skipped, split

_MOST_EMPTY_PASSES = 8
"""More than one, because a random filter may let nothing of a tiny source through by chance."""


class Passes(Stream):
    """It ends with pass `last`, until that is raised. Its mark is a pass's number and position.

    `open_pass` is given the number, the position, and how many rows are waiting ahead of that pass.
    """

    def __init__(
        self, open_pass: Callable[[int, Position, int], Stream], first: int, last: float, position: Position
    ) -> None:
        (self.number, before), skip = split(position, (first, None))
        before = skipped(before, skip) if skip else before
        super().__init__([self.number, before])
        self.last = last
        self.may_begin: float = math.inf
        """The last pass that may be read from, even ahead of its time."""
        self._open_pass = open_pass
        self._current = open_pass(self.number, before, 0)
        self._next: Stream | None = None
        self._is_empty, self._empty_passes = before is None, 0

    def extend(self) -> None:
        self.last += 1
        self.ended = False

    def pump(self, want: int) -> None:
        if not self.failure:
            self._advance(want)

    def _advance(self, want: int) -> None:
        while self.number <= self.may_begin:
            current = self._current
            current.pump(self._missing(want))
            while current.ready:
                self._is_empty = False
                self._mark([self.number, current.position()])  # past any failure that was skipped just now
                self._emit(current.take_piece())
                self._mark([self.number, current.position()])
            if current.failure:
                return self._end(current.failure)
            if (coming := current.under_way()) is None:
                break
            rows_before = (self.ready + coming) * (self.last > self.number)
            following = self._next = self._next or self._open_pass(self.number + 1, None, rows_before)
            if not current.ended or self.number == self.last:
                self.ended = current.ended
                if self.number < self.may_begin:  # so that no worker idles while the last tasks finish
                    following.pump(self._missing(want) - coming)
                break
            self._empty_passes = (self._empty_passes + 1) * (self._is_empty and self.last == math.inf)
            if self._empty_passes == _MOST_EMPTY_PASSES:
                return self._end(Failure.of(no_samples()))
            self.number, self._current, self._next, self._is_empty = self.number + 1, following, None, True
            self._mark([self.number, None])
            if self._missing(want) <= 0 and self.last == math.inf:
                following.pump(self._missing(want))
                break
        return None


def no_samples() -> ConfigError:
    return ConfigError(
        "the source is to be repeated, but a pass over it gives this process no samples: it is empty, "
        "a filter passes nothing, or there are more ranks than samples"
    )
