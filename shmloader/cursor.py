"""Walk through a loader's stream, epoch by epoch.

The cursor's place is the truth. The feed only runs ahead of it, so a feed can be dropped at any
time: a new one is sent to the place, and the same batches follow.
"""

from dataclasses import dataclass, replace
from typing import Any

from shmloader.arrays import Ints
from shmloader.epochs import Epochs
from shmloader.errors import ConfigError, LoaderError
from shmloader.plan.batcher import State
from shmloader.plan.failure import Failure
from shmloader.plan.messages import Proceed, Resize
from shmloader.plan.outline import reads_once
from shmloader.plan.settings import Settings
from shmloader.recipe import Convert, Recipe, Setup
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
    def __init__(self, recipe: Recipe, convert: Convert) -> None:
        self.recipe = recipe
        self.place = Place.at_start(0)
        self.has_begun = False
        """Whether a loop has begun the place's epoch, so that the next loop begins another."""
        self.feed: Feed | None = None
        self.is_closed = False
        self.handed = self.reused = self.samples = 0
        self._convert = convert
        self._settled: tuple[Setup, Epochs] | None = None
        self._counter = ""
        self._is_in_place = False
        """Whether what the feed gives next is what follows the place."""

    def setup(self) -> tuple[Setup, Epochs]:
        """It is settled on opening. Until then the rank, for one, may yet change."""
        if self._settled:
            return self._settled
        setup = self.recipe.setup()
        return setup, Epochs(setup.outline, setup.settings)

    @property
    def settings(self) -> Settings:
        return self.setup()[0].settings

    @property
    def epochs(self) -> Epochs:
        return self.setup()[1]

    # The feed

    def open(self) -> Feed:
        if self.is_closed:
            raise LoaderError("the loader is closed. Use it inside its `with` block.")
        if self.feed and not self.feed.is_torn:
            return self.feed
        self._drop_feed()
        setup, epochs = self.setup()
        epochs.steps.check(self.place.epoch)
        settings = replace(setup.settings, workers=self.recipe.workers)
        link: Link
        if settings.workers == 0:
            link = InlineLink(setup.job, setup.outline, settings)
        else:
            link = ProcessLink(setup.job, setup.outline, settings, self.recipe.start_method)
        self._settled, self._counter = (setup, epochs), epochs.counter
        self.feed = Feed(link, setup.job, settings, self._convert)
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
            if not self._can_change_feed(self.feed):
                raise ConfigError(
                    "num_workers cannot change to or from 0 in the middle of a stream that cannot be read "
                    "again (ordered=False, replay=False, a sampler or a live iterator). Change it between "
                    "epochs, or keep one worker."
                )
            self._drop_feed()
        elif self.feed and workers != 0:
            self.feed.send(Resize(workers))
        self.recipe.workers = workers

    def _can_change_feed(self, feed: Feed) -> bool:
        if self.settings.shape.ordered and not reads_once(self.setup()[0].outline):
            return True
        return not (self.has_begun or self.place.batches or feed.hand)

    def _drop_feed(self) -> None:
        if self.feed:
            self.feed.close()
        self.feed, self._is_in_place = None, False

    def _read_ahead(self) -> None:
        if self.feed and self.feed.is_open and not reads_once(self.setup()[0].outline):
            self._feed_in_place()

    def _feed_in_place(self) -> Feed:
        feed = self.open()
        if not self._is_in_place:
            feed.seek(self.place.plan_state())
            self._is_in_place = True
        return feed

    def _look(self, ahead: int = 1) -> Entry:
        """Wait for an entry after the place, and leave it in hand."""
        feed = self._feed_in_place()
        feed.fill(ahead)
        return feed.hand[ahead - 1]

    def _glance(self) -> Group | State | Failure | None:
        """What follows the place, if it has arrived."""
        feed = self.feed
        is_running = self._is_in_place and feed and feed.is_open and not feed.is_torn
        return feed.hand[0][1] if feed and is_running and feed.fill(1, wait=False) else None

    # Epochs

    def jump(self, place: Place) -> None:
        self.place, self.has_begun, self._is_in_place = place, False, False
        self._read_ahead()

    def next_epoch(self) -> int:
        """The epoch that the next loop would serve."""
        if self.place.may_be_last and not self.is_closed:
            self.begin()
        return self.place.epoch + self.has_begun

    def begin(self) -> None:
        """Go to where the next loop starts."""
        self._follow_samplers()
        self.open()
        if self.has_begun:
            self._leave_epoch()
        self._proceed()
        if self.place.may_be_last:
            if isinstance(self._look()[1], dict):
                self._pass_end()
                self._proceed()
            self.place.may_be_last = False

    def _follow_samplers(self) -> None:
        """A sampler's length may change between epochs. The plan needs it only to keep ranks in step."""
        if self._settled and (setup := self._settled[0].with_samplers_measured()):
            self._settled = setup, Epochs(setup.outline, setup.settings)
            if setup.settings.shape.in_step and not self.is_closed:
                self._drop_feed()

    def _leave_epoch(self) -> None:
        """After a `break`. What was read ahead still serves if no batch was left, or the stream goes on."""
        shape = self.settings.shape
        following = self._look()[1] if shape.rolls and not shape.endless else self._glance()
        if isinstance(following, dict):
            self._pass_end()
        else:
            self._is_in_place &= shape.endless or shape.rolls
            self.place, self.has_begun = self.epochs.after(self.place), False

    def _proceed(self) -> None:
        self._feed_in_place().send(Proceed(self.place.plan_state()["pass"]))
        self.place.goal = self.epochs.goal(self.place)

    def _pass_end(self) -> None:
        """Go past the end of an epoch, which is next in hand, or raise the error that is there instead."""
        feed = self.feed
        assert feed is not None
        end = feed.hand.popleft()[1]
        if isinstance(end, Failure):
            self._is_in_place = False
            raise feed.error_of(end)
        assert isinstance(end, dict)
        self.place, self.has_begun = self.epochs.after(self.place, end), False

    def saved_place(self) -> Place:
        """The place to resume from. After an epoch's last batch, that is the start of the next."""
        epochs, place = self.epochs, self.place
        if not (self.has_begun and place.index):
            return epochs.resumable(place)
        is_past_last = epochs.is_past_last_batch(place)
        following = self._glance() if is_past_last is None else None
        if isinstance(following, dict):
            place = epochs.after(place, following)
        elif is_past_last:
            place = epochs.after(place)
        elif is_past_last is None and not (isinstance(following, Group) and following.delivery.bookmark):
            place = replace(place, may_be_last=True)  # saving never waits, so the resume will find out
        return epochs.resumable(place)

    # Batches

    def take(self) -> Any:
        """The next batch of the epoch. This runs for every batch, so it does as little as it can."""
        place, feed = self.place, self.feed
        if place.goal is not None and getattr(place, self._counter) >= place.goal:
            self.place, self.has_begun = self.epochs.after(place), False
            raise StopIteration
        batch, group, number = feed.hand[0] if feed and feed.hand and self._is_in_place else self._look()
        if type(group) is not Group:
            self._pass_end()
            raise StopIteration
        self.feed.hand.popleft()  # type: ignore[union-attr]
        delivery = group.delivery
        if delivery.bookmark:
            place.bookmark, place.offset = delivery.bookmark, delivery.first + number + 1
            place.batches += 1
        else:
            self.reused += 1
        rows = delivery.real[number]
        place.index += 1
        place.samples += rows
        self.handed += 1
        self.samples += rows
        return batch

    def take_with_info(self) -> tuple[Any, BatchInfo]:
        place, epochs = self.place, self.epochs
        _, group, number = (None, None, 0) if epochs.has_reached_goal(place) else self._look()
        ends_pass = isinstance(group, Group) and place.goal is None and isinstance(self._look(2)[1], dict)
        batch = self.take()
        assert isinstance(group, Group)  # or else `take` has raised
        delivery = group.delivery
        return batch, BatchInfo(
            epoch=place.epoch,
            index=place.index - 1,
            size=delivery.real[number],
            filler=delivery.rows[number] - delivery.real[number],
            last=ends_pass or epochs.has_reached_goal(place),
            reused=delivery.bookmark is None,
            lengths=group.lengths_of(number),
        )

    def peek(self) -> Any:
        """The batch that follows the place, which after an epoch's last is the next epoch's first."""
        for ahead in (1, 2):
            batch, what, _ = self._look(ahead)
            if isinstance(what, Group):
                return batch
            if isinstance(what, Failure):
                raise self.open().error_of(what)
            self.open().send(Proceed(what["pass"]))
        raise LoaderError(f"there is no batch to look at: {NO_BATCHES}")

    def count(self, is_in_loop: bool) -> int:
        """The batches of the epoch in progress, or else of the next."""
        if not is_in_loop:
            self._follow_samplers()
        epochs = self.epochs
        epochs.require_length()
        return epochs.length(self.place) if is_in_loop else epochs.next_length(self.place, self.has_begun)


NO_BATCHES = 'the source is empty, a filter passes nothing, or last_batch="drop" leaves no full batch'
