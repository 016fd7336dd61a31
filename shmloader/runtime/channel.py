"""Messages over a socket."""

import pickle
import select
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any

_LENGTH = struct.Struct("<Q")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_BUFFER = 1 << 20


class Channel:
    """Reading raises EOFError once the other end is gone. Writing does nothing once either is."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever default timeout the user has set
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self.socket = connection
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._posted: list[Any] = []
        self._sending, self._reading = threading.RLock(), threading.RLock()

    def send(self, *messages: Any) -> None:
        frame = _frame(messages)
        try:
            with self._sending:
                self.socket.sendall(frame, _NO_SIGPIPE)
        except OSError as error:
            if not isinstance(error, ConnectionError) and self.socket.fileno() >= 0:
                raise

    def post(self, message: Any) -> None:
        """Queue a message for `flush`. The coordinator must never block on a peer."""
        self._posted.append(message)

    def flush(self) -> bool:
        """Write what the socket takes now, and say whether more is left."""
        if self._posted:
            self._outgoing += _frame(self._posted)
            self._posted = []
        try:
            while self._outgoing:
                del self._outgoing[: self.socket.send(self._outgoing, socket.MSG_DONTWAIT | _NO_SIGPIPE)]
        except BlockingIOError:
            return True
        except ConnectionError:
            self._outgoing.clear()
        return False

    def wait(self, timeout: float | None) -> bool:
        """Whether there is something to read within so many seconds."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(None if timeout is None else min(max(timeout, 0) * 1000, 1e9)))

    def receive(self, block: bool = False) -> list[Any]:
        """The messages that one read completes, which may be none."""
        with self._reading:
            return self._receive(block)

    def _receive(self, block: bool) -> list[Any]:
        try:
            data = self.socket.recv(_BUFFER, 0 if block else socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._incoming += data
        messages: list[Any] = []
        while len(self._incoming) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            with memoryview(self._incoming) as view:
                messages += pickle.loads(view[_LENGTH.size : end])
            del self._incoming[:end]
        return messages


def _frame(messages: Sequence[Any]) -> bytes:
    """Messages that go together share a pickle, which names each class once."""
    data = pickle.dumps(messages, 5)
    return _LENGTH.pack(len(data)) + data
