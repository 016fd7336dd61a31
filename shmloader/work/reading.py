"""Orders that go on with an iterator: a generator or a sampler."""

import contextlib
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from shmloader.arrays import Ints
from shmloader.columns.table import Table
from shmloader.errors import ConfigError
from shmloader.plan.failure import Failure, Origin
from shmloader.plan.orders import TASK_SECONDS, Draw, Output, Packed, Read, Result
from shmloader.randomness import Dice, Scope, scoped
from shmloader.sources.generators import Generated
from shmloader.sources.indexed import InSequence
from shmloader.sources.source import name_of
from shmloader.work.arena import Arena
from shmloader.work.job import Job
from shmloader.work.shards import BatchShard, Diverged, SampleShard, Shard


@dataclass
class _Open:
    shard: Shard
    scope: Scope
    dice: list[Any]
    """Each generator has the random state to itself, as if it ran alone."""


class Reader:
    def __init__(self, job: Job, dice: Dice, measure: Callable[[Table], Ints]) -> None:
        self._job, self._dice, self._measure = job, dice, measure
        self._open: dict[int, _Open] = {}
        self._samplers: dict[int, Iterator[Any]] = {}
        self._spent: set[int] = set()
        self._now: tuple[Shard, Read, Arena] | None = None
        self._replaying: Shard | None = None

    def close(self, handles: list[int] | None = None) -> None:
        for handle in list(self._open) if handles is None else handles:
            self._samplers.pop(handle, None)
            if opened := self._open.pop(handle, None):
                opened.shard.close()

    def read(self, order: Read, arena: Arena) -> Result:
        source = self._job.sources[order.source]
        assert isinstance(source, Generated)
        result, opened, known_dice = Result(), self._open.get(order.handle), len(self._dice.all())
        scope = opened.scope if opened else Scope(order.key)
        if not opened or len(opened.dice) < known_dice:
            self._dice.seed(order.key)
        self._dice.restore(opened.dice if opened else ())
        shard, failure = opened.shard if opened else None, None
        try:
            with scoped(scope):
                if shard is None:
                    shard = self._replaying = (BatchShard if source.batched else SampleShard)(source, order)
                    shard.replay(order)
                self._pull(shard, order, arena)
        except KeyboardInterrupt:
            raise
        except Diverged as diverged:
            failure = Failure.fatal(
                diverged.error(order.resumed), Origin(order.source, order.shard, order.start)
            )
            shard = None
        except BaseException as error:
            origin = Origin(order.source, order.shard, shard.seen() if shard else 0)
            failure = Failure.of(error, origin, f"in the generator {name_of(source.fn)}")
        with shard.lock if shard else contextlib.nullcontext():
            self._now = self._replaying = None
            has_sent_nothing = shard and shard.seen() and not shard.position
            if shard and has_sent_nothing and source.replay and len(self._dice.all()) > known_dice:
                shard.close()  # it imported torch, whose generator nobody had seeded
                arena.rewind()
                return self.read(order, arena)
            if shard and shard.seen() > order.start:
                result.outputs += self._blocks(shard, order, arena, in_slot=True)
                result.consumed = shard.position - order.start
                result.first, result.second = shard.first, shard.second if order.start <= 1 else None
        result.outputs += [failure] if failure else []
        result.ended = (
            shard is None or shard.ended or any(isinstance(output, Failure) for output in result.outputs)
        )
        if shard:
            self._open[order.handle] = _Open(shard, scope, [] if result.ended else self._dice.save())
        if result.ended:
            self.close([order.handle])
        return result

    def news(self) -> tuple[int, Result]:
        """From another thread, when a read is slow: ask it to end, and take what it has so far."""
        if (now := self._now) is None:
            replaying = self._replaying
            return replaying.position if replaying else 0, Result(final=False)
        shard, order, arena = now
        with shard.lock:
            shard.stop.append(True)
            outputs = self._blocks(shard, order, arena, in_slot=False) if self._now else []
            return shard.seen(), Result(outputs, final=False, first=shard.first)

    def draw(self, order: Draw) -> Result:
        source = self._job.sources[order.source]
        assert isinstance(source, InSequence) and source.sampler is not None
        try:
            if order.handle not in self._samplers:
                self._samplers[order.handle] = self._begin_sampler(order.source, source.sampler)
            indices = _indices(list(islice(self._samplers[order.handle], order.count)), len(source.data))
        except Exception as error:
            return Result([Failure.of(error, None, "in the sampler")])
        return Result([indices], consumed=len(indices), ended=len(indices) < order.count)

    def _pull(self, shard: Shard, order: Read, arena: Arena) -> None:
        deadline, count = time.perf_counter() + TASK_SECONDS, order.count
        shard.begin(arena)
        if order.start == 0:
            shard.pull_first()
            if shard.ended or count == 1 or time.perf_counter() > deadline:
                return
        self._now = shard, order, arena
        shard.pull(order.start + count - shard.seen(), deadline)

    def _blocks(self, shard: Shard, order: Read, arena: Arena, in_slot: bool) -> list[Output]:
        """All that has been read and not yet reported."""
        tables, digest = shard.flush()
        tables = list(map(arena.place, tables)) if in_slot else tables
        blocks = arena.pack(tables, self._measure if order.measure else None, in_slot=in_slot)
        if len(blocks) == 1 and isinstance(blocks[0], Packed):
            blocks[0].digest = digest
        return blocks

    def _begin_sampler(self, source: int, sampler: Iterable[int]) -> Iterator[Any]:
        if source in self._spent:
            raise ConfigError(
                "the sampler is an iterator, and gives one epoch. Pass a list, or an object with __iter__."
            )
        if isinstance(sampler, Iterator):
            self._spent.add(source)
        return iter(sampler)


def _indices(drawn: list[Any], size: int) -> Ints:
    try:
        indices = np.fromiter(map(operator.index, drawn), np.int64, len(drawn))
    except TypeError as error:
        raise ConfigError(
            f"a sampler must yield single indices, and batch_size makes the batches: {error}"
        ) from None
    if len(outside := indices[(indices < -size) | (indices >= size)]):
        raise IndexError(f"the sampler gave the index {outside[0]}, but the sequence has {size} items")
    return indices % max(size, 1)
