"""The real plan with "auto" on a simulated clock: tasks run at once, and are charged what a model says."""

import heapq
import itertools
from collections import deque
from dataclasses import replace

import numpy as np
import pytest

import shmloader as sl
from shmloader.plan.messages import Delivery, Item, Resize, Seek, Taken
from shmloader.plan.orders import Read, Transform
from shmloader.plan.plan import Plan
from shmloader.plan.scheduler import Run, Start, Stop, Store
from shmloader.randomness import NoDice
from shmloader.work.executor import Executor

CORES, BATCH_SIZE, WORKER_BYTES = 2, 4, 100 << 20
COMPUTES, WAITS, FREE = (0.05, 0), (0.0005, 0.1), (1e-5, 0)
"""A sample's seconds on a core, and asleep."""


class Simulation:
    def __init__(self, source, *, read=FREE, transform=FREE, opening=(0.005, 0), step=1e-4, **settings):
        setup = sl.Loader(source, batch_size=BATCH_SIZE)._cursor.setup()[0]
        settings = {"cores": CORES, "memory": 1 << 24, "free_memory": 1 << 40, **settings}
        self.plan, self.job = Plan(setup.outline, replace(setup.settings, **settings)), setup.job
        self.costs, self.opening, self.step = {Read: read, Transform: transform}, opening, step
        self.now, self.events, self.order = 0.0, [], itertools.count()
        self.memory, self.executors = np.zeros(settings["memory"], np.uint8), {}
        self.inbox, self.waiting_since, self.waited, self.batches = deque(), 0.0, 0.0, 0
        self.tell(Seek(0, {"pass": 0}))

    @property
    def workers(self):
        return len(self.plan.scheduler.workers)

    def tell(self, message):
        self.plan.receive(message, self.now)
        self.act()

    def run(self, seconds):
        """The samples a second."""
        end, batches = self.now + seconds, self.batches
        while self.events and self.events[0][0] < end:
            self.now, _, happen, arguments = heapq.heappop(self.events)
            happen(*arguments)
            self.act()
        self.now = end
        return (self.batches - batches) * BATCH_SIZE / seconds

    def later(self, seconds, happen, *arguments):
        heapq.heappush(self.events, (self.now + seconds, next(self.order), happen, arguments))

    def act(self):
        scheduler = self.plan.scheduler
        for command in self.plan.step(self.now):
            match command:
                case Start(worker):
                    self.executors[worker] = Executor(self.job, NoDice(), self.memory)
                    self.later(0.02, scheduler.joined, worker)
                case Stop(worker):
                    self.later(0.001, scheduler.died, worker, "left")
                case Store(address, data):
                    self.memory[address:][: len(data)] = np.frombuffer(data, np.uint8)
                case Run(worker, work) if result := self.executors[worker].run(work):
                    self.charge(work.order, result)
                    self.later(
                        result.seconds, lambda *done: scheduler.reported(*done, self.now), worker, result
                    )
        messages, self.plan.to_caller = self.plan.to_caller, []
        self.inbox += (m.content for m in messages if isinstance(m, Item) and isinstance(m.content, Delivery))
        if self.inbox and self.waiting_since is not None:
            self.waited, self.waiting_since = self.waited + self.now - self.waiting_since, None
            count = len(self.inbox.popleft().rows)
            self.later(count * self.step, self.come_back, count)
            self.tell(Taken(0, count, [], self.waited))

    def charge(self, order, result):
        cpu, asleep = np.multiply(self.costs.get(type(order), FREE), max(result.consumed, 1))
        if isinstance(order, Read) and order.start == 0:
            cpu, asleep = cpu + self.opening[0], asleep + self.opening[1]
        crowding = len(self.plan.scheduler.busy()) * cpu / (cpu + asleep) / self.plan.context.settings.cores
        result.cpu_seconds, result.queued_seconds = cpu, (cpu + asleep) * max(crowding - 1, 0)
        result.seconds, result.resident = cpu + asleep + result.queued_seconds, WORKER_BYTES

    def come_back(self, count):
        self.waiting_since, self.batches = self.now, self.batches + count


def endless(shards, **options):
    return sl.from_generator(lambda shard: itertools.count(), shards=shards, **options)


def mapped():
    return sl.from_sequence(range(10**6)).map(abs)


@pytest.mark.parametrize("opening", [(0.005, 0), (0.4, 0)], ids=["quick", "imports first"])
def test_endless_shards_that_wait_get_a_worker_each(opening):
    simulation = Simulation(endless(16), read=WAITS, opening=opening)
    simulation.run(6)
    assert [len(worker.handles) for worker in simulation.plan.scheduler.workers.values()] == [1] * 16
    assert simulation.run(3) > 0.9 * 16 / sum(WAITS)


def test_shards_that_half_wait_are_spread_evenly():
    simulation = Simulation(endless(16), read=(0.02, 0.08))
    simulation.run(3)
    assert [len(worker.handles) for worker in simulation.plan.scheduler.workers.values()] == [1] * 16


def test_workers_that_stay_only_for_their_shards_do_not_hide_a_shortage():
    simulation = Simulation(endless(16).map(abs), read=(0.0001, 0.002), transform=COMPUTES)
    simulation.run(8)
    assert (simulation.workers, simulation.plan.scheduler.target) == (16, CORES)
    simulation.costs[Transform] = (0.0005, 0.2)
    simulation.run(8)
    assert simulation.workers == 128


def test_endless_shards_that_compute_share_the_cores_evenly():
    simulation = Simulation(endless(16), read=COMPUTES)
    simulation.run(3)
    assert [len(worker.handles) for worker in simulation.plan.scheduler.workers.values()] == [8, 8]
    assert simulation.run(8) > 0.9 * CORES / sum(COMPUTES)


def test_shards_that_wait_for_pages_of_samples_are_spread_too():
    simulation = Simulation(endless(16), read=(0.001, 0), opening=(0.002, 0.2))
    simulation.run(1)
    assert simulation.plan.scheduler.hosts() == 16


def test_one_generator_that_waits_gets_no_crowd():
    simulation = Simulation(sl.from_generator(itertools.count), read=WAITS)
    simulation.run(10)
    assert simulation.workers == CORES


def test_a_map_behind_one_generator_gets_enough_to_keep_up_with_it():
    simulation = Simulation(
        sl.from_generator(itertools.count).map(abs), read=(0.0001, 0.0099), transform=WAITS
    )
    simulation.run(6)
    assert simulation.run(2) > 90
    assert simulation.workers <= 28


def test_a_map_that_changes_its_kind():
    simulation = Simulation(mapped(), transform=COMPUTES)
    simulation.run(3)
    assert simulation.workers == CORES
    simulation.costs[Transform] = (0.0005, 0.2)
    simulation.run(7)
    assert simulation.workers == 128
    simulation.costs[Transform] = (0.01, 0)
    simulation.run(6)
    assert simulation.workers == CORES


def test_a_slow_caller_keeps_its_need_and_never_waits():
    simulation = Simulation(mapped(), transform=WAITS, step=0.09)
    simulation.run(8)
    waited, counts = simulation.waited, set()
    for _ in range(20):
        simulation.run(1)
        counts.add(simulation.workers)
    assert (counts, simulation.waited) == ({5}, pytest.approx(waited))


def test_short_shards_for_a_slow_caller_settle():
    source = sl.from_generator(lambda shard: range(shard, shard + 10), shards=2000)
    simulation, counts = Simulation(source, read=WAITS, step=0.09), []
    for _ in range(100):
        simulation.run(1)
        counts.append(simulation.workers)
    assert max(counts[20:]) <= 12
    assert set(counts[70:]) == {6}


def test_waits_of_seconds_do_not_take_minutes_to_learn():
    simulation = Simulation(mapped(), transform=(0.001, 2))
    simulation.run(20)
    assert simulation.workers == 128


@pytest.mark.parametrize("source", [mapped(), endless(16)], ids=["map", "shards"])
def test_workers_fill_at_most_half_of_the_free_memory(source):
    simulation = Simulation(source, read=WAITS, transform=WAITS, free_memory=12 * WORKER_BYTES)
    simulation.run(5)
    assert simulation.workers == 6
    assert "memory" in simulation.plan.report(simulation.now).held_back_by


def test_a_count_switches_it_off_and_auto_on_again():
    simulation = Simulation(mapped(), transform=WAITS, step=0.05)
    for asked, expected in [(3, 3), (None, 9), (20, 20), (None, 9)]:
        simulation.tell(Resize(asked))
        simulation.run(12)
        assert simulation.workers == expected


def test_a_full_loader_asks_for_no_wake_up():
    simulation = Simulation(mapped(), transform=WAITS, step=1e9, prefetch_samples=16, prefetch_batches=4)
    simulation.run(20)
    assert not simulation.plan.scheduler.busy()
    assert simulation.plan.deadline(simulation.now) is None
