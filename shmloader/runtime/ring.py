"""The shared memory, and the caller's leases on it.

The ring is one sparse anonymous file, mapped whole by every process, so an offset is an address
that all of them understand. Pages cost memory only once they are written. Who may write where is
settled by messages alone: there are no locks or flags in it, so a killed process holds nothing.
"""

import ctypes
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from shmloader.arrays import Bytes, address_of, round_up
from shmloader.checks import format_bytes
from shmloader.errors import ConfigError
from shmloader.finalizing import Finalized, Living
from shmloader.plan.messages import Lease
from shmloader.runtime.system import anonymous_file, checked, libc

_READ_WRITE, _MAP_FIXED, _MREMAP_MAYMOVE = mmap.PROT_READ | mmap.PROT_WRITE, 0x10, 1

libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def create_ring(size: int) -> int:
    descriptor = anonymous_file("ring")
    os.ftruncate(descriptor, size)
    return descriptor


class Mapping(Finalized):
    """Unlike an `mmap` object it keeps no descriptor, so batches of many closed loaders can be kept."""

    def __init__(self, descriptor: int) -> None:
        self.size = os.fstat(descriptor).st_size
        self._address: int = libc.mmap(None, self.size, _READ_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if self._address == -1:
            reason = os.strerror(ctypes.get_errno())
            raise ConfigError(
                f"cannot map {format_bytes(self.size)} of shared memory ({reason}). Lower `memory`."
            )
        self.on_drop = partial(libc.munmap, self._address, self.size)
        self._advice("MADV_DONTDUMP", 0, self.size)()
        self._is_viewed_whole = False

    def view(self, start: int, size: int) -> Bytes:
        """A new array. Every view of it keeps it alive, because its own base is not an array."""
        return np.asarray(_Window(self, self._address + start, size))

    def alias(self, start: int, size: int) -> Bytes:
        """The same pages, as far as the ring has them, at an address of their own. Only Linux can do this."""
        size, remap = min(size, self.size - start), libc.mremap
        remap.restype, remap.argtypes = ctypes.c_ssize_t, [*[ctypes.c_size_t] * 3, ctypes.c_int]
        address = checked(remap(self._address + start, 0, size, _MREMAP_MAYMOVE))
        window = _Window(self, address, size)
        window.on_drop = partial(libc.munmap, address, size)
        return np.asarray(window)

    def offset_of(self, address: int) -> int | None:
        return address - self._address if 0 <= address - self._address < self.size else None

    def whole(self) -> Bytes:
        """For a worker, whose user code may keep any part of it. So the mapping is never shortened."""
        self._is_viewed_whole = True
        return self.view(0, self.size)

    def discard(self, start: int, end: int) -> None:
        self.discarder(start, end)()

    def discarder(self, start: int, end: int) -> Callable[[], object]:
        """A call that gives the whole pages of a range back to the system, in every process."""
        start, end = round_up(start, mmap.PAGESIZE), round_up(end, mmap.PAGESIZE) if end == self.size else end
        return self._advice("MADV_REMOVE", start, (end - start) // mmap.PAGESIZE * mmap.PAGESIZE)

    def shorten(self, size: int) -> None:
        """Give up the address space past a size."""
        size = round_up(max(size, 1), mmap.PAGESIZE)
        if size < self.size and not self._is_viewed_whole:
            self.on_drop, rest, self.size = partial(libc.munmap, self._address, size), self.size - size, size
            libc.munmap(self._address + size, rest)

    def _advice(self, advice: str, start: int, size: int) -> Callable[[], object]:
        if size <= 0 or not hasattr(mmap, advice):
            return Finalized.on_drop
        return partial(libc.madvise, self._address + start, size, getattr(mmap, advice))


class _Window(Finalized):
    leases: "Leases"
    """Set once they are closed, so that a fork still finds this view among them."""

    def __init__(self, mapping: Mapping, address: int, size: int) -> None:
        self._mapping = mapping
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }


class _Watch(weakref.ref[Any]):
    __slots__ = ("lease",)
    lease: Lease


class Leases:
    """Keeps a slot from being reused while any array, tensor or slice refers to it."""

    def __init__(self, mapping: Mapping) -> None:
        self._mapping = mapping
        self._watches: dict[int, _Watch] = {}
        self._dead: deque[_Watch] = deque()
        """Its `append` is the whole finalizer, which is safe at any moment."""
        self._released: list[int] = []
        self._pinned = 0
        _all_leases.add(self)

    def pinned(self) -> int:
        self._collect()
        return self._pinned

    def open(self, part: Lease | bytes) -> Bytes:
        if not isinstance(part, Lease):
            return np.frombuffer(bytearray(part), np.uint8)
        view = self._mapping.view(part.address, part.size)
        watch = self._watches[part.number] = _Watch(view, self._dead.append)
        watch.lease = part
        self._pinned += part.pinned
        return view

    def decline(self, part: Lease | bytes) -> None:
        if isinstance(part, Lease):
            self._released.append(part.number)

    def released(self) -> list[int]:
        self._collect()
        released, self._released = self._released, []
        return released

    def held(self) -> list[Bytes]:
        return [view for watch in list(self._watches.values()) if (view := watch()) is not None]

    def close(self) -> None:
        """Free all memory but what is held, and that as it is let go. No other process may be left."""
        self._collect()
        end = 0
        for watch in sorted(self._watches.values(), key=lambda watch: watch.lease.address):
            if (view := watch()) is not None:
                start = watch.lease.address
                self._mapping.discard(end, start)
                end = max(end, start + watch.lease.size)
                window = cast(_Window, view.base)
                window.leases, window.on_drop = self, self._mapping.discarder(start, end)
        self._mapping.discard(end, self._mapping.size)
        self._mapping.shorten(end)

    def _collect(self) -> None:
        while self._dead:
            lease = self._watches.pop(self._dead.popleft().lease.number).lease
            self._pinned -= lease.pinned
            self._released.append(lease.number)


class _Inheritance(threading.local):
    """A fork gets its own copy of the batches that it inherits, since its parent reuses their slots."""

    def __init__(self) -> None:
        self._copies: list[tuple[Bytes, int, bytes]] = []

    def copy(self) -> None:
        for view in [view for leases in _all_leases.members() for view in leases.held() if view.size]:
            start = address_of(view) // mmap.PAGESIZE * mmap.PAGESIZE
            size = round_up(address_of(view) + view.size, mmap.PAGESIZE) - start
            self._copies.append((view, start, bytes((ctypes.c_char * size).from_address(start))))

    def forget(self) -> None:
        self._copies.clear()

    def install(self) -> None:
        for view, start, pages in self._copies:
            cast(_Window, view.base).on_drop = Finalized.on_drop  # the shared pages are the parent's to free
            libc.mmap(start, len(pages), _READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED, -1, 0)
            ctypes.memmove(start, pages, len(pages))
        self._copies.clear()
        _all_leases.clear()


_all_leases: Living[Leases] = Living()
_inheritance = _Inheritance()
os.register_at_fork(
    before=_inheritance.copy, after_in_parent=_inheritance.forget, after_in_child=_inheritance.install
)
