"""Where epochs end and how long they are, as far as that follows from counts alone.

An epoch is one pass over the source, and the plan says when it ends. The exception is an endless
stream, from which the caller cuts epochs by counting up to each one's goal.
"""

from dataclasses import replace

from shmloader.plan.batcher import State
from shmloader.plan.outline import Outline, Shards, reads_once
from shmloader.plan.settings import Settings
from shmloader.plan.steps import Steps
from shmloader.state import Place


class Epochs:
    def __init__(self, outline: Outline, settings: Settings) -> None:
        self.steps = Steps(outline, settings)
        self._outline, self._shape = outline, settings.shape
        self.counter = "batches"
        """The field of a place that its goal is a value of."""
        if self._shape.repeats:
            self.counter = "index" if self._shape.batches_per_epoch else "samples"

    def goal(self, place: Place) -> int | None:
        shape = self._shape
        if place.goal or not shape.endless:
            return place.goal
        if shape.samples_per_epoch:
            return (place.samples // shape.samples_per_epoch + 1) * shape.samples_per_epoch
        return shape.batches_per_epoch or self.steps.next_rolled(place.batches)

    def has_reached_goal(self, place: Place) -> bool:
        return place.goal is not None and getattr(place, self.counter) >= place.goal

    def after(self, place: Place, end: State | None = None) -> Place:
        """The start of the epoch after the place's. `end` is the plan's state at the end of that pass."""
        if not (self._shape.endless or self._shape.rolls):
            return Place.at_start(place.epoch + 1)
        plan = end or place.plan_state()
        return Place(place.epoch + 1, place.origin, plan, batches=place.batches, samples=place.samples)

    def is_past_last_batch(self, place: Place) -> bool | None:
        """Whether the place's epoch has handed out all its batches, or None if only the plan can tell."""
        if self._shape.endless:
            return self.has_reached_goal(place)
        # A sampler's length is not trusted with this: were it short, a resume would lose samples.
        if self._shape.rolls or self.steps.unknown_because() or reads_once(self._outline):
            return None
        return place.index >= self.steps.in_epoch(place.epoch)

    def resumable(self, place: Place) -> Place:
        """The place, or the start of its pass if a generator cannot be replayed up to it."""
        if any(isinstance(part, Shards) and not part.replay for part in self._outline.parts()):
            return replace(place, plan={"pass": place.plan_state()["pass"]}, bookmark=None, may_be_last=False)
        return place

    def of_this_rank(self, other: Place) -> Place:
        """This rank's place after as many steps as another's."""
        plan = self.steps.state_after(other.origin, other.batches)
        may_have_fewer = bool(other.index) and not self._shape.even and not self._shape.endless
        return replace(other, plan=plan, may_be_last=other.may_be_last or may_have_fewer)

    def require_length(self) -> None:
        shape, reason = self._shape, None
        if shape.counts_by_length and (shape.samples_per_epoch or (shape.rolls and not shape.in_step)):
            reason = "batches' sizes depend on their samples' lengths"
        elif not shape.repeats:
            reason = self.steps.unknown_because()
        if reason:
            raise TypeError(f"the number of batches is unknown: {reason}. batches_per_epoch would fix it.")

    def length(self, place: Place) -> int:
        """All the batches of the place's epoch, once `require_length` has passed."""
        shape, goal = self._shape, self.goal(place)
        if goal is not None:
            step = shape.rows if shape.samples_per_epoch else 1
            missing: int = goal - getattr(place, self.counter)
            return place.index - -missing // step
        if shape.rolls:
            passes = place.plan_state()["pass"] - place.origin + 1
            return place.index + self.steps.rolled(place.origin, passes) - place.batches
        return self.steps.in_epoch(place.epoch)

    def next_length(self, place: Place, has_begun: bool) -> int:
        """The same for the epoch that a new loop would serve."""
        may_be_over = (has_begun or place.may_be_last) and not self._shape.endless
        if may_be_over and place.index >= self.length(place):
            return self.length(self.after(place, {"pass": place.plan_state()["pass"] + 1}))
        return self.length(self.after(place) if has_begun else place)
