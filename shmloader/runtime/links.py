"""The caller's two ways to a plan: in a coordinator process, or inline."""

import contextlib
import os
import socket
import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque

from shmloader.errors import ConfigError, WorkerError
from shmloader.plan.failure import Failure
from shmloader.plan.messages import Ask, Fatal, ToCaller, ToPlan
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
}
_BOOT = """
import gc, sys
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
    def close(self) -> list[ToCaller]:
        """End all work, and return the last messages."""


class InlineLink(Link):
    """The caller is the plan's one worker."""

    def __init__(self, job: Job, outline: Outline, settings: Settings) -> None:
        with open(create_ring(settings.memory), "rb") as file:
            self.ring = Mapping(file.fileno())
        self._plan, self._dice = Plan(outline, settings), shipping.survey(job)
        self._executor = Executor(job, self._dice, self.ring.view(0, self.ring.size))
        self._runs: deque[Run] = deque()

    def send(self, message: ToPlan) -> None:
        if isinstance(message, Ask):
            self._plan.to_caller.append(self._plan.report(time.monotonic()))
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

    def close(self) -> list[ToCaller]:
        self._executor.close()
        return [self._plan.report(time.monotonic())]


class ProcessLink(Link):
    def __init__(self, job: Job, outline: Outline, settings: Settings, start_method: str) -> None:
        if shipping.is_unpacking:
            raise ConfigError(
                "a module that the workers import starts a Loader as it is imported. "
                'Move that into a function, or under `if __name__ == "__main__":`.'
            )
        ours, theirs = socket.socketpair()
        self._channel, self._pid = Channel(ours), 0
        self._reaping = threading.Lock()
        _links.add(self)
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as on_error:
            on_error.callback(self._abort)
            with theirs:
                self._pid = _fork(theirs, job) if start_method == "fork" else _spawn(theirs)
            descriptors = [create_ring(settings.memory)]
            cleanup.callback(os.close, descriptors[-1])
            descriptors.append(system.anonymous_file("job"))
            cleanup.callback(os.close, descriptors[-1])
            self.ring = Mapping(descriptors[0])
            if start_method != "fork":
                shipping.pack(job, descriptors[1])  # while the new interpreter starts
            with contextlib.suppress(AttributeError, OSError):  # without a pidfd, the socket's end must do
                descriptors.append(os.pidfd_open(os.getpid()))
                cleanup.callback(os.close, descriptors[-1])
            with contextlib.suppress(ConnectionError):
                socket.send_fds(ours, [b"."], descriptors)
            self._channel.send(Setup(outline, settings, [str(argument) for argument in sys.argv]))
            on_error.pop_all()
        if settings.timeout.add:  # the coordinator may then exit while the caller is elsewhere
            threading.Thread(
                target=self._reap_on_exit, args=(self._pid,), name="shmloader reaper", daemon=True
            ).start()

    def send(self, message: ToPlan) -> None:
        self._channel.send(message)

    def wait(self, timeout: float | None) -> None:
        self._channel.wait(timeout)

    def receive(self, work: bool) -> list[ToCaller]:
        try:
            return self._channel.receive()
        except EOFError:
            return [Fatal(Failure.fatal(WorkerError(f"the loader's coordinator process {self._reap()}")))]

    def close(self) -> list[ToCaller]:
        messages: list[ToCaller] = []
        try:
            with contextlib.suppress(Exception):
                self._channel.socket.shutdown(socket.SHUT_WR)
                deadline = time.monotonic() + 3
                while time.monotonic() < deadline and self._channel.wait(deadline - time.monotonic()):
                    messages += self._channel.receive()
        finally:
            self._abort()
        return messages

    def _abort(self) -> None:
        self._reap()
        self._channel.socket.close()

    def _reap(self) -> str:
        with self._reaping:
            pid, self._pid = self._pid, 0
            if not pid:
                return system.how_it_ended(None)
            system.kill(pid)
            system.kill_session(pid)
            try:
                return system.how_it_ended(os.waitpid(pid, 0)[1])
            except ChildProcessError:  # the caller ignores SIGCHLD, or collects its children itself
                return system.how_it_ended(None)

    def _reap_on_exit(self, pid: int) -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            self._reap()


def _spawn(connection: socket.socket) -> int:
    # A fixed hash seed makes a set's order the same in a replay and after a resume.
    hash_seed = os.environ.get("PYTHONHASHSEED", "")
    environment = {**os.environ, **_ENVIRONMENT, "PYTHONHASHSEED": hash_seed if hash_seed.isdigit() else "0"}
    arguments = [sys.executable, "-X", f"utf8={sys.flags.utf8_mode}", "-c", _BOOT, *map(os.fspath, sys.path)]
    stdin = [(os.POSIX_SPAWN_DUP2, connection.fileno(), 0)]
    return os.posix_spawn(sys.executable, arguments, environment, file_actions=stdin, setsid=True)


def _fork(connection: socket.socket, job: Job) -> int:
    dice = shipping.survey(job)

    def run() -> None:
        import threadpoolctl

        os.setsid()
        os.environ.update(_ENVIRONMENT)
        threadpoolctl.threadpool_limits(1)
        coordinate(connection, (job, dice))

    return fork(run)


_links: weakref.WeakSet[ProcessLink] = weakref.WeakSet()


def _let_go_in_child() -> None:
    for link in _links:
        link._channel.socket.close()


os.register_at_fork(after_in_child=_let_go_in_child)
