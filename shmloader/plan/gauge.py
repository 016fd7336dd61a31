"""Where the time has gone lately: the evidence for the worker count, and for naming the bottleneck."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from shmloader.plan.context import Context
from shmloader.plan.outline import Mapped, Mixed, Outline
from shmloader.plan.pace import ASSEMBLY, Stage, Tally

_RECENT_SECONDS = 5.0
"""`recent` covers between once and twice this much of the loader's use."""


@dataclass
class Times:
    """Totals since the loader opened, or those of a stretch of time."""

    seconds: float = 0.0
    dry: float = 0.0
    """The seconds in which no batch was ready for the caller."""
    idle: float = 0.0
    """The same, each weighed by the share of the workers that had no task then."""
    taken: int = 0
    waited: float = 0.0
    """The caller's wait for the batches taken."""
    used: int = 0
    own: float = 0.0
    """The caller's own time on the batches used. A batch counts once the caller comes back for more."""

    def __sub__(self, other: "Times") -> "Times":
        return Times(**{name: value - vars(other)[name] for name, value in vars(self).items()})

    @property
    def step(self) -> float | None:
        """The caller's own seconds for each batch."""
        return self.own / self.used if self.used else None


@dataclass
class Mark:
    times: Times = field(default_factory=Times)
    tallies: dict[Stage, Tally] = field(default_factory=dict)


@dataclass
class Period:
    times: Times
    work: dict[Stage, Tally]
    """What each stage did in it."""
    costs: dict[Stage, Tally]
    """Each stage's work for one batch. A stage that rested keeps its earlier cost."""


class Gauge:
    def __init__(self, context: Context, outline: Outline) -> None:
        self._context, self._outline = context, outline
        self._times = Times()
        self._ready = self._in_use = 0
        self._batches = self._rows = 0
        self._clock: float | None = None
        """It starts when a worker is ready, since a start is no stage's fault."""
        self._last_take = self._waited = 0.0
        self._latest: dict[Stage, Tally] = {}
        self._marks = deque([Mark()], maxlen=2)

    @property
    def seconds(self) -> float:
        return self._times.seconds

    @property
    def batch_rows(self) -> float:
        return self._rows / self._batches if self._batches else self._context.shape.rows

    def advance(self, now: float) -> None:
        """Book the time since the last event to the state that it left."""
        scheduler, times = self._context.scheduler, self._times
        if self._clock is not None:
            now = max(now, self._clock)
            times.seconds += (passed := now - self._clock)
            if not self._ready:
                times.dry += passed
                times.idle += passed * min(scheduler.idle / scheduler.target, 1)
        elif not any(worker.ready for worker in scheduler.workers.values()):
            return
        self._clock = now

    def delivered(self, rows: list[int]) -> None:
        self._ready += len(rows)
        self._batches += len(rows)
        self._rows += sum(rows)

    def taken(self, batches: int, waited: float) -> None:
        times = self._times
        passed = times.seconds - self._last_take
        wait = min(waited - self._waited, passed)
        times.taken += batches
        times.waited += wait
        if self._in_use:
            times.used += self._in_use
            times.own += passed - wait
        self._ready -= batches
        self._in_use, self._last_take, self._waited = batches, times.seconds, waited
        if times.seconds >= self._marks[-1].times.seconds + _RECENT_SECONDS:
            self._marks.append(self.mark())

    def began_loop(self) -> None:
        """The time between loops is not the caller's step, unless nothing else is known of that."""
        if self._times.used:
            self._in_use = 0

    def dropped_all(self) -> None:
        self._ready = self._in_use = 0

    def mark(self) -> Mark:
        return Mark(replace(self._times), {stage: pace.tally for stage, pace in self._context.paces.items()})

    def since(self, mark: Mark) -> Period:
        paces = self._context.paces
        work = {stage: pace.tally - mark.tallies.get(stage, Tally()) for stage, pace in paces.items()}
        self._latest |= {stage: tally for stage, tally in work.items() if tally.inputs}
        samples = self.batch_rows / self._context.shape.reuse
        costs = {
            stage: tally.scaled(inputs / tally.inputs)
            for stage, inputs in [(ASSEMBLY, 1.0), *self._inputs(self._outline, samples)]
            if stage in paces and (tally := self._latest.get(stage, paces[stage].tally)).inputs
        }
        return Period(self._times - mark.times, work, costs)

    def recent(self) -> Period:
        return self.since(self._marks[0])

    def _inputs(self, part: Outline, samples: float) -> Iterator[tuple[Stage, float]]:
        """How many inputs each stage takes for this part to give so many samples."""
        context = self._context
        for kind in ("transform", "decode", "generator", "sampler"):
            if pace := context.paces.get((kind, part.source)):
                samples /= pace.outputs
                yield (kind, part.source), samples
        if isinstance(part, Mapped):
            yield from self._inputs(part.parent, samples)
        elif isinstance(part, Mixed):
            drawn = [context.mixed[child.source] for child in part.children]
            shares = drawn if sum(drawn) >= 100 else part.weights or [1] * len(drawn)
            for child, share in zip(part.children, shares, strict=True):
                yield from self._inputs(child, samples * share / sum(shares))
