"""Copy batches of tensors to a device. CUDA reads the large ones straight from the ring.

All of it happens on the caller's thread. Another one would fight the step for the GIL, and its calls would
break any CUDA graph that the caller was capturing.
"""

import contextlib
import os
import weakref
from collections import deque
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from shmloader.arrays import Bytes, address_of
from shmloader.columns import tensors
from shmloader.cursor import Cursor
from shmloader.handover import Courier, Transfer, replace_leaves
from shmloader.runtime.ring import Mapping

_SMALL = 64 << 10
"""Up to this size CUDA takes the bytes along with the call, and so needs no pinned memory to be async."""
_PIECE = 32 << 20
_MOST_IN_FLIGHT = 2

_replace = partial(replace_leaves, whole=(PackedSequence,))  # its `batch_sizes` must stay on the CPU


def courier_to(device: torch.device, cursor: Cursor) -> Courier:
    return _CudaCourier(device, cursor) if device.type == "cuda" else _PlainCourier(device)


def _move(device: torch.device, batch: Any) -> Any:
    return _replace(partial(_moved, device), batch)


def _moved(device: torch.device, value: Any) -> Any:
    """Also for objects that move their own tensors, such as graphs."""
    if device.type == "cuda" and tensors.is_plain_tensor(value):
        return value.to(device, non_blocking=True)  # it is not pinned, so CUDA has read it when this returns
    return value.to(device) if callable(getattr(type(value), "to", None)) else value


class _PlainCourier(Courier):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def _send(self, batch: Any) -> Transfer:
        return partial(_move, self._device, batch)


class _CudaCourier(Courier):
    """Large tensors go ahead on their own stream, beside the step. All else moves as it is handed out."""

    def __init__(self, device: torch.device, cursor: Cursor) -> None:
        self._device, self._cursor = device, cursor
        self._stream: Any = None
        self._pinned: _PinnedRing | None = None
        self._in_flight: deque[tuple[Any, Any]] = deque()
        """Each copy's event and its batch, whose slot must not be reused until then."""

    def _send(self, batch: Any) -> Transfer:
        if self._stream is None:  # only now, since a launcher may have chosen the current device meanwhile
            self._stream = torch.cuda.Stream(self._device)
            self._device = self._stream.device
        while self._in_flight and (len(self._in_flight) >= _MOST_IN_FLIGHT or self._in_flight[0][0].query()):
            self._in_flight[0][0].synchronize()
            self._in_flight.popleft()
        copies: list[tuple[Any, Any]] = []
        sent = _replace(partial(self._make_room, copies), batch)
        if not copies:
            return partial(_move, self._device, batch)
        arrival = self._start(copies)
        self._in_flight.append((arrival, batch))
        return partial(_receive, self._device, sent, [target for _, target in copies], arrival)

    def close(self) -> None:
        super().close()
        if self._pinned and self._pinned.owner == os.getpid():
            self._stream.synchronize()
        self._in_flight.clear()
        self._pinned = None

    def _make_room(self, copies: list[tuple[Any, Any]], value: Any) -> Any:
        if not tensors.is_plain_tensor(value) or value.nbytes <= _SMALL:
            return value
        with torch.inference_mode(False):  # the batch may be taken later, for training
            copies.append((value, torch.empty(value.shape, dtype=value.dtype, device=self._device)))
        return copies[-1][1]

    def _start(self, copies: list[tuple[Any, Any]]) -> Any:
        assert self._cursor.feed is not None
        if not (pinned := self._pinned) or pinned.ring is not self._cursor.feed.ring:
            pinned = self._pinned = _PinnedRing(self._cursor.feed.ring, self._stream)
        # The targets' memory comes from the caller's stream, where steps that are queued may still use it.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for source, target in copies:
                target.record_stream(self._stream)  # in case it is dropped before its copy has ended
                parts = pinned.parts_of(source.contiguous())
                places = _bytes_of(target).split_with_sizes([len(part) for part in parts])
                for place, part in zip(places, parts, strict=True):
                    place.copy_(part, non_blocking=True)
        return self._stream.record_event()


def _receive(device: torch.device, batch: Any, targets: list[Any], arrival: Any) -> Any:
    stream = torch.cuda.current_stream(device)
    stream.wait_event(arrival)
    for target in targets:
        target.record_stream(stream)  # the caller may have changed streams since it was made
    return _move(device, batch)


class _PinnedRing:
    """The pieces of the ring that have held a batch, each mapped once more for CUDA to pin.

    Pinning the caller's own mapping would make any copy fail that spans two pieces.
    """

    def __init__(self, ring: Mapping, stream: Any) -> None:
        self.ring, self.owner, self._stream = ring, os.getpid(), stream
        self._pieces: dict[int, Any] = {}
        self._can_pin = True

    def parts_of(self, tensor: Any) -> list[Any]:
        """Its bytes in pinned memory. They are copied only if they lie elsewhere, or cannot be pinned."""
        start = self.ring.offset_of(tensor.data_ptr())
        if start is not None:
            end = start + tensor.nbytes
            pieces = {at: self._piece(at) for at in range(start - start % _PIECE, end, _PIECE)}
            if self._can_pin:
                return [piece[max(start - at, 0) : end - at] for at, piece in pieces.items()]
        return [_bytes_of(tensor).pin_memory()]

    def _piece(self, start: int) -> Any:
        if self._can_pin and start not in self._pieces:
            try:
                self._pieces[start] = self._pin(self.ring.alias(start, _PIECE))
            except (OSError, torch.cuda.CudaError):
                self._can_pin = False
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=self._stream.device)  # the next launch reports the error again
        return self._pieces.get(start)

    def _pin(self, memory: Bytes) -> Any:
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address_of(memory), memory.nbytes, 0))
        weakref.finalize(memory, _unpin, address_of(memory), self._stream, self.owner).atexit = False
        return torch.from_numpy(memory)


def _unpin(address: int, stream: Any, owner: int) -> None:
    if os.getpid() == owner:
        stream.synchronize()
        with torch.cuda.device(stream.device):
            torch.cuda.cudart().cudaHostUnregister(address)


def _bytes_of(tensor: Any) -> Any:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
