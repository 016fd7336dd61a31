"""Drive the real plan through a seeded schedule of delays, short tasks and crashes, with no process."""

import copy
import pickle
import random
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import numpy as np

from shmloader.plan.messages import Ask
from shmloader.plan.orders import KEEPS_RESULTS_FROM, Load, Read, Result, Transform
from shmloader.plan.plan import Plan
from shmloader.plan.scheduler import Kill, Run, Start, Stop, Store
from shmloader.runtime import shipping
from shmloader.runtime.links import Link
from shmloader.runtime.ring import Mapping, create_ring
from shmloader.work.executor import Executor


def simulated(seed, crash_rate=0.0):
    """Within this context, loaders with workers use simulated ones."""
    schedule = random.Random(seed)
    return mock.patch(
        "shmloader.cursor.ProcessLink", lambda *setup: SimulatedLink(*setup[:3], schedule, crash_rate)
    )


def next_event(events, draw, scheduler):
    """Take any worker's first command. Now and then that worker hands back the next task."""
    worker = draw.choice(events).worker
    own = [i for i, event in enumerate(events) if event.worker == worker]
    if len(own) == len(scheduler.workers[worker].tasks) > 1 and draw.random() < 0.2:
        del events[own[1]]
        scheduler.reported(worker, Result(final=False, hands_back=True), 0.0)
    return events.pop(own[0])


class SimulatedLink(Link):
    def __init__(self, job, outline, settings, schedule, crash_rate):
        with open(create_ring(settings.memory), "rb") as file:
            self.ring = Mapping(file.fileno())
        self.plan, self.job, self.dice = Plan(outline, settings), job, shipping.survey(job)
        self.schedule, self.crash_rate = schedule, crash_rate
        self.memory = self.ring.view(0, self.ring.size)
        self.executors, self.events = {}, []
        self.kept = defaultdict(list)
        self.crashes = 0
        self.plan.scheduler.sends_ahead = schedule.random() < 0.7

    def send(self, message):
        if isinstance(message, Ask):
            self.plan.to_caller.append(self.plan.report(0.0))
        else:
            self.plan.receive(pickle.loads(pickle.dumps(message)), 0.0)

    def wait(self, timeout):
        pass

    def receive(self, work):
        """The workers run on for a while, whether or not the caller needs them to."""
        self.step()
        while self.events and ((work and not self.plan.to_caller) or self.schedule.random() < 0.6):
            self.happen(next_event(self.events, self.schedule, self.plan.scheduler))
            self.step()
        messages, self.plan.to_caller = self.plan.to_caller, []
        assert messages or not work or self.plan.scheduler.caller.task, (
            "deadlock: the caller waits, and nothing runs"
        )
        return pickle.loads(pickle.dumps(messages))

    def close(self):
        return self.plan.report(0.0)

    def step(self):
        for command in self.plan.step(0.0):
            if isinstance(command, Store):
                self.memory[command.address :][: len(command.data)] = np.frombuffer(command.data, np.uint8)
            elif isinstance(command, Run) and command.work.order is None:
                self.executors[command.worker].run(command.work)
            else:
                self.events.append(command)

    def happen(self, event):
        scheduler = self.plan.scheduler
        match event:
            case Start(worker):
                self.executors[worker] = Executor(self.job, self.dice, self.memory)
                scheduler.joined(worker)
            case Stop(worker) | Kill(worker, _):
                self.die(worker)
            case Run(worker, work):
                self.memory[work.slot.address :][: work.slot.size] = 0xAB  # which harms any other holder
                result = self.executors[worker].run(replace(work, order=self.cut_short(work.order)))
                result.seconds = self.schedule.choice([1e-6, 1e-4, 3e-3]) * max(result.consumed, 1)
                self.kept[worker].append(result)
                waiting = sum(isinstance(other, Run) and other.worker == worker for other in self.events)
                # At most two in a row, since three rightly end the stream.
                if self.schedule.random() < self.crash_rate and self.crashes < 2:
                    self.crashes += 1
                    self.die(worker)
                elif not work.is_patient or waiting < KEEPS_RESULTS_FROM:
                    for result in self.kept.pop(worker):
                        scheduler.reported(worker, result, 0.0)
                    idle = [
                        number
                        for number, other in scheduler.workers.items()
                        if other.ready and not other.task
                    ]
                    if idle and self.schedule.random() < self.crash_rate:
                        self.die(self.schedule.choice(idle))

    def die(self, worker):
        self.events = [event for event in self.events if event.worker != worker]
        del self.executors[worker]
        self.kept.pop(worker, None)
        self.plan.scheduler.died(worker, "was killed by the simulation")

    def cut_short(self, order):
        """As if the task's time had run out."""
        order, share = copy.copy(order), self.schedule.choice([1, 1, 1, 0.5, 0.1])
        if isinstance(order, Read):
            order.count = max(int(order.count * share), 1)
        elif isinstance(order, Transform):
            order.rows = order.rows._replace(
                refs=order.rows.refs[: max(int(len(order.rows.refs) * share), 1)]
            )
        elif isinstance(order, Load):
            kept = max(int(len(order.starts) * share), 1)
            order.starts, order.counts = order.starts[:kept], order.counts[:kept]
        return order
