"""What a kind of task has cost so far, from which the next ones are sized."""

from dataclasses import dataclass, field

from shmloader.plan.orders import TASK_SECONDS, Packed, Parcel, Result, Span


@dataclass
class Tally:
    """The totals of one stage."""

    inputs: int = 0
    outputs: int = 0
    tasks: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    step_seconds: list[float] = field(default_factory=list)


@dataclass
class Pace:
    """Figures for one input: a sample, a stretch of a chunk or a batch."""

    seconds: float | None = None
    nbytes: float = 0.0
    """Of the ring.

    It follows a rise at once and a fall slowly, since too small a slot is the costlier error.
    """
    outputs: float = 1.0
    sample_bytes: int = 0
    large: tuple[int, ...] = ()
    tally: Tally = field(default_factory=Tally)

    def count(self, most_bytes: int) -> int:
        """How many inputs make a good task."""
        if self.seconds is None:
            return 1
        return max(1, int(min(TASK_SECONDS / self.seconds, most_bytes / max(self.nbytes, 1))))

    def slot_bytes(self, count: int, placed: bool = False) -> int:
        each = self.nbytes - placed * sum(self.large)
        return int(max(each, 64) * (count + 1) * 1.25) + 4096

    def note(self, result: Result, placed: bool) -> None:
        blocks = [output for output in result.outputs if isinstance(output, Packed)]
        made, tally = sum(block.count for block in blocks), self.tally
        tally.outputs += made
        if not result.final:
            return
        tally.inputs += result.consumed
        tally.tasks += 1
        tally.seconds += result.seconds
        tally.cpu_seconds += result.cpu_seconds
        if timed := sum(result.step_seconds):
            before = tally.step_seconds or [0.0] * len(result.step_seconds)
            tally.step_seconds = [
                a + result.seconds * b / timed for a, b in zip(before, result.step_seconds, strict=True)
            ]
        if not result.consumed:
            return
        places = [block.place for block in blocks]
        places += [part for output in result.outputs if isinstance(output, Parcel) for part in output.parts]
        nbytes = result.used + sum(len(place) for place in places if not isinstance(place, Span))
        self.seconds = max(result.seconds / result.consumed, 1e-9)
        self.nbytes = max(nbytes / result.consumed + placed * sum(self.large), 0.8 * self.nbytes)
        self.outputs = max(tally.outputs, 1) / tally.inputs
        if blocks:
            sizes = blocks[-1].sizes
            self.sample_bytes = sizes if isinstance(sizes, int) else int(sizes.mean())
            self.large = blocks[-1].large
