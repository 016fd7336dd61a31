"""The plan alone, under thousands of schedules. Samples are numbers, and the ring is a dict."""

import json
import pickle
import random
from collections import Counter, deque
from dataclasses import replace

import numpy as np
import pytest
from support.simulation import next_event

from shmloader.arrays import round_up
from shmloader.plan import outline
from shmloader.plan.cuts import BucketRule
from shmloader.plan.failure import Failure
from shmloader.plan.messages import Delivery, Proceed, Resize, Seek, Taken
from shmloader.plan.orders import ROW_BITS, ROW_MASK, Load, Packed, Parcel, Read, Result, Span, Transform
from shmloader.plan.plan import Plan
from shmloader.plan.scheduler import Run, Start, Store
from shmloader.plan.settings import Settings, Shape

SAMPLE_BYTES = 200
EPOCHS = 2


def shard_samples(shard):
    return [1000 + 100 * shard + i for i in range(shard * 5 % 13)]


def is_kept(number):
    return number % 3 != 1


def random_source(draw):
    """An outline, and the samples of one pass."""
    counts = np.array([draw.randint(1, 8) for _ in range(draw.randint(1, 4))])
    shards = draw.randint(1, 5)
    generated = (
        outline.Shards(1, shards, draw.choice([1, 2, 32])),
        [n for s in range(shards) for n in shard_samples(s)],
    )
    chunks = outline.Chunks(2, int(counts.sum()), counts, counts * SAMPLE_BYTES), list(range(counts.sum()))
    mixed = outline.Mixed(3, [generated[0], chunks[0]], None, "all"), generated[1] + chunks[1]
    source, samples = draw.choice([generated, chunks, mixed, (outline.Items(4, 17), list(range(17)))])
    if draw.random() < 0.4:
        return outline.Mapped(0, source, one_to_one=False), list(filter(is_kept, samples))
    return source, samples


def random_shape(draw):
    window = draw.choice([None, 4, 9])
    rules = [None, None, BucketRule(), BucketRule("constant", edges=(2, 5)), BucketRule(max_tokens=12)]
    return Shape(
        shuffle=window is not None,
        window=window,
        reuse=draw.choice([1, 2]) if window else 1,
        buckets=draw.choice(rules),
        batch_size=draw.choice([1, 3, 4]),
    )


class World:
    """Workers that finish in any order, stop early and die."""

    def __init__(self, source, settings, state, draw):
        self.plan, self.draw = Plan(source, settings), draw
        self.ring, self.events, self.crashes = {}, [], 0
        self.plan.scheduler.sends_ahead = True
        self.plan.receive(Seek(0, state), 0.0)

    def items(self):
        plan, inbox = self.plan, deque()
        while True:
            for command in plan.step(0.0):
                if isinstance(command, Store):
                    self.overwrite(Span(command.address, len(command.data)), pickle.loads(command.data))
                elif not isinstance(command, Run) or command.work.order:
                    self.events.append(command)
            inbox += [message.content for message in plan.to_caller]
            plan.to_caller.clear()
            assert inbox or self.events, "deadlock"
            if inbox and (not self.events or self.draw.random() < 0.3):
                yield inbox.popleft()
            else:
                self.happen(next_event(self.events, self.draw, plan.scheduler))

    def happen(self, event):
        scheduler = self.plan.scheduler
        if isinstance(event, Start):
            scheduler.joined(event.worker)
        elif isinstance(event, Run) and (self.crashes == 2 or self.draw.random() > 0.04):
            scheduler.reported(event.worker, self.result_of(event.work), 0.0)
        else:
            self.crashes += isinstance(event, Run)
            self.events = [other for other in self.events if other.worker != event.worker]
            scheduler.died(event.worker, "died")

    def result_of(self, work):
        order, ended = work.order, False
        if isinstance(order, Read):
            numbers = shard_samples(order.shard)[order.start :][
                : (asked := self.draw.randint(1, order.count))
            ]
            done, ended = len(numbers), len(numbers) < asked
        elif isinstance(order, Load):
            done = self.draw.randint(1, len(order.starts))
            numbers = [
                n
                for start, count in zip(order.starts[:done], order.counts, strict=False)
                for n in range(start, start + count)
            ]
        elif isinstance(order, Transform):
            numbers = self.rows(order.rows)[: (done := self.draw.randint(1, len(order.rows.refs)))]
            numbers = list(filter(is_kept, numbers)) if order.source == 0 else numbers
        else:
            done = self.draw.randint(1, len(order.bounds) - 1)
            numbers = self.rows(order.rows)[: order.bounds[done]]
        size = round_up(SAMPLE_BYTES * len(numbers))
        place = Span(work.slot.address, size) if size <= work.slot.size else pickle.dumps(numbers).ljust(size)
        self.overwrite(work.slot, numbers)
        if isinstance(order, Read | Load | Transform):
            lengths = np.array(numbers, np.int64) % 7 + 1 if order.measure else None
            outputs = [Packed(len(numbers), place, SAMPLE_BYTES, lengths, inputs=done)] if numbers else []
        else:
            outputs = [Parcel([place], [], (0, 0))]
        seconds = done * self.draw.choice([1e-6, 1e-3])
        return Result(
            outputs, consumed=done, ended=ended, used=size * isinstance(place, Span), seconds=seconds
        )

    def overwrite(self, span, numbers):
        """Whatever lay there is gone, so a slot that is reused too early shows."""
        self.ring = {
            at: old
            for at, old in self.ring.items()
            if not -SAMPLE_BYTES * len(old) < at - span.address < span.size or not span.size
        }
        if span.size:
            self.ring[span.address] = numbers[: span.size // SAMPLE_BYTES]

    def rows(self, rows):
        if rows.source is not None:
            return (rows.refs & ROW_MASK).tolist()
        blocks = [
            pickle.loads(rows.spilled[i]) if i in rows.spilled else self.ring[at]
            for i, at in enumerate(rows.addresses.tolist())
        ]
        return [blocks[ref >> ROW_BITS][ref & ROW_MASK] for ref in rows.refs.tolist()]

    def batches_of(self, delivery):
        [part] = delivery.parts
        numbers = iter(pickle.loads(part) if isinstance(part, bytes) else self.ring[part.address])
        batches = [[next(numbers) for _ in range(rows)] for rows in delivery.rows]
        self.plan.receive(Taken(0, len(batches), [] if isinstance(part, bytes) else [part.number], 0.0), 0.0)
        return batches


def epochs_of(source, settings, draw, resume_rate):
    """The batches of each epoch, or None if the memory is refused."""
    epochs, state = [[]], {"pass": 0}
    while True:
        queues = {
            "prefetch_samples": draw.choice([None, 0, 3]),
            "prefetch_batches": draw.choice([None, 1, 3]),
        }
        world = World(source, replace(settings, workers=draw.randint(1, 4), **queues), state, draw)
        for item in world.items():
            if isinstance(item, Failure):
                assert "memory=" in item.summary
                return None
            if isinstance(item, dict):
                if len(epochs) == EPOCHS:
                    return epochs
                epochs.append([])
                world.plan.receive(Proceed(item["pass"]), 0.0)
            elif isinstance(item, Delivery):
                batches = world.batches_of(item)
                if draw.random() < resume_rate:
                    taken = draw.randint(1, len(batches))
                    epochs[-1] += batches[:taken]
                    state = json.loads(json.dumps(item.bookmark.after(item.first + taken)))
                    break
                epochs[-1] += batches
            if draw.random() < 0.1:
                world.plan.receive(Resize(draw.randint(1, 4)), 0.0)


def smallest_memory(source, settings, draw):
    sizes = (rows * SAMPLE_BYTES for rows in (1, 3, 4, 9, 12, 17, 32, 64))
    return next(
        size for size in sizes if epochs_of(source, replace(settings, memory=size), draw, 0) is not None
    )


@pytest.mark.parametrize("group", range(4))
def test_no_schedule_changes_a_batch_or_deadlocks_in_the_smallest_memory(group):
    for seed in range(50 * group, 50 * group + 50):
        print("seed", seed)
        draw = random.Random(seed)
        (source, samples), settings = random_source(draw), Settings(random_shape(draw))
        expected = epochs_of(source, settings, draw, 0)
        for epoch in expected:
            assert Counter(n for batch in epoch for n in batch) == Counter(samples * settings.shape.reuse)
        tight = replace(settings, memory=smallest_memory(source, settings, draw))
        for schedule in range(10):
            assert epochs_of(source, tight if schedule % 2 else settings, draw, 0.05) == expected
