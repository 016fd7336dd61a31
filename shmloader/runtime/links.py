"""The caller's two ways to a plan: in a coordinator process, or inline."""

import contextlib
import os
import signal
import socket
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator

from shmloader.errors import ConfigError, WorkerError
from shmloader.finalizing import Living
from shmloader.plan.failure import Failure
from shmloader.plan.messages import Ask, Fatal, Report, ToCaller, ToPlan
from shmloader.plan.outline import Outline
from shmloader.plan.plan import Plan
from shmloader.plan.scheduler import Run, Start, Store
from shmloader.plan.settings import Settings
from shmloader.runtime import shipping, system
from shmloader.runtime.channel import Channel
from shmloader.runtime.coordinator import Setup, coordinate
from shmloader.runtime.forking import fork
from shmloader.runtime.ring import Mapping, create_ring
from shmloader.work.executor import Executor
from shmloader.work.job import Job

_POOLS = ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR", "NUMBA", "RAYON")
_ENVIRONMENT = {f"{pool}_NUM_THREADS": "1" for pool in _POOLS} | {
    "OPENCV_FOR_THREADS_NUM": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or a worker that touches JAX would take most of the GPU
}
_CLOSE_SECONDS = 3.0
_BOOT = """
import gc, os, sys
os.setsid()
gc.disable()
sys.path[:] = sys.argv[1:]
from shmloader.runtime.coordinator import main
main()
"""


class Link(ABC):
    ring: Mapping

    @abstractmethod
    def send(self, message: ToPlan) -> None: ...

    @abstractmethod
    def wait(self, timeout: float | None) -> None:
        """Sleep until there may be something to receive. Interrupting this does no harm."""

    @abstractmethod
    def receive(self, work: bool) -> list[ToCaller]:
        """The messages so far. With `work`, the caller has nothing else to do."""

    @abstractmethod
    def close(self) -> Report | None:
        """End all work, and return the last report."""


class InlineLink(Link):
    """The caller is the plan's one worker."""

    def __init__(self, job: Job, outline: Outline, settings: Settings) -> None:
        with open(create_ring(settings.memory), "rb") as file:
            self.ring = Mapping(file.fileno())
        self._plan, self._dice = Plan(outline, settings), shipping.survey(job)
        self._executor = Executor(job, self._dice, self.ring.whole())
        self._is_asked = False
        self._runs: deque[Run] = deque()

    def send(self, message: ToPlan) -> None:
        if isinstance(message, Ask):
            self._is_asked = True  # perhaps by another thread, which must not touch the plan
        else:
            self._plan.receive(message, time.monotonic())

    def wait(self, timeout: float | None) -> None:
        pass

    def receive(self, work: bool) -> list[ToCaller]:
        plan = self._plan
        if work and not plan.to_caller:
            for command in plan.step(time.monotonic()):
                match command:
                    case Run():
                        self._runs.append(command)
                    case Store(address, data):
                        self.ring.view(address, len(data)).data[:] = data
                    case Start(worker):
                        plan.scheduler.joined(worker)
            while self._runs:
                self._run(self._runs.popleft())
        if self._is_asked:
            self._is_asked = False
            plan.to_caller.append(plan.report(time.monotonic()))
        messages, plan.to_caller = plan.to_caller, []
        return messages

    def _run(self, run: Run) -> None:
        callers = self._dice.save()
        try:
            result = self._executor.run(run.work)
        finally:
            self._dice.restore(callers)
        if result:
            self._plan.scheduler.reported(run.worker, result, time.monotonic())

    def close(self) -> Report:
        self._executor.close()
        return self._plan.report(time.monotonic())


class ProcessLink(Link):
    def __init__(self, job: Job, outline: Outline, settings: Settings, start_method: str) -> None:
        if shipping.is_unpacking:
            raise ConfigError(
                "a module that the workers import starts a Loader as it is imported. "
                'Move that into a function, or under `if __name__ == "__main__":`.'
            )
        system.fill_standard_descriptors()
        ours, theirs = socket.socketpair()
        self._channel, self._pid = Channel(ours), 0
        _links.add(self)
        try:
            with theirs, _interrupts_held():
                self._pid = _fork(theirs, job) if start_method == "fork" else _spawn(theirs)
            self._send_files(settings.memory, None if start_method == "fork" else job)
            self._channel.send(Setup(outline, settings, [str(argument) for argument in sys.argv]))
        except BaseException:
            self._abort()
            raise

    def send(self, message: ToPlan) -> None:
        self._channel.send(message)

    def wait(self, timeout: float | None) -> None:
        self._channel.wait(timeout)

    def receive(self, work: bool) -> list[ToCaller]:
        try:
            return self._channel.receive()
        except EOFError:
            return [Fatal(Failure.fatal(WorkerError(f"the loader's coordinator process {self._reap()}")))]

    def close(self) -> Report | None:
        report, deadline = None, time.monotonic() + _CLOSE_SECONDS
        try:
            with contextlib.suppress(EOFError, OSError):
                self._channel.socket.shutdown(socket.SHUT_WR)
                while (left := deadline - time.monotonic()) > 0 and self._channel.wait(left):
                    report = next((m for m in self._channel.receive() if isinstance(m, Report)), report)
        finally:
            self._abort()
        return report

    def _send_files(self, memory: int, job: Job | None) -> None:
        """The ring, the job, and a descriptor that tells of this process's death."""
        descriptors = [create_ring(memory)]
        try:
            self.ring = Mapping(descriptors[0])
            descriptors.append(system.anonymous_file("job"))
            if job:
                shipping.pack(job, descriptors[1])  # while the new interpreter starts
            with contextlib.suppress(OSError):  # without a pidfd, the socket's end must do
                descriptors.append(system.own_pidfd())
            with contextlib.suppress(ConnectionError):
                socket.send_fds(self._channel.socket, [b"."], descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _abort(self) -> None:
        self._reap()
        self._channel.socket.close()

    def _reap(self) -> str:
        pid, self._pid = self._pid, 0
        return system.how_it_ended(system.end_session(pid) if pid else None)


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """A new process inherits this, and so hears no Ctrl-C until it is ready to ignore it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _spawn(connection: socket.socket) -> int:
    # A fixed hash seed makes a set's order the same in a replay and after a resume.
    hash_seed = os.environ.get("PYTHONHASHSEED", "")
    environment = {**os.environ, **_ENVIRONMENT, "PYTHONHASHSEED": hash_seed if hash_seed.isdigit() else "0"}
    flags = [f"-Xutf8={sys.flags.utf8_mode}", *["-O"] * sys.flags.optimize]
    flags += [f"-W{option}" for option in sys.warnoptions if option.startswith("ignore")]
    return os.posix_spawn(
        sys.executable,
        [sys.executable, *flags, "-c", _BOOT, *map(os.fspath, sys.path)],
        environment,
        file_actions=[(os.POSIX_SPAWN_DUP2, connection.fileno(), 0)],
    )


def _fork(connection: socket.socket, job: Job) -> int:
    dice = shipping.survey(job)

    def run() -> None:
        import threadpoolctl

        os.setsid()
        system.own_file_offsets()
        os.environ.update(_ENVIRONMENT)
        threadpoolctl.threadpool_limits(1)
        coordinate(connection, (job, dice))

    return fork(run)


_links: Living[ProcessLink] = Living()


def _let_go_in_child() -> None:
    for link in _links.members():
        link._channel.socket.close()


os.register_at_fork(after_in_child=_let_go_in_child)
