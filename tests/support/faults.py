"""A job that kills one of the loader's processes at a chosen step of the protocol, each time it is armed."""

import contextlib
import os
import pickle
import signal
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import shmloader as sl
from shmloader.plan.orders import Result
from shmloader.runtime.channel import Channel
from shmloader.runtime.worker import Hello
from shmloader.work.executor import Executor

STARTING = ["import", "hello"]
STEPS = [*STARTING, "order", "open", "yield", "map", "capture", "collate", "half a result", "after a result"]


@dataclass
class Trap:
    victim: str
    step: str
    trigger: Path
    caller: int

    def arm(self):
        self.trigger.touch()

    def has_sprung(self):
        return not self.trigger.exists()

    def at(self, step, last_act=lambda: None):
        if step == self.step and os.getpid() != self.caller:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                self.trigger.unlink()
                last_act()
                pids = {"worker": os.getpid(), "coordinator": os.getsid(0), "caller": self.caller}
                os.kill(pids.get(self.victim) or self._importer, signal.SIGKILL)

    def __setstate__(self, state):
        """This runs where the job is unpacked, and patches the steps in which no user code runs."""
        vars(self).update(state, _importer=os.getpid())
        self.at("import")
        send, run = Channel.send, Executor.run

        def trapped_send(channel, *messages):
            message = messages[0]
            self.at("hello" if isinstance(message, Hello) else None)
            if isinstance(message, Result) and self.victim == "worker":
                data = pickle.dumps(messages)
                half = struct.pack("<Q", len(data)) + data[: len(data) // 2]
                self.at("half a result", lambda: channel.socket.sendall(half))
            self.at("half a result" if isinstance(message, Result) and self.victim != "worker" else None)
            send(channel, *messages)
            self.at("after a result" if isinstance(message, Result) else None)

        Channel.send = trapped_send
        Executor.run = lambda executor, work: self.at("order") or run(executor, work)

    def loader(self, workers):
        source = sl.from_generator(self._read, shards=3).map(self._augment)
        options = {"shuffle": 32, "batch_size": 8, "prefetch_samples": 16, "prefetch_batches": 2}
        return sl.Loader(source, collate=self._collate, num_workers=workers, timeout=20, **options)

    def _read(self, shard):
        self.at("open")
        for i in range(40):
            self.at("yield" if i == 25 else None)
            yield {"id": 100 * shard + i, "draw": np.random.random(), "large": np.full(20_000, i, np.uint8)}

    def _augment(self, sample):
        self.at("map")
        return {**sample, "noise": sl.rng().random(), "note": _Captured(self)}

    def _collate(self, samples):
        self.at("collate")
        return np.array([[s["id"], s["draw"], s["noise"], s["large"].sum()] for s in samples])


class _Captured:
    def __init__(self, trap):
        self.trap = trap

    def __reduce__(self):
        self.trap.at("capture")
        return str, ()


def epoch_of(loader):
    return [batch.tolist() for batch in loader]
