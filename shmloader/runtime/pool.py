"""The coordinator's children: start them, talk to them, and learn of their deaths."""

import contextlib
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from shmloader.runtime import system
from shmloader.runtime.channel import Channel
from shmloader.runtime.forking import Nursery, Unpacked, fork, reset_signals
from shmloader.runtime.worker import STACK_SIGNAL, Hello

_TEMPLATE = -2
_GRACE = 0.5
"""How long workers get to run their generators' `finally` blocks."""


class Died(NamedTuple):
    reason: str


@dataclass(eq=False)
class Child:
    number: int
    channel: Channel
    pid: int | None = None
    is_starting: bool = True
    killed_for: str | None = None


class Pool:
    """Everything that it waits for is in `selector`, with a child or the pool itself as the key's data."""

    def __init__(
        self, nursery: Nursery, selector: selectors.BaseSelector, close_in_child: Callable[[], None]
    ) -> None:
        self.children: dict[int, Child] = {}
        self.start_note = ""
        self._nursery, self._selector, self._close_in_child = nursery, selector, close_in_child
        self._statuses: dict[int, int] = {}
        self._unborn: list[int] | None = None
        """The workers to start once the template has said whether it can fork them."""
        self._signals = socket.socketpair()
        for end in self._signals:
            end.setblocking(False)
        signal.set_wakeup_fd(self._signals[1].fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        selector.register(self._signals[0], selectors.EVENT_READ, self)
        if isinstance(nursery.job, memoryview):
            self._unborn = []
            self._fork(_TEMPLATE, nursery.run_template)

    def start(self, number: int) -> None:
        template = self.children.get(_TEMPLATE)
        if self._unborn is not None:
            self._unborn.append(number)
        elif template is None or self.start_note:
            self._fork(number, self._nursery.run_worker)
        else:
            with self._connect(number) as theirs, contextlib.suppress(ConnectionError):
                socket.send_fds(template.channel.socket, [b"."], [theirs.fileno()])

    def stop(self, number: int) -> None:
        self.children[number].channel.socket.shutdown(socket.SHUT_WR)

    def kill(self, number: int, reason: str) -> None:
        child = self.children[number]
        child.killed_for = reason
        if child.pid:
            system.kill(child.pid)

    def events(self, source: "Child | Pool") -> Iterator[tuple[int, Any]]:
        """Workers' messages and deaths, now that something is ready to be read."""
        if isinstance(source, Child):
            yield from self._read(source) if self.children.get(source.number) is source else ()
            return
        self._signals[0].recv(4096)
        self._reap()
        # A worker's own children may keep its socket open, so a death cannot wait for the end of file.
        for child in [child for child in self.children.values() if child.pid in self._statuses]:
            while child.number in self.children and child.channel.wait(0):
                yield from self._read(child)
            if child.number in self.children:
                yield from self._bury(child)
        if all(child.pid for child in self.children.values()):
            self._statuses.clear()

    def stacks(self, busy: Collection[int]) -> dict[int, str]:
        """Those of the busy workers, or if there are none, of the processes that are starting."""
        starting = [number for number, child in self.children.items() if child.pid and child.is_starting]
        numbers = busy or starting[:1]
        return {number: self._stack_of(self.children[number].pid, 1.5 / len(numbers)) for number in numbers}

    def _stack_of(self, pid: int | None, seconds: float) -> str:
        """The dump comes in many small writes, and the main thread's outer frames are the last."""
        assert pid is not None
        file, dump, deadline = self._nursery.stacks, b"", time.monotonic() + max(min(seconds, 0.5), 0.02)
        os.ftruncate(file, 0)
        os.lseek(file, 0, os.SEEK_SET)
        system.kill(pid, STACK_SIGNAL)
        while time.monotonic() < deadline and b" in run_and_exit" not in dump:
            time.sleep(0.003)
            dump = os.pread(file, 1 << 20, 0)
        return dump.decode(errors="replace")

    def close(self) -> None:
        """Leave no descendant, dead or alive."""
        for child in self.children.values():
            child.channel.socket.close()
            if child.pid and (child.number == _TEMPLATE or child.killed_for):
                system.kill(child.pid)
        deadline, signals = time.monotonic() + _GRACE, Channel(self._signals[0])
        while self._reap() and any(
            child.pid not in self._statuses for child in self.children.values() if child.pid
        ):
            if not signals.wait(deadline - time.monotonic()):
                break
            self._signals[0].recv(4096)
        while self._reap():
            import psutil  # seldom needed, and it would double the time to close

            for process in psutil.Process().children(recursive=True):
                system.kill(process.pid)
            time.sleep(0.002)

    def _connect(self, number: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        child = self.children[number] = Child(number, Channel(ours))
        self._selector.register(ours, selectors.EVENT_READ, child)
        return theirs

    def _fork(self, number: int, run: Callable[[socket.socket], None]) -> None:
        def in_child() -> None:
            system.die_with(self._nursery.coordinator)
            reset_signals()
            self._close_in_child()
            for connection in (*self._signals, *(child.channel.socket for child in self.children.values())):
                connection.close()
            run(theirs)

        with self._connect(number) as theirs:
            self.children[number].pid = fork(in_child)

    def _read(self, child: Child) -> Iterator[tuple[int, Any]]:
        try:
            messages = child.channel.receive()
        except EOFError:
            yield from self._bury(child)
            return
        for message in messages:
            child.is_starting = False
            if isinstance(message, Unpacked):
                self.start_note = message.unsafe_to_fork
                self._start_unborn()
                continue
            if isinstance(message, Hello):
                child.pid = message.pid
            yield child.number, message

    def _bury(self, child: Child) -> Iterator[tuple[int, Any]]:
        """Its slots will be used again, so it must be quite dead first."""
        del self.children[child.number]
        self._selector.unregister(child.channel.socket)
        child.channel.socket.close()
        status = self._statuses.pop(child.pid or 0, None)
        if child.pid:
            system.kill(-child.pid)
            if status is None:
                system.kill(child.pid)
                with contextlib.suppress(ChildProcessError):
                    status = os.waitpid(child.pid, 0)[1]
        if child.number == _TEMPLATE:
            self._start_unborn()
        else:
            yield child.number, Died(child.killed_for or system.how_it_ended(status))

    def _start_unborn(self) -> None:
        unborn, self._unborn = self._unborn or [], None
        for number in unborn:
            self.start(number)

    def _reap(self) -> bool:
        """Collect the dead, orphans included, and say whether any child is left."""
        try:
            while (dead := os.waitpid(-1, os.WNOHANG))[0]:
                self._statuses[dead[0]] = dead[1]
        except ChildProcessError:
            return False
        return True
