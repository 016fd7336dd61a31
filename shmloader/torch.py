"""A loader of PyTorch tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from shmloader import checks
from shmloader.columns import tensors
from shmloader.columns.stacked import Stacked
from shmloader.devices import courier_to
from shmloader.errors import ConfigError
from shmloader.handover import DeviceLoader, narrow_run, replace_leaves
from shmloader.sources import Source
from shmloader.sources.indexed import InSequence
from shmloader.sources.pytorch import from_iterable_dataset

__all__ = ["TorchLoader", "from_iterable_dataset"]

_SHARED_DTYPES = frozenset("?bhilqBHILefdFD")


class TorchLoader(DeviceLoader):
    """A `Loader` whose batches hold tensors. On the CPU they are views of shared memory.

    Args:
        source: What a `Loader` takes, such as a map-style or an iterable data set.
        device: Where to put the tensors. The copy to a CUDA device overlaps the step.
        options: Those of `Loader`.
    """

    _finish = staticmethod(narrow_run)
    batch_sampler = None  # Lightning reads it from anything that has a `sampler`

    def __init__(
        self, source: Any, *, device: torch.device | str | int | None = None, **options: Any
    ) -> None:
        if isinstance(source, DataLoader):
            raise ConfigError("TorchLoader takes the place of a DataLoader. Pass it the data set itself.")
        self.device = _checked_device(device)
        self.dataset = source
        """The source as it was passed."""
        self._announced_epoch: int | None = None
        super().__init__(source, **options)
        if self.device.type != "cpu":
            self._shown["device"] = device
            self._courier = courier_to(self.device, self._cursor)

    def _converter(self) -> Callable[[Iterable[Any]], Iterable[Any]]:
        return _convert_run

    def set_epoch(self, epoch: int) -> None:
        """Have the next loop serve this epoch, and tell it to the source's samplers."""
        super().set_epoch(epoch)
        self._tell_samplers(epoch)
        self._announced_epoch = None

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._announced_epoch = None

    @property
    def sampler(self) -> "_SamplerView":
        """For `loader.sampler.set_epoch(n)`, which Lightning and scripts written for a `DataLoader` call."""
        return _SamplerView(self)

    def _before_loop(self) -> None:
        epoch, self._announced_epoch = self._announced_epoch, None
        if epoch is not None:
            super().set_epoch(epoch)

    def _samplers(self) -> list[Any]:
        parts: list[Source] = []
        self._cursor.recipe.source.describe(parts, None)
        return [part.sampler for part in parts if isinstance(part, InSequence) and part.sampler is not None]

    def _tell_samplers(self, epoch: int) -> None:
        for sampler in self._samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)


class _SamplerView:
    """Stands for the source's sampler, whether or not it has one."""

    def __init__(self, loader: TorchLoader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        # The loader moves only when a loop begins: Lightning may have taken the epoch's first batch by now,
        # and goes on with that iterator.
        self._loader._announced_epoch = checks.integer("epoch", epoch, 0)
        self._loader._tell_samplers(epoch)

    def __iter__(self) -> Iterator[Any]:
        yield from self._sampler()

    def __len__(self) -> int:
        return len(self._sampler())

    def __bool__(self) -> bool:
        return True

    def _sampler(self) -> Any:
        samplers = self._loader._samplers()
        return samplers[0] if len(samplers) == 1 else range(len(self._loader._cursor.recipe.source))


def _convert_run(run: Iterable[Any]) -> Iterable[Any]:
    if torch.is_inference_mode_enabled():  # the later batches of the run may be taken for training
        with torch.inference_mode(False):
            return list(_convert_run(run))
    if not isinstance(run, Stacked):
        return map(_convert, run)
    # A tensor for each batch: views of one would share a version counter, and be saved with all its storage.
    run.leaves = [
        map(torch.from_numpy if hasattr(series, "dtype") and _is_shared(series.dtype) else _convert, series)
        for series in run.leaves
    ]
    return run


def _is_shared(dtype: np.dtype[Any]) -> bool:
    return dtype.char in _SHARED_DTYPES and dtype.isnative and not dtype.metadata


def _as_tensor(value: Any) -> Any:
    """Values of which torch has no kind, such as dates and strings, stay as they are."""
    if not isinstance(value, np.ndarray | np.generic) or isinstance(value, np.ma.MaskedArray):
        return value
    array, dtype = np.asarray(value), value.dtype
    if _is_shared(dtype) or tensors.widened_from(dtype):
        return tensors.to_tensor(array)
    if not isinstance(getattr(torch, dtype.name, None), torch.dtype):
        return value
    # One of ml_dtypes', such as bfloat16, or one in the other byte order.
    array = array.astype(dtype.newbyteorder("="), copy=False)
    stand_in = dtype.name if dtype.kind == "c" else f"i{dtype.itemsize}"
    return torch.from_numpy(array.view(stand_in)).view(getattr(torch, dtype.name))


_convert = partial(replace_leaves, _as_tensor, whole=(torch.Tensor,))


def _checked_device(option: Any) -> torch.device:
    try:
        device = torch.device("cpu" if option is None else option)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f'device must be such as "cpu" or "cuda:0", not {option!r}: {error}') from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"device is {str(device)!r}, but PyTorch finds {count} CUDA devices")
    return device
