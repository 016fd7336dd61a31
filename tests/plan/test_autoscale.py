"""The controller alone, against a noisy model of workers, cores, a queue and a caller."""

import itertools
import math
import random
from dataclasses import dataclass

import pytest

from shmloader.plan.autoscale import Autoscaler, Reading
from shmloader.plan.pace import Tally

PERIOD = 0.4
SEEDS = range(20)


@dataclass(frozen=True)
class World:
    """Seconds for one batch."""

    cpu: float = 0.0005
    wait: float = 0.0
    step: float = 1e-5
    cores: int = 4
    connections: float = math.inf
    """How many requests the thing that is waited for serves at once."""
    efficiency: float = 1.0
    """What is left of the workers' time after gaps that no task's timing shows."""

    def capacity(self, workers):
        by_workers = self.efficiency * workers / (self.cpu + self.wait)
        return min(by_workers, self.cores / self.cpu, self.connections / (self.wait or 1e-9))


def simulate(*phases, seed=0, fitting=None):
    """Each phase is a world and its seconds. Returns the worker counts of each."""
    noise, scaler, queued, history = random.Random(seed), Autoscaler(phases[0][0].cores), 0.0, []
    scaler.fitting = fitting or scaler.fitting
    for world, seconds in phases:
        history.append([])
        for _ in range(round(seconds / PERIOD)):
            workers, jitter = scaler.workers, lambda: noise.uniform(0.97, 1.03)
            capacity = world.capacity(workers)
            queued = min(queued + (capacity - 1 / world.step) * PERIOD, 2 * capacity)
            is_dry, queued = queued < 0, max(queued, 0)
            asleep = world.wait * max(workers / world.connections, 1) * jitter()
            cost = Tally(cpu_seconds=world.cpu * jitter(), asleep_seconds=asleep)
            rate = (capacity if is_dry else 1 / world.step) * jitter()
            history[-1].append(
                scaler.review(Reading(PERIOD, is_dry, 0.0, 1.0, rate, cost, world.step * jitter()))
            )
    return history


def after(seconds, counts):
    return counts[round(seconds / PERIOD) :]


def changes(counts):
    return sum(before != later for before, later in itertools.pairwise(counts))


@pytest.mark.parametrize("cores", [1, 2, 8, 48])
@pytest.mark.parametrize("wait", [0, 0.003, 0.01, 0.03, 0.1, 1])
def test_it_reaches_the_best_rate_and_stays(cores, wait):
    world = World(cpu=0.01, wait=wait, cores=cores)
    best = world.capacity(max(128, 4 * cores))
    for seed in SEEDS:
        (counts,) = simulate((world, 120), seed=seed)
        assert world.capacity(min(after(5, counts))) >= 0.9 * best
        assert max(counts) <= max(128, 4 * cores)
        assert changes(after(10, counts)) <= 6


@pytest.mark.parametrize("cores", [1, 2, 16])
def test_work_that_computes_gets_the_cores_and_no_more(cores):
    assert set(simulate((World(cpu=0.01, wait=0.001, cores=cores), 60))[0]) == {cores}


@pytest.mark.parametrize("cores", [2, 32])
@pytest.mark.parametrize("need", [0.1, 0.9, 1, 2.5, 4, 7.7, 12])
def test_a_slow_caller_gets_its_need_and_at_most_one_more(cores, need):
    world = World(wait=0.16, step=0.1605 / need, cores=cores)
    for seed in SEEDS:
        (counts,) = simulate((world, 120), seed=seed)
        assert all(need <= count <= math.ceil(need) + 1 for count in after(8, counts))
        assert changes(after(8, counts)) <= 1


def test_it_follows_work_that_changes_its_kind():
    computes, waits, paced = World(cpu=0.02), World(wait=0.16), World(wait=0.16, step=0.025)
    worlds, ends = [computes, waits, computes, paced, waits, paced], [4, 128, 4, 7, 128, 7]
    for seed in SEEDS:
        history = simulate(*((world, 10) for world in worlds), seed=seed)
        assert [set(after(6, counts)) for counts in history] == [{end} for end in ends]


def test_growth_that_does_not_help_is_taken_back_and_tried_ever_more_rarely():
    for seed in SEEDS:
        limited, freed = simulate((World(wait=0.16, connections=8), 600), (World(wait=0.02), 10), seed=seed)
        assert max(limited) == 16
        assert limited.count(8) > 0.98 * len(limited)
        assert changes(after(5, limited)) <= 4
        assert freed[-1] == 128


def test_it_settles_where_the_need_is_more_than_the_timings_show():
    world = World(wait=0.16, step=0.02, efficiency=0.7)
    for seed in SEEDS:
        (counts,) = simulate((world, 300), seed=seed)
        assert changes(after(100, counts)) == 0
        assert 1 <= world.capacity(counts[-1]) * world.step < 1.2


@pytest.mark.parametrize("fitting", [1, 3, 11])
def test_it_keeps_to_the_memory(fitting):
    assert set(after(3, simulate((World(wait=0.16), 20), fitting=fitting)[0])) == {fitting}


def test_one_pause_of_the_caller_costs_no_workers():
    training, validating = World(wait=0.16, step=0.025), World(wait=0.16, step=30)
    _, pause, resumed = simulate((training, 10), (validating, PERIOD), (training, 10))
    assert set(pause + resumed) == {7}
