"""How workers come to be.

The coordinator runs no user code. It forks a *template*, which unpacks the job once and then forks
each worker in a few milliseconds. Forking is unsafe once the user's imports have started a thread or
opened a file, whose offset the workers would share. Then each worker unpacks the job for itself.
"""

import contextlib
import faulthandler
import gc
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from shmloader.errors import ConfigError
from shmloader.plan.failure import Failure
from shmloader.randomness import Dice
from shmloader.runtime import captured, shipping, system
from shmloader.runtime.channel import Channel
from shmloader.runtime.ring import Mapping
from shmloader.runtime.worker import STACK_SIGNAL, serve
from shmloader.work.job import Job


class Unpacked(NamedTuple):
    unsafe_to_fork: str
    """Why, if it is."""


@dataclass
class Nursery:
    """What a new process needs to become a worker."""

    ring: Mapping
    stacks: int
    job: memoryview | tuple[Job, Dice]
    coordinator: int

    def run_worker(self, connection: socket.socket) -> None:
        channel = Channel(connection)
        system.own_file_offsets()
        if job := self._unpack(channel):
            serve(channel, *job, self.ring)

    def run_template(self, connection: socket.socket) -> None:
        channel, descriptors = Channel(connection), system.open_descriptors()
        if not self._unpack(channel):
            return
        reason = _why_not_to_fork(descriptors)
        channel.send(Unpacked(reason))
        gc.freeze()  # or the collector's own writes would copy every page into every worker
        while not reason and (received := _receive_descriptor(connection)):
            with socket.socket(fileno=received[0]) as theirs, contextlib.suppress(ChildProcessError):
                os.waitpid(fork(lambda: self._fork_orphan(connection, theirs)), 0)

    def _fork_orphan(self, template: socket.socket, connection: socket.socket) -> None:
        """Fork once more and exit, which makes the coordinator the worker's parent."""
        between = os.getpid()

        def run() -> None:
            template.close()
            connection.set_inheritable(False)
            while os.getppid() == between:
                time.sleep(0.0002)
            system.die_with(self.coordinator)
            self.run_worker(connection)

        fork(run)

    def _unpack(self, channel: Channel) -> tuple[Job, Dice] | None:
        faulthandler.register(STACK_SIGNAL, self.stacks)  # it works even while C code holds the GIL
        try:
            self.job = self.job if isinstance(self.job, tuple) else shipping.unpack(self.job)
        except BaseException as error:
            failure = Failure.fatal(
                ConfigError(f"a worker could not import or unpickle the source and its functions: {error!r}")
            )
            failure.trace = traceback.format_exc()
            channel.send(failure)
            return None
        return self.job


def fork(run: Callable[[], object]) -> int:
    system.flush_output()
    pid = os.fork()
    if pid == 0:
        run_and_exit(run)
    return pid


def run_and_exit(run: Callable[[], object]) -> NoReturn:
    """Exit without the finalizers and exit handlers of the process that this one was forked from."""
    code = 1
    try:
        run()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        system.flush_output()
        os._exit(code)


def reset_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number == signal.SIGCHLD:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the caller's to handle
    signal.signal(STACK_SIGNAL, signal.SIG_IGN)  # until it has a handler
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _receive_descriptor(connection: socket.socket) -> list[int]:
    try:
        return socket.recv_fds(connection, 1, 1)[1]
    except ConnectionError:  # the coordinator is gone, and left a message unread
        return []


def _why_not_to_fork(descriptors_before: dict[int, str]) -> str:
    if not system.IS_LINUX:
        return "this system cannot tell whether forking is safe"
    if len(os.listdir("/proc/self/task")) > 1:
        return "importing the source's code started a thread"
    harmless = {"/dev/null", "/dev/urandom", *captured.mapped_files}
    for descriptor, target in system.open_descriptors().items() - descriptors_before.items():
        if system.access_mode(descriptor) != os.O_WRONLY and target not in harmless:
            return f"importing the source's code opened {target}"
    return ""
