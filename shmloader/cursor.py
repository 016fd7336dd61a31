"""Walk through a loader's stream, epoch by epoch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from shmloader.arrays import Ints
from shmloader.errors import ConfigError, LoaderError
from shmloader.plan.batcher import State
from shmloader.plan.failure import Failure
from shmloader.plan.messages import Proceed, Resize
from shmloader.plan.outline import Shards, reads_once
from shmloader.plan.steps import Steps
from shmloader.recipe import Recipe, Setup
from shmloader.runtime.feed import Entry, Feed, Group
from shmloader.runtime.links import InlineLink, Link, ProcessLink
from shmloader.state import Place


@dataclass(frozen=True, slots=True)
class BatchInfo:
    """What `Loader.with_info` tells about a batch."""

    epoch: int
    index: int
    """Its number in the epoch."""
    size: int
    """Its real rows."""
    filler: int
    """The repeated rows after those, from `last_batch="fill"`."""
    last: bool
    reused: bool
    """Whether it is an extra batch from `WhenStarved`."""
    lengths: dict[str, Ints]
    """For each padded field, the rows' lengths before padding."""


class Cursor:
    def __init__(self, recipe: Recipe, convert: Callable[[Iterable[Any]], Iterable[Any]]) -> None:
        self.recipe = recipe
        self.place = Place.at_start(0)
        self.has_begun = False
        """Whether a loop has begun the place's epoch, so that the next loop begins another."""
        self.feed: Feed | None = None
        self.is_closed = False
        self.handed = self.reused = self.samples = 0
        self._convert = convert
        self._setup: Setup | None = None
        self._steps: Steps | None = None
        self._is_in_place = False
        """Whether what the feed gives next is what follows the place."""
        self._counter: str | None = None

    def setup(self) -> tuple[Setup, Steps]:
        """It is settled on opening. Until then the rank, for one, may yet change."""
        if self._setup and self._steps:
            return self._setup, self._steps
        setup = self.recipe.setup()
        return setup, Steps(setup.outline, setup.settings)

    def open(self) -> Feed:
        if self.is_closed:
            raise LoaderError("the loader is closed. Use it inside its `with` block.")
        if self.feed and not self.feed.is_torn:
            return self.feed
        self._drop_feed()
        setup, steps = self.setup()
        steps.check(self.place.epoch)
        settings, shape = replace(setup.settings, workers=self.recipe.workers), setup.settings.shape
        link: Link
        if settings.workers == 0:
            link = InlineLink(setup.job, setup.outline, settings)
        else:
            link = ProcessLink(setup.job, setup.outline, settings, self.recipe.start_method)
        self._setup, self._steps, self.feed = setup, steps, Feed(link, setup.job, settings, self._convert)
        self._counter = (
            "index"
            if shape.batches_per_epoch
            else "samples"
            if shape.repeats
            else "batches"
            if shape.endless
            else None
        )
        self._read_ahead()
        return self.feed

    def close(self) -> None:
        self.is_closed = True
        if self.feed:
            self.feed.close()

    def reopen(self) -> None:
        if self.is_closed:
            self.is_closed = False
            self._drop_feed()
        self.open()

    def resize(self, workers: int | None) -> None:
        if self.feed and (workers == 0) != (self.recipe.workers == 0):
            setup = self.setup()[0]
            if not setup.settings.shape.ordered or reads_once(setup.outline):
                raise ConfigError(
                    "this stream cannot be taken up again elsewhere, so "
                    "num_workers cannot change to or from 0"
                )
            self._drop_feed()
        elif self.feed and workers != 0:
            self.feed.send(Resize(workers))
        self.recipe.workers = workers

    def jump(self, place: Place) -> None:
        self.place, self.has_begun, self._is_in_place = place, False, False
        self._read_ahead()

    def next_epoch(self) -> int:
        """The epoch that the next loop would serve."""
        if self.place.may_be_last and not self.has_begun and not self.is_closed:
            self.peek()
        return self.place.epoch + self.has_begun

    def begin(self) -> None:
        """Go to where the next loop starts."""
        feed = self.open()
        if self.has_begun:
            shape = self.setup()[0].settings.shape
            if self._is_in_place and self._end_is_next():
                self._pass_end(feed.hand.popleft())
            elif shape.endless or shape.rolls:
                self.place = self._continued(self.place.plan_state())
            else:
                self.place, self._is_in_place = Place.at_start(self.place.epoch + 1), False
            self.has_begun = False
        while True:
            self._get_in_place(feed)
            feed.send(Proceed((self.place.plan_state() or {})["pass"]))
            if self._counter and self.place.goal is None:
                self.place.goal = self._goal(self.place)
            if not self.place.may_be_last:
                return
            if isinstance(
                self._look(1)[1], dict
            ):  # saved after the last batch: there is no empty epoch to serve
                self._pass_end(feed.hand.popleft())
            self.place.may_be_last = False

    def peek(self) -> Any:
        """The batch that follows the place. With `has_begun`, that is in the loop in progress."""
        if not self.has_begun:
            self.begin()
        for ahead in (1, 2):
            batch, what, _ = self._look(ahead)
            if isinstance(what, Group):
                return batch
            if isinstance(what, Failure):
                raise self.open().error_of(what)
            self.open().send(Proceed(what["pass"]))
        raise LoaderError("there is no batch to look at: the epoch is empty")

    def take(self) -> Any:
        """The next batch of the epoch. This runs for every batch, so it does as little as it can."""
        place, feed = self.place, self.feed
        if self._counter and getattr(place, self._counter) >= place.goal:
            self.place, self.has_begun = self._continued(place.plan_state()), False
            raise StopIteration
        if not (feed and feed.hand and self._is_in_place):
            self._look(1)
            feed = self.feed
            assert feed is not None
        batch, group, number = entry = feed.hand.popleft()
        if type(group) is not Group:
            self._pass_end(entry)
            raise StopIteration
        delivery = group.delivery
        if delivery.bookmark:
            place.bookmark, place.offset = delivery.bookmark, delivery.first + number + 1
            place.batches += 1
        else:
            self.reused += 1
        place.index += 1
        place.samples += delivery.real[number]
        self.handed += 1
        self.samples += delivery.real[number]
        return batch

    def take_with_info(self) -> tuple[Any, BatchInfo]:
        place = self.place
        if self._is_over(place) or not isinstance(group := self._look(1)[1], Group):
            return self.take()  # type: ignore[no-any-return]  # which raises
        number, delivery = self._look(1)[2], group.delivery
        is_last = not self._counter and isinstance(self._look(2)[1], dict)
        batch, real = self.take(), delivery.real[number]
        rest = (is_last or self._is_over(place), delivery.bookmark is None, group.lengths_of(number))
        return batch, BatchInfo(place.epoch, place.index - 1, real, delivery.rows[number] - real, *rest)

    def saved_place(self) -> Place:
        """The place to resume from. After an epoch's last batch, that is the start of the next."""
        setup, steps = self.setup()
        place, shape = self.place, setup.settings.shape
        if self._is_over(place):
            place = self._continued(place.plan_state())
        elif self.has_begun and not shape.endless and place.index:
            if self._is_in_place and self._end_is_next() and self.feed:
                place = self._after_end(self.feed.hand[0])
            elif not shape.rolls and not steps.unknown_because():
                place = (
                    place if place.batches < steps.in_epoch(place.epoch) else Place.at_start(place.epoch + 1)
                )
            else:
                place = replace(place, may_be_last=not (self._is_in_place and self.feed and self.feed.hand))
        if any(isinstance(part, Shards) and not part.replay for part in setup.outline.parts()):
            state = place.plan_state() or {"pass": place.epoch}
            place = replace(place, plan={"pass": state["pass"]}, bookmark=None, may_be_last=False)
        return place

    def count(self, in_progress: bool) -> int:
        """The batches of the epoch in progress, or else of the next."""
        setup, steps = self.setup()
        shape = setup.settings.shape
        if shape.batches_per_epoch:
            return shape.batches_per_epoch
        place = self._continued(None) if self.has_begun and not in_progress else self.place
        varies = shape.counts_by_length and (shape.samples_per_epoch or (shape.rolls and not shape.in_step))
        reason = "batches' sizes depend on their samples' lengths" if varies else None
        if reason := reason or (None if shape.samples_per_epoch else steps.unknown_because()):
            raise TypeError(f"the number of batches is unknown: {reason}. batches_per_epoch would fix it.")
        if shape.samples_per_epoch:
            return place.index - (place.samples - (place.goal or self._goal(place))) // shape.rows
        if shape.endless:
            return place.index + (place.goal or self._goal(place)) - place.batches
        if shape.rolls:
            passes = (self.place.plan_state() or {})["pass"] - place.origin + 1
            return place.index + steps.rolled(passes) - place.batches
        return steps.in_epoch(place.epoch)

    def _goal(self, place: Place) -> int:
        setup, steps = self.setup()
        shape = setup.settings.shape
        if shape.samples_per_epoch:
            return (place.samples // shape.samples_per_epoch + 1) * shape.samples_per_epoch
        return shape.batches_per_epoch or steps.next_rolled(place.batches)

    def _is_over(self, place: Place) -> bool:
        return bool(self._counter and place.goal and getattr(place, self._counter) >= place.goal)

    def _continued(self, plan: State | None) -> Place:
        """The start of the next epoch of the same stream."""
        return replace(self.place, epoch=self.place.epoch + 1, index=0, goal=None, plan=plan, bookmark=None)

    def _end_is_next(self) -> bool:
        feed = self.feed
        if not feed or self.is_closed or feed.is_torn or not feed.is_open:
            return False
        return feed.fill(1, wait=False) and isinstance(feed.hand[0][1], dict)

    def _after_end(self, entry: Entry) -> Place:
        state = entry[1]
        assert isinstance(state, dict)
        return (
            self._continued(state)
            if self.setup()[0].settings.shape.rolls
            else Place.at_start(self.place.epoch + 1)
        )

    def _pass_end(self, entry: Entry) -> None:
        if isinstance(entry[1], Failure):
            self._is_in_place = False
            raise self.open().error_of(entry[1])
        self.place, self.has_begun = self._after_end(entry), False

    def _look(self, ahead: int) -> Entry:
        feed = self.open()
        self._get_in_place(feed)
        feed.fill(ahead)
        return feed.hand[ahead - 1]

    def _get_in_place(self, feed: Feed) -> None:
        if not self._is_in_place:
            place = self.place
            place.plan, place.bookmark = (
                place.plan_state() or self.setup()[1].state_after(place.origin, place.batches),
                None,
            )
            feed.seek(place.plan)
            self._is_in_place = True

    def _read_ahead(self) -> None:
        if self.feed and self.feed.is_open and not reads_once(self.setup()[0].outline):
            self._get_in_place(self.feed)

    def _drop_feed(self) -> None:
        if self.feed:
            self.feed.close()
        self.feed, self._is_in_place = None, False
