"""What the loaders for PyTorch and JAX share. It imports neither, so workers can use it."""

import contextlib
import copy
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import numpy as np

from shmloader.columns import tensors
from shmloader.columns.stacked import Stacked
from shmloader.columns.tree import Node, open_container
from shmloader.cursor import BatchInfo, Cursor
from shmloader.loader import Epoch, Loader, T

_INERT = frozenset({str, bytes, int, float, bool, type(None)})

Transfer = Callable[[], Any]
"""A batch on its way to a device. Calling it gives the batch there."""


def replace_leaves(convert: Callable[[Any], Any], value: Any, whole: tuple[type, ...] = ()) -> Any:
    """The value with its leaves converted. Containers keep their type; those in `whole` count as leaves."""
    if type(value) is np.ndarray or isinstance(value, whole):
        return convert(value)
    if type(value) is dict:
        return {key: replace_leaves(convert, item, whole) for key, item in value.items()}
    if type(value) is list:
        is_inert = _INERT.issuperset(map(type, value))
        return value if is_inert else [replace_leaves(convert, item, whole) for item in value]
    if (opened := open_container(value)) is None:
        return convert(value)
    return with_fields(value, {key: replace_leaves(convert, item, whole) for key, item in opened[1].items()})


def with_fields(container: Any, fields: dict[Any, Any]) -> Any:
    """A container like this one, which holds `fields` in place of its own."""
    opened = open_container(container)
    assert opened is not None
    if all(map(operator.is_, opened[1].values(), fields.values())):
        return container
    if opened[0] is dict and not isinstance(container, MutableMapping):
        return fields
    if isinstance(container, tuple):
        return Node(opened[0], tuple(fields), ()).build(list(fields.values()))
    container = copy.copy(container)
    put: Any = operator.setitem if opened[0] is dict else object.__setattr__
    for key, item in fields.items():
        put(container, key, item)
    return container


def narrow_run(run: Iterable[Any]) -> Iterable[Any]:
    """In a worker: turn widened values back into their own bits, which the caller can use as they lie."""
    if isinstance(run, Stacked) and "torch" in sys.modules:
        run.leaves = list(map(_narrow_series, run.leaves))
    return run


def _narrow_series(series: Any) -> Any:
    dtype = getattr(getattr(series, "column", series), "dtype", None)  # ragged rows are in a column
    if dtype is not None and not tensors.widened_from(dtype):
        return series
    return _narrow(series) if isinstance(series, np.ndarray) else replace_leaves(_narrow, list(series))


def _narrow(value: Any) -> Any:
    if not (isinstance(value, np.ndarray) and tensors.widened_from(value.dtype)):
        return value
    return tensors.to_bits(tensors.to_tensor(np.require(value, requirements=["C", "W"])))


class Courier(ABC):
    """Sends each batch to a device, and the one after it too if that has arrived, to overlap the step."""

    _ahead: tuple[Any, Transfer] | None = None

    @abstractmethod
    def _send(self, batch: Any) -> Transfer: ...

    def bring(self, batch: Any) -> Any:
        ahead = self._ahead
        return (ahead[1] if ahead and ahead[0] is batch else self._send(batch))()

    def hand_out(self, batch: Any, cursor: Cursor) -> Any:
        arrived, self._ahead = self.bring(batch), None
        if feed := cursor.feed:
            with contextlib.suppress(Exception):  # it comes again, in its own batch's turn
                if (feed.hand or feed.fill(1, wait=False)) and (following := feed.hand[0][0]) is not None:
                    self._ahead = following, self._send(following)
        return arrived

    def close(self) -> None:
        self._ahead = None


class DeviceLoader(Loader):
    """A loader whose batches go to a device as they are handed out. The queue stays in host memory."""

    _courier: Courier | None = None

    def __iter__(self) -> Epoch[Any]:
        courier, cursor = self._courier, self._cursor
        return _Epoch(self, (lambda: courier.hand_out(cursor.take(), cursor)) if courier else cursor.take)

    def with_info(self) -> Epoch[tuple[Any, BatchInfo]]:
        def take() -> tuple[Any, BatchInfo]:
            batch, info = self._cursor.take_with_info()
            return self._courier.hand_out(batch, self._cursor) if self._courier else batch, info

        return _Epoch(self, take)

    def peek(self) -> Any:
        batch = super().peek()
        return self._courier.bring(batch) if self._courier else batch

    def close(self) -> None:
        try:
            if self._courier:
                self._courier.close()
        finally:
            super().close()

    def _before_loop(self) -> None:
        """For subclasses: a loop is about to begin."""


class _Epoch(Epoch[T]):
    _loader: DeviceLoader

    def _begin(self) -> None:
        self._loader._before_loop()
        super()._begin()
