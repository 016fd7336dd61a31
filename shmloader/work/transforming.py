"""Fetch samples, and pass them through `map`, `filter` and `flat_map`.

Each sample gets its own seed, so that draws do not depend on how samples are divided among tasks.
Seeding costs more than a cheap function does, so generators that a cheap function has been seen not
to use are left out. If it uses one after all, the task is done again with that one seeded.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from shmloader import checks
from shmloader.columns.capture import Capture, Store
from shmloader.columns.table import Table
from shmloader.errors import SampleError
from shmloader.randomness import Dice, Die, Scope, Watch, scoped
from shmloader.sources.source import Step

_WARM_BYTES, _WARM_SAMPLES = 512 << 10, 512
_TRIAL_SAMPLES = 16
_CHEAP_SECONDS = 300e-6

clock = time.perf_counter


@dataclass
class Outcome:
    consumed: int = 0
    table: Table | None = None
    lengths: list[int] = field(default_factory=list)
    error: BaseException | None = None
    where: str = ""
    step_seconds: tuple[float, ...] = ()


class Restored:
    """A table's samples, copied out a few at a time so that they are in the cache when they are used."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __len__(self) -> int:
        return self._table.count

    def __iter__(self) -> Iterator[Any]:
        table = self._table
        step = max(table.count * _WARM_BYTES // (table.nbytes() + 1), 1)
        step = min(step, _WARM_SAMPLES)
        return chain.from_iterable(self._some(start, start + step) for start in range(0, table.count, step))

    def _some(self, start: int, end: int) -> Iterable[Any]:
        part = self._table if end - start >= self._table.count else self._table.take(slice(start, end))
        try:
            return part.samples()
        except Exception:  # again one by one, so that it is raised in its sample's place
            return (part.take(slice(row, row + 1)).samples()[0] for row in range(part.count))


Inputs = list[Any] | Restored


class Transformer:
    """One source's functions in one worker."""

    def __init__(self, steps: Sequence[Step], dice: Dice) -> None:
        self._inputs = 0
        self._capture = Capture()
        self._steps, self._dice = steps, dice
        self._used: set[Die] = set()
        self._first_draws: dict[Die, object] = {}
        self._trials = _TRIAL_SAMPLES
        self._is_cheap = False
        self._fetches_many = True

    def run(
        self, data: Any, items: Inputs, seed: int, deadline: float, store: Callable[[], Store | None]
    ) -> Outcome:
        """Transform `items`, or with `data`, those that they index. Item i gets the seed plus i."""
        while True:
            dice = list(self._dice.all())
            unseeded = (
                [die for die in dice if die not in self._used] if self._is_cheap and not self._trials else []
            )
            watch, seeded = self._armed(unseeded), [die for die in dice if die not in unseeded]
            started = clock()
            with watch:
                outcome = self._attempt(data, items, seed, deadline, Capture(store=store()), seeded)
            self._is_cheap = clock() - started < _CHEAP_SECONDS * outcome.consumed
            if not self._note_used(unseeded, watch) and len(self._dice.all()) == len(dice):
                return outcome

    @property
    def progress(self) -> int:
        return self._inputs + len(self._capture)

    def _armed(self, dice: Sequence[Die]) -> Watch:
        for die in dice:
            if die not in self._first_draws:
                die.seed(0)
                self._first_draws[die] = die.draw()
            die.seed(0)
        return Watch(dice)

    def _note_used(self, armed: Iterable[Die], watch: Watch) -> bool:
        used = watch.read | {die for die in armed if die.draw() != self._first_draws[die]}
        self._used |= used
        return bool(used)

    def _attempt(
        self, data: Any, items: Inputs, seed: int, deadline: float, capture: Capture, dice: list[Die]
    ) -> Outcome:
        outcome, scope, self._capture = Outcome(), Scope(), capture
        seconds = [0.0] * (1 + len(self._steps))
        with scoped(scope):
            started = clock()
            fetched = None if data is None else self._fetch_many(data, list(items), scope)
            seconds[0] = (clock() - started) / len(items)
            try:
                inputs = self._seeded(fetched or items, seed, deadline, scope, dice, outcome)
                fetch = None if data is None or fetched else _fetcher(data)
                # The first input is timed step by step, which tells `stats` which function is slow.
                capture.add(self._chain(_first(inputs), fetch, outcome, seconds))
                capture.add(self._chain(inputs, fetch, outcome, None))
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                outcome.error = error
        outcome.table = capture.flush()
        del outcome.lengths[outcome.table.count if outcome.table else 0 :]
        outcome.step_seconds = tuple(seconds)
        return outcome

    def _fetch_many(self, data: Any, indices: list[int], scope: Scope) -> list[Any] | None:
        """The items from one `__getitems__`, unless it fails or draws, which must happen sample by sample."""
        if not (self._fetches_many and len(indices) > 1 and getattr(data, "__getitems__", None)):
            return None
        dice = self._dice.all()
        states = self._dice.save()
        watch = self._armed(dice)
        try:
            with watch:
                items = _listed(data.__getitems__(indices), len(indices))
        except Exception:
            items = None
        self._fetches_many = not self._note_used(dice, watch) and scope.asked_for is None
        self._dice.restore(states)
        return items if self._fetches_many else None

    def _seeded(
        self, items: Inputs, seed: int, deadline: float, scope: Scope, dice: list[Die], outcome: Outcome
    ) -> Iterator[Any]:
        scope.asked_for = None
        remaining = iter(items)
        for outcome.consumed in range(1, len(items) + 1):
            item = next(remaining)  # after the count, since restoring an item may fail
            scope.seed = seed = seed + 1
            for die in dice:
                die.seed(seed)
            yield item
            if self._trials:
                self._trials -= 1
                self._used.update(die for die in dice if _was_used(die, seed))
            self._inputs += 1
            if clock() > deadline:
                return

    def _chain(
        self,
        samples: Iterator[Any],
        fetch: Callable[[Any], Any] | None,
        outcome: Outcome,
        seconds: list[float] | None,
    ) -> Iterator[Any]:
        steps = [("__getitem__", fetch)] + [(step.kind, step.fn) for step in self._steps]
        for i, (kind, fn) in enumerate(steps):
            if fn is not None:
                name = str(self._steps[i - 1]) if i else kind
                samples = _apply(
                    kind, fn if seconds is None else _timed(kind, fn, seconds, i), samples, name, outcome
                )
        return samples


def _apply(
    kind: str, fn: Callable[[Any], Any], samples: Iterator[Any], name: str, outcome: Outcome
) -> Iterator[Any]:
    """A generator, unlike `map`, turns the function's StopIteration into an error."""
    try:
        if kind == "filter":
            for sample in samples:
                if fn(sample):
                    yield sample
        elif kind == "flat_map":
            for sample in samples:
                yield from _many(fn(sample))
        elif kind == "Buckets":
            for sample in samples:
                length = fn(sample)
                if type(length) is not int or length < 0:
                    length = checks.integer("a sample's length", length, 0)
                outcome.lengths.append(length)
                yield sample
        else:
            for sample in samples:
                yield fn(sample)
    except GeneratorExit:
        raise
    except BaseException:
        outcome.where = outcome.where or f"in {name}"
        raise


def _timed(kind: str, fn: Callable[[Any], Any], seconds: list[float], step: int) -> Callable[[Any], Any]:
    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        started = clock()
        try:
            return function(*arguments)
        finally:
            seconds[step] += clock() - started

    def each(sample: Any) -> Iterator[Any]:
        outputs = iter(_many(call(fn, sample)))
        while (output := call(next, outputs, each)) is not each:
            yield output

    return each if kind == "flat_map" else lambda sample: call(fn, sample)


def _many(result: Any) -> Iterable[Any]:
    if isinstance(result, Mapping | str | bytes) or not isinstance(result, Iterable):
        raise SampleError(
            f"flat_map's function must return a list or yield samples, not return a {type(result).__name__}"
        )
    return result


def _first(items: Iterator[Any]) -> Iterator[Any]:
    yield next(items)


def _was_used(die: Die, seed: int) -> bool:
    drawn = die.draw()
    die.seed(seed)
    return drawn != die.draw()


def _fetcher(data: Any) -> Callable[[int], Any]:
    if getattr(data, "__getitems__", None):
        return lambda index: _listed(data.__getitems__([index]), 1)[0]
    fetch: Callable[[int], Any] = data.__getitem__
    return fetch


def _listed(items: Any, count: int) -> list[Any]:
    if isinstance(items, Mapping) or len(items) != count:
        raise SampleError(f"__getitems__ must return a list with one sample for each of its {count} indices")
    return list(items)
