"""Take the gauge's readings to the autoscaler, and its answers to the scheduler.

It acts only on events that happen anyway, so an idle loader never wakes for it.
"""

from shmloader.plan.autoscale import DRY, Autoscaler, Reading, most_workers
from shmloader.plan.context import Context
from shmloader.plan.gauge import Gauge, Period
from shmloader.plan.outline import Outline, Shards
from shmloader.plan.pace import Pace, Tally

_PERIOD_SECONDS = 0.25


class Governor:
    def __init__(self, context: Context, outline: Outline, gauge: Gauge) -> None:
        self._context, self._scheduler, self._gauge = context, context.scheduler, gauge
        self._autoscaler = Autoscaler(context.settings.cores)
        generators = [part for part in outline.parts() if isinstance(part, Shards)]
        self._lanes = {
            ("generator", part.source): lanes_of(part, context.shape.world_size)
            for part in generators
            if not part.in_caller
        }
        self._live = {("generator", part.source) for part in generators if part.in_caller}
        self._scheduler.target = self._autoscaler.workers
        self._scheduler.is_sampling = sum(self._lanes.values()) > self._scheduler.target
        self._begin_period()

    def step(self) -> None:
        scheduler = self._scheduler
        if scheduler.is_sampling:
            self._sample()
        if self._gauge.seconds >= self._review_at:
            self._review()
        if scheduler.has_unopened():
            scheduler.target = self._autoscaler.place()

    def samples_wanted(self) -> int:
        """The lookahead that has the first shards read a second time before the others open."""
        is_free = self._scheduler.is_sampling and self._context.settings.prefetch_samples is None
        return 4 * sum(self._lanes.values()) if is_free and not self._live else 0

    def held_back_by(self) -> str:
        """Why the count does not grow although the work might use more, if so."""
        autoscaler = self._autoscaler
        if autoscaler.ceiling:
            return "more were tried and did not help"
        if autoscaler.workers >= most_workers(self._context.settings.cores):
            return "that is as far as it goes"
        return "no more fit in free memory" if autoscaler.workers >= autoscaler.fitting else ""

    def _sample(self) -> None:
        """Learn from the first shards whether they compute or wait, before the others open."""
        paces = [pace for stage in self._lanes if (pace := self._context.paces.get(stage))]
        if known := [work for pace in paces if (work := _first_impression(pace))]:
            self._fit()
            waiting = max(known, key=lambda work: work.asleep_seconds / work.own_seconds)
            self._autoscaler.expect(sum(self._lanes.values()), waiting)
            self._scheduler.is_sampling = len(known) < len(self._lanes)

    def _fit(self) -> None:
        """Workers may fill half of what was free. The ring has the other half."""
        settings = self._context.settings
        resident = max((pace.resident for pace in self._context.paces.values()), default=0)
        fitting = settings.free_memory // 2 // max(resident, 1)
        self._autoscaler.fitting = max(min(fitting, most_workers(settings.cores)), 1)

    def _begin_period(self) -> None:
        self._mark, self._workers = self._gauge.mark(), self._scheduler.target
        self._was_starting = self._scheduler.is_starting()
        self._review_at = 0.0 if self._was_starting else self._gauge.seconds + _PERIOD_SECONDS

    def _review(self) -> None:
        """A period counts only if it had one number of workers, all of them ready."""
        scheduler = self._scheduler
        if scheduler.is_starting():
            self._was_starting, self._review_at = True, 0.0
            return
        if self._was_starting or self._workers != scheduler.target:
            self._begin_period()
        elif reading := self._reading(self._gauge.since(self._mark)):
            self._fit()
            self._autoscaler.expect(sum(self._lanes.values()), reading.cost)
            scheduler.target, scheduler.is_sampling = self._autoscaler.review(reading), False
            self._begin_period()
        else:
            self._review_at = self._gauge.seconds + _PERIOD_SECONDS / 4

    def _reading(self, period: Period) -> Reading | None:
        """None while the period says too little."""
        times, dry = period.times, period.times.dry / period.times.seconds
        stages = [stage for stage in period.costs if stage not in self._live and stage[0] != "sampler"]
        cost = sum((period.costs[stage] for stage in stages), Tally())
        work = sum((period.work[stage] for stage in stages), Tally())
        pinned = sum(period.work[stage].own_seconds for stage in stages if stage in self._lanes)
        spans_tasks = 0 < 3 * work.seconds <= work.tasks * times.seconds
        if not cost.seconds or not (spans_tasks if dry >= DRY else times.used):
            return None
        return Reading(
            seconds=times.seconds,
            dry=dry,
            idle=times.idle / times.dry if times.dry else 0.0,
            movable=1 - pinned / work.own_seconds if work.own_seconds else 1.0,
            rate=work.seconds / cost.seconds / times.seconds,
            cost=cost,
            step=times.step,
        )


def lanes_of(generator: Shards, world_size: int) -> int:
    """How many of its shards a rank has open at once."""
    return min(generator.interleave, -(-generator.shards // world_size))


def _first_impression(pace: Pace) -> Tally | None:
    """A generator's kind of work, once more than the opening of its shards has been seen.

    Opening computes, in imports and page faults, so it counts only where it waits more than the rest.
    """
    whole, later = pace.tally, pace.tally - pace.opening
    plainly_waits = whole.asleep_seconds > max(10 * whole.cpu_seconds, 0.015)
    if not plainly_waits and later.seconds < 0.005 and whole.tasks < 8:
        return None
    waiting = [work for work in (whole, later) if work.asleep_seconds > 0.002]
    return max(waiting, key=lambda work: work.asleep_seconds / work.own_seconds, default=Tally(cpu_seconds=1))
