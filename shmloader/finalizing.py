"""Clean up after an object without running Python code, in which a Ctrl-C would be raised and then lost."""

import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Generic, TypeVar

T = TypeVar("T")


class Finalized:
    """Calls `on_drop` as it is collected. That must be a built-in function, or a `partial` of one."""

    on_drop: Callable[[], object] = tuple
    __del__ = property(attrgetter("on_drop"))


class Living(Generic[T]):
    """A `WeakSet`, but for the Python code that runs as one of its members dies."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def members(self) -> list[T]:
        return [member for reference in list(self._references) if (member := reference()) is not None]

    def clear(self) -> None:
        self._references.clear()
