"""What a kind of task has cost so far, from which the next ones are sized."""

import sys
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from shmloader.columns.table import Wide
from shmloader.plan.orders import TASK_SECONDS, Packed, Parcel, Result, Span

Stage = tuple[str, int]
"""A kind of work, and the source that it is done for."""
ASSEMBLY: Stage = ("assemble", -1)
_WIDEST_MARGIN = 0.25
_MOST_DOUBT = 1000
_RECORD_BYTES = 64
"""About what a block needs to say where a row lies."""
_SCRAP_SECONDS, _SCRAP_BYTES = 0.002, 256 << 10


@dataclass(slots=True)
class Tally:
    """Totals of one stage's work. A tally is never changed, so keeping one keeps a moment."""

    inputs: float = 0
    outputs: float = 0
    tasks: float = 0
    ended: float = 0
    """Shards."""
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    asleep_seconds: float = 0.0
    """Spent waiting for anything but a core."""
    step_seconds: tuple[float, ...] = ()

    @property
    def own_seconds(self) -> float:
        """What the work takes when a core is free for it."""
        return self.cpu_seconds + self.asleep_seconds

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.inputs + other.inputs,
            self.outputs + other.outputs,
            self.tasks + other.tasks,
            self.ended + other.ended,
            self.seconds + other.seconds,
            self.cpu_seconds + other.cpu_seconds,
            self.asleep_seconds + other.asleep_seconds,
            tuple(map(sum, zip_longest(self.step_seconds, other.step_seconds, fillvalue=0.0))),
        )

    def __sub__(self, other: "Tally") -> "Tally":
        return self + other.scaled(-1)

    def scaled(self, factor: float) -> "Tally":
        totals: dict[str, Any] = {name: factor * getattr(self, name) for name in self.__slots__[:-1]}
        return Tally(**totals, step_seconds=tuple(factor * step for step in self.step_seconds))


@dataclass
class Margin:
    """How much larger than expected a slot is made. What is left over is a hole that few others fit."""

    error: float = _WIDEST_MARGIN

    def note(self, expected: float, actual: float) -> None:
        self.error = min(max(abs(actual - expected) / max(expected, 1), 0.9 * self.error), _WIDEST_MARGIN)

    def added_to(self, expected: float) -> int:
        return int(expected * (1 + min(0.01 + 3 * self.error, _WIDEST_MARGIN)))


@dataclass
class Form:
    """The wide fields that samples can be expected to have. Each change makes it twice as slow to tell."""

    latest: Wide | None = None
    doubt: int = 0
    steady: int = 0

    def note(self, wide: Wide) -> None:
        if self.latest not in (None, wide):
            self.doubt, self.steady = min(2 * self.doubt + 1, _MOST_DOUBT), -1
        self.latest, self.steady = wide, self.steady + 1

    @property
    def wide(self) -> Wide:
        return (self.latest or ()) if self.steady >= self.doubt else ()


@dataclass
class Pace:
    """Figures for one input: a sample, a stretch of a chunk or a batch."""

    seconds: float | None = None
    nbytes: float = 0.0
    """Of the ring.

    It follows a rise at once and a fall slowly, since too small a slot is the costlier error.
    """
    margin: Margin = field(default_factory=Margin)
    outputs: float = 1.0
    sample_bytes: int = 0
    form: Form = field(default_factory=Form)
    beside_homes: float = 0.0
    """What is left of `nbytes` for the slot if the wide fields have homes."""
    shortest: int = sys.maxsize
    longest: int = 0
    """Of the shards that have ended."""
    resident: int = 0
    """The size of a worker that does this work."""
    tally: Tally = field(default_factory=Tally)
    opening: Tally = field(default_factory=Tally)
    """The part of the tally that opened generators."""

    def count(self, most_bytes: int, most_seconds: float = TASK_SECONDS) -> int:
        """How many inputs make a good task."""
        if self.seconds is None:
            return 1
        # Long tasks cost less, but the first ones are short so that the first batch is soon there.
        seconds = min(max(self.tally.seconds / 16, 0.005), 0.75 * most_seconds)
        return max(1, int(min(seconds / self.seconds, most_bytes / max(self.nbytes, 1))))

    def slot_bytes(self, count: int, placed: bool = False) -> int:
        each = self.beside_homes if placed else self.nbytes
        margin = Margin() if placed else self.margin  # which says little of what is left for the slot
        return margin.added_to(max(each, 64) * (count + 1)) + 4096

    def note(self, result: Result, placed: bool, opens: bool) -> None:
        blocks = [output for output in result.outputs if isinstance(output, Packed)]
        done = _tally_of(result, sum(block.count for block in blocks))
        self.tally = tally = self.tally + done
        if opens:
            self.opening += done
        self.resident = result.resident or self.resident
        if not result.final or not result.consumed:
            return
        places = [block.place for block in blocks]
        places += [part for output in result.outputs if isinstance(output, Parcel) for part in output.parts]
        nbytes = result.used + sum(len(place) for place in places if not isinstance(place, Span))
        is_scrap = self._is_scrap(result)
        kept = self.nbytes if is_scrap else 0.8 * self.nbytes
        self.seconds = self.seconds if is_scrap else max(result.seconds / result.consumed, 1e-9)
        wide = sum(block.count * size for block in blocks for _, size in block.wide)
        each = (nbytes + placed * wide) / result.consumed
        beside_homes = nbytes if placed else nbytes - wide + _RECORD_BYTES * done.outputs
        self.beside_homes = max(beside_homes / result.consumed, self.beside_homes * (1 if is_scrap else 0.8))
        if not is_scrap:
            self.margin.note(self.nbytes, each)
        self.nbytes = max(each, kept)
        self.outputs = max(tally.outputs, 1) / tally.inputs
        if blocks:
            sizes = blocks[-1].sizes
            self.sample_bytes = sizes if isinstance(sizes, int) else int(sizes.mean())
            self.form.note(blocks[-1].wide)

    def _is_scrap(self, result: Result) -> bool:
        """A scrap of a task shows what any task costs, and little of what its inputs do.

        One that was cut small for slow or large inputs is none, or tasks would never grow again.
        """
        seconds = max(result.seconds, result.consumed * (self.seconds or 0))
        is_light = seconds < _SCRAP_SECONDS and result.consumed * self.nbytes < _SCRAP_BYTES
        return is_light and 4 * result.consumed * self.tally.tasks < self.tally.inputs


def _tally_of(result: Result, outputs: int) -> Tally:
    if not result.final:
        return Tally(outputs=outputs)
    seconds, timed = result.seconds, sum(result.step_seconds)
    cpu = min(result.cpu_seconds, seconds)
    steps = tuple(seconds * step / timed for step in result.step_seconds) if timed else ()
    asleep = max(seconds - cpu - result.queued_seconds, 0.0)
    return Tally(result.consumed, outputs, 1, result.ended, seconds, cpu, asleep, steps)
