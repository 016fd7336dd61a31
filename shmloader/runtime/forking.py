"""How workers come to be.

The coordinator runs no user code. It forks a *template*, which unpacks the job once and then forks
each worker in a few milliseconds. Forking is unsafe once the user's imports have started a thread or
opened a file, whose offset the workers would share. Then each worker unpacks the job for itself.
"""

import contextlib
import fcntl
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
from shmloader.runtime import shipping, system
from shmloader.runtime.channel import Channel
from shmloader.runtime.ring import Mapping
from shmloader.runtime.worker import serve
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
        if self._unpack(channel) and isinstance(self.job, tuple):
            serve(channel, *self.job, self.ring, self.stacks)

    def run_template(self, connection: socket.socket) -> None:
        channel, descriptors = Channel(connection), _open_descriptors()
        if not self._unpack(channel):
            return
        reason = _why_not_to_fork(descriptors)
        channel.send(Unpacked(reason))
        gc.freeze()  # or the collector's own writes would copy every page into every worker
        while not reason and (received := socket.recv_fds(connection, 1, 1)[1]):
            with socket.socket(fileno=received[0]) as theirs:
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

    def _unpack(self, channel: Channel) -> bool:
        try:
            self.job = self.job if isinstance(self.job, tuple) else shipping.unpack(self.job)
        except BaseException as error:
            failure = Failure.fatal(
                ConfigError(f"a worker could not import or unpickle the source and its functions: {error!r}")
            )
            failure.trace = traceback.format_exc()
            channel.send(failure)
            return False
        return True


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
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number == signal.SIGCHLD:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the caller's to handle


def _open_descriptors() -> dict[int, str]:
    found = {}
    for name in os.listdir("/proc/self/fd") if system.IS_LINUX else ():
        with contextlib.suppress(OSError):
            found[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return found


def _why_not_to_fork(descriptors_before: dict[int, str]) -> str:
    if not system.IS_LINUX:
        return "this system cannot tell whether forking is safe"
    if len(os.listdir("/proc/self/task")) > 1:
        return "importing the source's code started a thread"
    for descriptor, target in _open_descriptors().items() - descriptors_before.items():
        is_readable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
        if (
            is_readable
            and target not in ("/dev/null", "/dev/urandom")
            and target not in shipping.mapped_files
        ):
            return f"importing the source's code opened {target}"
    return ""
