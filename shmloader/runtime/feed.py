"""The caller's end of a running loader: messages in, batches out."""

import io
import logging
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any

import numpy as np

from shmloader.arrays import Ints
from shmloader.columns.stack import Stacked
from shmloader.errors import LoaderError, LoaderTimeout
from shmloader.plan.batcher import State
from shmloader.plan.failure import Failure
from shmloader.plan.messages import Ask, Delivery, Fatal, Item, Notice, Report, Seek, Starving, Taken, ToPlan
from shmloader.plan.orders import Work
from shmloader.plan.settings import Settings
from shmloader.randomness import NoDice
from shmloader.runtime.links import Link
from shmloader.runtime.ring import Leases
from shmloader.runtime.whereabouts import describe_stall
from shmloader.work.executor import Executor
from shmloader.work.job import Job

log = logging.getLogger("shmloader")
SILENCE_SECONDS = 60.0


@dataclass(slots=True)
class Group:
    """What is known of the batches of one delivery, apart from their data."""

    delivery: Delivery
    lengths: list[tuple[int, Stacked]]
    """Each run of padded batches, after its first batch's number."""

    def lengths_of(self, batch: int) -> dict[str, Ints]:
        runs = (
            run.lengths_of(batch - first)
            for first, run in self.lengths
            if first <= batch < first + len(run.bounds) - 1
        )
        return next(runs, {})


Entry = tuple[Any, Group | State | Failure, int]
"""A batch, its group and its number there; or in the group's place, an epoch's end or an error."""


class Feed:
    def __init__(
        self, link: Link, job: Job, settings: Settings, convert: Callable[[Iterable[Any]], Iterable[Any]]
    ) -> None:
        self.hand: deque[Entry] = deque()
        self.report: Report | None = None
        self.skipped = 0
        self.waited = 0.0
        self.is_torn = False
        """Whether an interrupt struck in the middle of something, so that only a new feed can go on."""
        self._link: Link | None = link
        self._job, self._settings, self._convert = job, settings, convert
        self._leases = Leases(link.ring)
        self._executor = Executor(job, NoDice(), np.empty(0, np.uint8))
        self._inbox: deque[Any] = deque()
        self._chores: deque[Work] = deque()
        self._serial = 0
        self._fatal: BaseException | None = None
        self._owner = os.getpid()
        self._receiving = threading.RLock()

    @property
    def is_open(self) -> bool:
        return self._link is not None

    def send(self, message: ToPlan) -> None:
        if self._link and os.getpid() == self._owner:
            self._link.send(message)

    def seek(self, state: State) -> None:
        self._serial += 1
        self.hand.clear()
        while self._inbox:
            self._discard(self._inbox.popleft())
        self.send(Seek(self._serial, state))

    def fill(self, entries: int, wait: bool = True) -> bool:
        """Get so many entries in hand, unless that means waiting and `wait` is off."""
        with self._receiving:
            try:
                return self._fill(entries, wait)
            except Exception:
                self._require_link()  # if another thread has closed the loader, that is the cause
                raise

    def error_of(self, failure: Failure) -> BaseException:
        origin = failure.origin
        return failure.exception(
            self._job.sources[origin.source].locate(origin.shard, origin.position) if origin else ""
        )

    def ask(self, stacks: bool = False) -> Report | None:
        """A fresh report, or the last one if the plan is gone. Any thread may ask."""
        before, deadline = self.report, time.monotonic() + 5
        self.send(Ask(stacks))
        while (
            (link := self._link)
            and os.getpid() == self._owner
            and self.report is before
            and time.monotonic() < deadline
        ):
            if self._receiving.acquire(timeout=0.01):  # or else a thread that waits for a batch receives it
                try:
                    link.wait(0.01)
                    self._receive(link, work=False)
                finally:
                    self._receiving.release()
        return self.report

    def close(self) -> None:
        link, self._link = self._link, None
        self.hand.clear()
        self._inbox.clear()
        if link and os.getpid() == self._owner:
            reports = [message for message in link.close() if isinstance(message, Report)]
            self.report = reports[-1] if reports else self.report
            self._leases.close()
            del self._leases

    def _require_link(self) -> Link:
        if os.getpid() != self._owner:
            raise LoaderError("this loader was opened before the process forked. Open one in the child.")
        if self._link is None:
            raise self._fatal or LoaderError("the loader is closed")
        return self._link

    def _fill(self, entries: int, wait: bool) -> bool:
        started = now = time.monotonic()
        limit, warn_at, is_starving = self._settings.timeout.take, started + SILENCE_SECONDS, False
        self._receive(self._require_link(), work=False)
        try:
            while len(self.hand) < entries:
                link = self._require_link()
                if self._inbox:
                    self._open_next()
                    continue
                if not wait:
                    return False
                if limit and now >= started + limit:
                    raise LoaderTimeout(self._stall(limit) + "\nThe same iterator can be asked again.")
                if now >= warn_at and not limit:
                    log.warning("%s", self._stall(now - started))
                    warn_at = float("inf")
                    continue
                if self._settings.shape.starved and not is_starving and self._settings.workers != 0:
                    is_starving = True
                    self.send(Starving(self._serial))
                if self._chores:
                    self._do_chore()
                else:
                    link.wait((started + limit if limit else warn_at) - now)
                self._receive(link, work=True)
                now = time.monotonic()
        finally:
            self.waited += now - started
        return True

    def _stall(self, seconds: float) -> str:
        return describe_stall(seconds, self.ask(stacks=True), self._job)

    def _receive(self, link: Link, work: bool) -> None:
        self.is_torn = True
        for message in link.receive(work):
            match message:
                case Item(serial, content):
                    (self._inbox.append if serial == self._serial else self._discard)(content)
                case Work():
                    self._chores.append(message)
                case Report():
                    self.report = message
                case Fatal(failure):
                    self._fatal = self._fatal or self.error_of(failure)
        if self._fatal:
            self.close()
        self.is_torn = False

    def _do_chore(self) -> None:
        self.is_torn = True
        if result := self._executor.run(self._chores.popleft()):
            self.send(result)
        self.is_torn = False

    def _discard(self, content: Any) -> None:
        for part in content.parts if isinstance(content, Delivery) else ():
            self._leases.decline(part)

    def _open_next(self) -> None:
        self.is_torn = True
        content = self._inbox.popleft()
        if isinstance(content, Delivery):
            self._open(content)
        elif not isinstance(content, Notice):
            self.hand.append((None, content, 0))
        elif isinstance(content.content, Failure):
            self.skipped += 1
            error = self.error_of(content.content)
            log.warning(
                "skipped: %s",
                "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]),
            )
        else:
            log.warning("%s", content.content)
        self.is_torn = False

    def _open(self, delivery: Delivery) -> None:
        parts = [self._leases.open(part, delivery.lease_budget) for part in delivery.parts]
        *arrays, pickles = [parts[part][start : start + size] for part, start, size in delivery.buffers]
        self.send(
            Taken(self._serial, len(delivery.rows) * (delivery.bookmark is not None), self._leases.released())
        )
        file, buffers, group = io.BytesIO(pickles.data), iter(arrays), Group(delivery, [])
        batches: list[Any] = []
        while len(batches) < len(delivery.rows):
            run = pickle.load(file, buffers=buffers)
            first = len(batches)
            batches += self._convert(run)
            if isinstance(run, Stacked) and run.lengths:
                run.leaves = []
                group.lengths.append((first, run))
        self.hand.extend(zip(batches, repeat(group), count()))
