"""The caller's end of a running loader: messages in, batches out."""

import io
import logging
import math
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
from shmloader.columns.pickling import detached
from shmloader.columns.stacked import Stacked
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
_ANSWER_SECONDS = 3.0
_NAP_SECONDS = 0.25
"""A wait is cut this short, because a signal handler may have received what it was waiting for."""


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
    """One thread takes batches. Others, and signal handlers, may ask for a report or close at any moment."""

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
        self.ring, self._leases = link.ring, Leases(link.ring)
        self._executor = Executor(job, NoDice(), np.empty(0, np.uint8))
        self._inbox: deque[Any] = deque()
        self._chores: deque[Work] = deque()
        self._serial = 0
        self._fatal: BaseException | None = None
        self._owner = os.getpid()
        self._receiving = threading.RLock()
        self._may_free = False
        self._midway: int | None = None
        """The thread that is in the middle of a `_step`."""
        if settings.timeout.add and settings.workers != 0:
            threading.Thread(target=self._listen, name="shmloader listener", daemon=True).start()

    @property
    def is_open(self) -> bool:
        return self._link is not None and os.getpid() == self._owner

    def send(self, message: ToPlan) -> None:
        if (link := self._link) and self.is_open:
            link.send(message)

    def seek(self, state: State) -> None:
        self.hand.clear()
        if not self.is_open:
            return
        with self._receiving:
            self._serial += 1
            while self._inbox:
                self._discard(self._inbox.popleft())
            self.send(Seek(self._serial, state))

    def fill(self, entries: int, wait: bool = True) -> bool:
        """Get so many entries in hand, unless that means waiting and `wait` is off."""
        self._require_link()
        if not self._receiving.acquire(blocking=wait):
            return len(self.hand) >= entries
        try:
            if wait or not self._midway:
                self._fill(entries, wait)
            return len(self.hand) >= entries
        except Exception:
            self._require_link()  # if another thread has closed the loader, that is the cause
            raise
        finally:
            self._receiving.release()

    def error_of(self, failure: Failure) -> BaseException:
        origin = failure.origin
        return failure.exception(
            self._job.sources[origin.source].locate(origin.shard, origin.position) if origin else ""
        )

    def ask(self, stacks: bool = False) -> Report | None:
        """A fresh report, or the last one if the plan is gone or does not answer."""
        before, deadline = self.report, time.monotonic() + _ANSWER_SECONDS
        if self._midway == threading.get_ident():
            return self.report  # a signal handler has interrupted the step that would receive the answer
        self.send(Ask(stacks))
        self._receive_aside()
        while self.is_open and self.report is before and time.monotonic() < deadline:
            time.sleep(0.0005)
            self._receive_aside()
        return self.report

    def close(self) -> None:
        link, self._link = self._link, None
        self.hand.clear()
        if link and os.getpid() == self._owner:
            try:
                self.report = link.close() or self.report
            finally:
                self._may_free = True
                self._free()

    def _free(self) -> None:
        """Memory must not go from under a step that is midway, so that step frees it as it ends."""
        if self._may_free and not self._midway:
            self._may_free = False
            self.hand.clear()
            self._inbox.clear()
            self._leases.close()

    def _require_link(self) -> Link:
        if os.getpid() != self._owner:
            raise LoaderError("this loader was opened before the process forked. Open one in the child.")
        if link := self._link:
            return link
        if threading.current_thread().daemon and not threading.main_thread().is_alive():
            raise SystemExit  # the program is ending, and this ends the thread without a traceback
        raise self._fatal or LoaderError("the loader is closed")

    def _fill(self, entries: int, wait: bool) -> None:
        started = now = time.monotonic()
        limit, is_starving = self._settings.timeout.take, False
        patience = limit or SILENCE_SECONDS
        self._step(self._receive)
        while len(self.hand) < entries:
            link = self._require_link()
            if self._inbox:
                self._step(self._open_next)
                continue
            if not wait:
                return
            if now >= started + patience:
                stall = describe_stall(limit or now - started, self.ask(stacks=True), self._job)
                if limit:
                    raise LoaderTimeout(f"{stall}\nThe same iterator can be asked again.")
                log.warning("%s", stall)
                patience = math.inf
                continue
            if self._settings.shape.starved and not is_starving and self._settings.workers != 0:
                is_starving = True
                self.send(Starving(self._serial))
            if self._chores:
                self._step(self._do_chore)
            else:
                link.wait(min(started + patience - now, _NAP_SECONDS))
            self._step(self._receive, True)
            before, now = now, time.monotonic()
            self.waited += now - before

    def _step(self, step: Callable[..., None], *arguments: Any) -> None:
        """Do something that cannot be taken up again if it is interrupted."""
        try:
            self._midway = threading.get_ident()
            self._require_link()
            step(*arguments)
        except BaseException:
            self.is_torn = self.is_open
            raise
        finally:
            self._midway = None
            self._free()

    def _receive_aside(self) -> None:
        """Receive without taking a batch, unless a thread that waits for one is receiving everything."""
        if self._receiving.acquire(blocking=False):
            try:
                if not self._midway:
                    self._step(self._receive)
            except Exception:
                if self.is_open:
                    raise
            finally:
                self._receiving.release()

    def _listen(self) -> None:
        """The `add` timeout strikes while the caller is elsewhere, and its share must be freed too."""
        while self.is_open:
            self._receive_aside()
            time.sleep(0.1)

    def _receive(self, work: bool = False) -> None:
        for message in self._require_link().receive(work):
            match message:
                case Item(serial, content):
                    (self._inbox.append if serial == self._serial else self._discard)(content)
                case Work():
                    self._chores.append(message)
                case Report():
                    self.report = message
                case Fatal(failure) if self.is_open:
                    self._fatal = self._fatal or self.error_of(failure)
        if self._fatal:
            self.close()

    def _do_chore(self) -> None:
        if result := self._executor.run(self._chores.popleft()):
            self.send(result)

    def _discard(self, content: Any) -> None:
        for part in content.parts if isinstance(content, Delivery) else ():
            self._leases.decline(part)

    def _open_next(self) -> None:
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

    def _open(self, delivery: Delivery) -> None:
        parts = list(map(self._leases.open, delivery.parts))
        # A caller that keeps its batches must not starve the ring, so past a budget it gets copies.
        must_copy = self._leases.pinned() > delivery.lease_budget
        *arrays, pickles = [parts[part][start : start + size] for part, start, size in delivery.buffers]
        fresh = len(delivery.rows) if delivery.bookmark else 0
        self.send(Taken(self._serial, fresh, self._leases.released(), self.waited))
        file, buffers, group = io.BytesIO(pickles.data), iter(arrays), Group(delivery, [])
        batches: list[Any] = []
        while len(batches) < len(delivery.rows):
            run = pickle.load(file, buffers=buffers)
            first = len(batches)
            batches += self._convert(list(map(detached, run)) if must_copy else run)
            if isinstance(run, Stacked) and run.lengths:
                run.leaves, run.lengths = [], detached(run.lengths) if must_copy else run.lengths
                group.lengths.append((first, run))
        self.hand.extend(zip(batches, repeat(group), count()))
