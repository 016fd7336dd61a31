"""The coordinator process: it drives the plan, and cleans up after everyone.

It runs no user code, leads its own session, adopts orphans, and watches the caller. So whichever
process dies, in whatever way, one that is not stuck is left to end the others.
"""

import contextlib
import gc
import os
import select
import selectors
import signal
import socket
import sys
import time
import traceback
from typing import Any, NamedTuple

from shmloader.errors import WorkerError
from shmloader.plan.failure import Failure
from shmloader.plan.messages import Ask, Fatal
from shmloader.plan.orders import Result
from shmloader.plan.outline import Outline
from shmloader.plan.plan import Plan
from shmloader.plan.scheduler import Kill, Run, Start, Stop, Store
from shmloader.plan.settings import Settings
from shmloader.plan.tasks import STRIKES
from shmloader.randomness import Dice
from shmloader.runtime import shipping, system
from shmloader.runtime.channel import Channel
from shmloader.runtime.forking import Nursery, reset_signals, run_and_exit
from shmloader.runtime.pool import Died, Pool
from shmloader.runtime.ring import Mapping
from shmloader.runtime.worker import Hello
from shmloader.work.job import Job


class Setup(NamedTuple):
    outline: Outline
    settings: Settings
    argv: list[str]


def main() -> None:
    """The entry of a fresh interpreter, whose standard input is the socket to the caller."""
    run_and_exit(lambda: coordinate(socket.socket(fileno=os.dup(0)), None))


def coordinate(connection: socket.socket, inherited: tuple[Job, Dice] | None) -> None:
    with open(os.devnull, "rb") as nowhere:
        os.dup2(nowhere.fileno(), 0)
    reset_signals()
    system.adopt_orphans()
    system.keep_heap_warm()
    caller, messages = Channel(connection), list[Any]()
    try:
        descriptors = socket.recv_fds(connection, 1, 3)[1]
        while not messages:
            messages = caller.receive(block=True)
    except (EOFError, ConnectionError):
        return
    ring, job, *caller_death = descriptors
    setup = messages.pop(0)
    sys.argv = setup.argv
    nursery = Nursery(
        Mapping(ring), system.anonymous_file("stacks"), inherited or shipping.map_job(job), os.getpid()
    )
    os.close(ring)
    os.close(job)
    gc.freeze()
    gc.enable()  # it was off while the modules loaded, which leaves nothing to collect
    _Coordinator(Plan(setup.outline, setup.settings), caller, caller_death, nursery).run(messages)


class _Coordinator:
    def __init__(self, plan: Plan, caller: Channel, caller_death: list[int], nursery: Nursery) -> None:
        self._plan, self._caller, self._caller_death, self._ring = plan, caller, caller_death, nursery.ring
        self._selector = selectors.PollSelector()
        self._selector.register(caller.socket, selectors.EVENT_READ, caller)
        for descriptor in caller_death:  # a child that the caller forked may keep its socket open
            self._selector.register(descriptor, selectors.EVENT_READ, None)
        self._pool = Pool(nursery, self._selector, self._close_in_child)
        plan.scheduler.sends_ahead = True
        self._stillborn = 0
        self._fatal: Fatal | None = None
        self._backed_up: set[Channel] = set()

    def run(self, messages: list[Any]) -> None:
        signal.signal(
            signal.SIGTERM, lambda *_: self._give_up("the loader's coordinator process got SIGTERM")
        )
        try:
            for message in messages:
                self._hear_caller(message)
            while self._act():
                self._wait()
        except EOFError:
            pass
        except OSError as error:
            self._give_up(f"cannot start a worker: {error}. Lower num_workers, or raise the `ulimit`.")
        except Exception:
            self._give_up(f"the coordinator failed:\n{traceback.format_exc()}")
        finally:
            self._pool.close()
        for span in self._plan.close():
            self._ring.discard(span.address, span.address + span.size)
        self._say_last_words()

    def _give_up(self, reason: str) -> None:
        self._fatal = self._fatal or Fatal(Failure.fatal(WorkerError(reason)))

    def _say_last_words(self) -> None:
        """They may have to wait behind batches that the caller has yet to read."""
        self._caller.post(self._plan.report(time.monotonic()))
        if self._fatal:
            self._caller.post(self._fatal)
        poll = select.poll()
        poll.register(self._caller.socket, select.POLLOUT)
        for descriptor in self._caller_death:
            poll.register(descriptor, select.POLLIN)
        while self._caller.flush() and not dict(poll.poll()).keys() & self._caller_death:
            pass

    def _act(self) -> bool:
        """Carry out the plan's next step, and say whether to go on."""
        written = {*self._backed_up}
        commands = self._plan.step(time.monotonic())
        for command in commands:
            match command:
                case Run(worker, work):
                    (channel := self._pool.children[worker].channel).post(work)
                    written.add(channel)
                case Store(address, data):
                    self._ring.view(address, len(data)).data[:] = data
                case Start(worker):
                    self._pool.start(worker)
                case Stop(worker):
                    self._pool.stop(worker)
                case Kill(worker, reason):
                    self._pool.kill(worker, reason)
        messages, self._plan.to_caller = self._plan.to_caller, []
        for message in messages:
            if isinstance(message, Fatal):
                self._fatal = self._fatal or message
            else:
                self._caller.post(message)
        for channel in (*written, self._caller):  # the caller last, since it may take this core as it wakes
            self._flush(channel)
        return self._fatal is None

    def _flush(self, channel: Channel) -> None:
        is_backed_up = channel.socket.fileno() >= 0 and channel.flush()
        if is_backed_up != (channel in self._backed_up):
            self._backed_up ^= {channel}
            with contextlib.suppress(KeyError, ValueError):  # the worker is gone
                events = selectors.EVENT_READ | selectors.EVENT_WRITE * is_backed_up
                self._selector.modify(channel.socket, events, self._selector.get_key(channel.socket).data)

    def _wait(self) -> None:
        now = time.monotonic()
        deadline = self._plan.deadline(now)
        for key, events in self._selector.select(None if deadline is None else deadline - now):
            if key.data is None:
                raise EOFError
            if key.data is self._caller:
                for message in self._caller.receive():
                    self._hear_caller(message)
            elif events & selectors.EVENT_READ:
                for worker, message in self._pool.events(key.data):
                    self._hear_worker(worker, message)

    def _hear_caller(self, message: Any) -> None:
        if not isinstance(message, Ask):
            return self._plan.receive(message, time.monotonic())
        report = self._plan.report(time.monotonic())
        report.start_note = self._pool.start_note
        report.stacks = self._pool.stacks(report.busy) if message.stacks else {}
        return self._plan.to_caller.append(report)

    def _hear_worker(self, worker: int, message: Any) -> None:
        scheduler = self._plan.scheduler
        match message:
            case Result():
                scheduler.reported(worker, message, time.monotonic())
            case Hello():
                self._stillborn = 0
                scheduler.joined(worker)
            case Failure():
                self._fatal = self._fatal or Fatal(message)
            case Died(reason):
                self._stillborn += not scheduler.workers[worker].ready
                scheduler.died(worker, reason)
                if self._stillborn >= STRIKES * scheduler.target:
                    self._give_up(f"workers keep dying as they import the source's code: the last {reason}")

    def _close_in_child(self) -> None:
        self._caller.socket.close()
        for descriptor in self._caller_death:
            os.close(descriptor)
