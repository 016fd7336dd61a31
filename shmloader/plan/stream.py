"""The contract between the stages of the plan.

A stage is a queue of rows. Its consumer calls `pump` with the number that it would like to find
there, and takes what is ready. No call ever waits.

A stage's *position* is JSON, `[mark, skip]`: make the stage from the mark and drop `skip` rows, and
the same rows follow. Marks hold the positions of the stages before, so one position resumes a chain.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from shmloader.plan.failure import Failure
from shmloader.plan.rows import RowQueue, Rows

Position = list[Any] | None
"""`[mark, skip]`, or None for the start."""


class Trail(NamedTuple):
    """The positions of a stretch of rows."""

    start: int
    marks: list[tuple[int, Any]]

    def at(self, offset: int) -> Position:
        index, mark = next(entry for entry in reversed(self.marks) if entry[0] <= self.start + offset)
        return [mark, self.start + offset - index]


class Stream(RowQueue):
    def __init__(self, mark: Any = None, skip: int = 0) -> None:
        super().__init__()
        self.ended = False
        """No rows will follow those that are ready."""
        self.failure: Failure | None = None
        """Why it ended, if not for want of data."""
        self.taken = self._to_skip = skip
        self._marks: deque[tuple[int, Any]] = deque([(0, mark)])

    @property
    def drained(self) -> bool:
        return self.ended and not self.ready

    def pump(self, want: int) -> None:
        """Work towards `want` ready rows. Below zero, it tells a window how far it may fill."""
        if not self.ended:
            self._advance(want)

    def under_way(self) -> int | None:
        """About how many rows are yet to come, if workers already have all the work for them."""
        return 0 if self.ended else None

    def take_piece(self) -> Rows:
        return self.take(len(self.pieces[0]))

    def position(self) -> Position:
        self._forget_old_marks()
        index, mark = self._marks[0]
        return [mark, self.taken - index]

    def trail(self, count: int) -> Trail:
        self._forget_old_marks()
        marks = []
        for entry in self._marks:
            if entry[0] > self.taken + count:
                break
            marks.append(entry)
        return Trail(self.taken, marks)

    def _advance(self, want: int) -> None:
        raise NotImplementedError

    def _missing(self, want: int) -> int:
        return want - self.ready + self._to_skip

    def _emit(self, rows: Rows) -> None:
        if self._to_skip:
            skipped = min(self._to_skip, len(rows))
            self._to_skip -= skipped
            rows = rows[skipped:]
        self.put(rows)

    def _mark(self, mark: Any) -> None:
        """Note the mark from which the rows after those emitted so far can be made."""
        self._marks.append((self.taken + self.ready - self._to_skip, mark))

    def _end(self, failure: Failure | None = None) -> None:
        self.ended, self.failure = True, failure

    def _forget_old_marks(self) -> None:
        while len(self._marks) > 1 and self._marks[1][0] <= self.taken:
            self._marks.popleft()


Opener = Callable[[Position], Stream]


def split(position: Position, first_mark: Any = None) -> tuple[Any, int]:
    """A position's mark and skip. `first_mark` stands in at the start."""
    mark, skip = position or (None, 0)
    return first_mark if mark is None else mark, skip


def skipped(position: Position, rows: int) -> Position:
    """The position so many rows later. A stage that passes rows on one for one resumes exactly with it."""
    mark, skip = split(position)
    return [mark, skip + rows]
