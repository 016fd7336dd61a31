"""The whole plan of one loader. A coordinator process drives it, or with no workers, the caller does."""

import math

import numpy as np

from shmloader.errors import ConfigError, LoaderTimeout
from shmloader.plan.batcher import Batcher, Batches, Bookmark, EpochEnd
from shmloader.plan.context import Context
from shmloader.plan.failure import Failure
from shmloader.plan.gauge import Gauge
from shmloader.plan.governor import Governor
from shmloader.plan.messages import (
    Ask,
    Fatal,
    Item,
    Notice,
    Proceed,
    Report,
    Resize,
    Seek,
    Starving,
    Taken,
    ToCaller,
    ToPlan,
)
from shmloader.plan.orders import Result, Span
from shmloader.plan.outbox import Outbox
from shmloader.plan.outline import Outline, reads_once
from shmloader.plan.pipeline import late_transform
from shmloader.plan.queues import Queues
from shmloader.plan.scheduler import CALLER, Command, Run
from shmloader.plan.settings import Settings
from shmloader.plan.starved import Reserve
from shmloader.plan.steps import Steps
from shmloader.plan.window import too_little_memory


class Plan:
    def __init__(self, outline: Outline, settings: Settings) -> None:
        self.context = Context(settings)
        self.scheduler = self.context.scheduler
        self.to_caller: list[ToCaller] = []
        self._outline, self._settings, self._shape = outline, settings, settings.shape
        self._steps = Steps(outline, settings)
        self._outbox = Outbox(self.context, late_transform(outline, settings))
        self.queues = Queues(self.context, outline)
        self._gauge = Gauge(self.context, outline)
        self._governor = Governor(self.context, outline, self._gauge) if settings.workers is None else None
        self._warnings: list[str] = []
        self._reads_ahead = settings.workers != 0 and not reads_once(outline)
        self._batcher: Batcher | None = None
        self._reserve: Reserve | None = None
        self._serial = -1
        self._queued = 0
        """Batches that are cut and that the caller has not yet taken."""
        self._starving = False
        self._last_event = 0.0

    def receive(self, message: ToPlan, now: float) -> None:
        self._gauge.advance(now)
        match message:
            case Taken(serial, batches, released, waited):
                self._outbox.release(released)
                if serial == self._serial and batches:
                    self._gauge.taken(batches, waited)
                    self._queued -= batches
                    self._starving = False
                    if self._reserve:
                        self._reserve.taken()
            case Seek(serial, state):
                self.scheduler.abandon_all()
                self._outbox.clear()
                self._gauge.dropped_all()
                self._keep_only_warnings()
                self._serial, self._queued, self._starving = serial, 0, False
                self._batcher = Batcher(self.context, self._outline, state, self._steps.quota)
                self._reserve = Reserve(self._shape.starved, self._shape) if self._shape.starved else None
                self.receive(Proceed(state["pass"]), now)
            case Proceed(number) if self._batcher:
                self._gauge.began_loop()
                self._batcher.rows.may_begin = math.inf if self._shape.endless else number + self._reads_ahead
            case Starving(serial):
                self._starving = serial == self._serial
            case Resize(None):
                self._governor = self._governor or Governor(self.context, self._outline, self._gauge)
            case Resize(int(workers)):
                self._governor, self.scheduler.target, self.scheduler.is_sampling = None, workers, False
            case Result():
                self.scheduler.reported(CALLER, message, now)
        if not isinstance(message, Ask):
            self._last_event = now

    def step(self, now: float) -> list[Command]:
        """Act on all that has happened. Messages for the caller gather in `to_caller`."""
        self._gauge.advance(now)
        self.scheduler.look(now)
        self._deliver()
        try:
            self._cut()
        except ConfigError as error:
            self._stop(Failure.of(error))
        self._deliver()
        self._feed_the_starved()
        if self._governor:
            self._governor.step()
        self.scheduler.caller_goes_last = self.queues.is_cautious()
        if (
            self._settings.workers != 0 or not self.to_caller
        ):  # inline, what is finished goes out before more is begun
            self.scheduler.dispatch(now)
        if self.scheduler.busy() or not self._queued:
            self._last_event = now
        elif (
            (limit := self._settings.timeout.add)
            and self._settings.workers != 0
            and now >= self._last_event + limit
        ):
            reason = (
                f"no batch was taken for {limit:g} s (timeout's `add`), so the loader freed its processes"
            )
            self.to_caller.append(Fatal(Failure.of(LoaderTimeout(reason))))
        commands, self.scheduler.commands = self.scheduler.commands, []
        self.to_caller += [c.work for c in commands if isinstance(c, Run) and c.worker == CALLER]
        return [c for c in commands if not (isinstance(c, Run) and c.worker == CALLER)]

    def deadline(self, now: float) -> float | None:
        """When `step` must run again even if nothing happens."""
        limit, deadline = self._settings.timeout.add, self.scheduler.deadline(now)
        return self._last_event + limit if limit and self._queued and deadline is None else deadline

    def close(self) -> list[Span]:
        """Drop all work, and return the memory that the caller has no lease on."""
        self.receive(Seek(-1, {"pass": 0}), 0.0)
        return self.context.slots.free_spans()

    def report(self, now: float) -> Report:
        context, scheduler = self.context, self.scheduler
        ready = self._batcher.rows.ready + self._batcher.in_hand() if self._batcher else 0
        return Report(
            stages={stage: pace.tally for stage, pace in context.paces.items()},
            recent=self._gauge.recent(),
            batch_rows=self._gauge.batch_rows,
            mixed=dict(context.mixed),
            workers=max(scheduler.target, scheduler.hosts()),
            hosts=scheduler.hosts(),
            is_starting=scheduler.is_starting(),
            held_back_by=self._governor.held_back_by() if self._governor else "",
            warnings=self._warnings,
            restarts=scheduler.restarts,
            window=context.window_samples,
            memory=context.slots.peak,
            cells=self._outbox.cells,
            samples_queued=(ready, self.queues.samples()),
            batches_queued=(self._queued, self.queues.batches()),
            busy={w.number: (w.task.order, now - w.since) for w in scheduler.busy() if w.task},
            stacks={},
        )

    def _cut(self) -> None:
        """Cut batches while their queue has room, and keep the queue of samples full."""
        lookahead, most_queued = self.queues.samples(), self.queues.batches()
        lookahead = max(lookahead, self._governor.samples_wanted()) if self._governor else lookahead
        group = self.queues.group(most_queued)
        batcher, pumped = self._batcher, False
        while batcher and batcher is self._batcher:
            room = most_queued - self._queued
            self.context.is_behind = self.scheduler.is_brisk and 2 * room > most_queued
            may_cut = batcher.epoch <= batcher.rows.may_begin and room >= group
            taken = batcher.rows.taken
            cut = batcher.take(group) if may_cut else None
            # A whole window can go into buckets that are not yet full, and then the next must be asked for.
            if cut is None and pumped and batcher.rows.taken == taken:
                break
            pumped = cut is None
            if cut is None:
                batcher.rows.pump(batcher.want() + lookahead - batcher.in_hand())
            elif isinstance(cut, Failure):
                self._stop(cut)
            elif isinstance(cut, EpochEnd):
                self._outbox.add(cut)
            elif (nbytes := cut.rows.nbytes() / len(cut)) > self._settings.memory:
                self._stop(Failure.of(too_little_memory(self._settings.memory, "one batch", nbytes)))
            else:
                self._queued += len(cut)
                self.queues.rows_cut += len(cut.rows)
                self._outbox.add(cut)

    def _stop(self, failure: Failure) -> None:
        self._outbox.add(failure)
        self._batcher = None

    def _deliver(self) -> None:
        for entry in self._outbox.finished():
            if isinstance(entry, Failure):
                self._send_notices(math.inf)
                self.to_caller.append(Item(self._serial, entry))
                self._outbox.clear()
                self._batcher = None
                return
            if isinstance(entry, EpochEnd):
                self._send_notices(entry.state["pass"] - 1)
                self.to_caller.append(Item(self._serial, entry.state))
                if self._reserve:
                    self._reserve.sent(None)
                continue
            delivery, batches = entry
            self._send_notices(math.inf if self._shape.endless else batches.bookmark.start["pass"])
            self.to_caller.append(Item(self._serial, delivery))
            if delivery.bookmark:
                self._gauge.delivered(delivery.real)
            if self._reserve and delivery.bookmark:
                self._reserve.sent(batches.rows[: int(batches.real[0])])

    def _keep_only_warnings(self) -> None:
        """Each is raised only once, so it must outlast the stream that raised it."""
        notices = self.context.notices
        warnings = [(0, content) for _, content in notices if isinstance(content, str)]
        notices.clear()
        notices.extend(warnings)

    def _send_notices(self, epoch: float) -> None:
        notices = self.context.notices
        while notices and notices[0][0] <= epoch:
            self.to_caller.append(Item(self._serial, Notice(content := notices.popleft()[1])))
            if isinstance(content, str):
                self._warnings.append(content)

    def _feed_the_starved(self) -> None:
        if not (self._starving and self._reserve and self._batcher) or self._queued or self._outbox:
            return
        if rows := self._reserve.draw():
            self._starving = False
            start = {"pass": self._batcher.epoch, "served": self._reserve.drawn, "passed": 0}
            bounds = np.array([0, len(rows)])
            self._outbox.add(Batches(rows, bounds, bounds[1:], Bookmark(start, start, 1, None)), extra=True)
