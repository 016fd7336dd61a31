"""PyTorch tensors, handled without importing torch where the user has not."""

import sys
from typing import Any

import numpy as np

from shmloader.arrays import Array

_TAG = "torch"


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_dense_tensor(value: Any) -> bool:
    return (
        is_tensor(value)
        and value.layout is sys.modules["torch"].strided
        and not (value.is_quantized or value.is_nested)
    )


def is_plain_tensor(value: Any) -> bool:
    """Whether its dtype, shape and values are all there is to it."""
    torch = sys.modules.get("torch")
    plain = torch is not None and type(value) is torch.Tensor
    return plain and value.is_cpu and not value.requires_grad and is_dense_tensor(value)


def to_array(tensor: Any) -> Array:
    """The tensor's values. A dtype that NumPy lacks is widened exactly, and named in the dtype's metadata."""
    try:
        array: Array = tensor.numpy(force=True)
    except TypeError:
        array = (tensor.cfloat() if tensor.is_complex() else tensor.float()).numpy(force=True)
        array = array.view(widened_dtype(array.dtype, dtype_name(tensor)))
    return array


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def widened_dtype(dtype: np.dtype[Any], name: str) -> np.dtype[Any]:
    return np.dtype(dtype.str, metadata={_TAG: name})


def widened_from(dtype: np.dtype[Any]) -> str | None:
    """The name of the torch dtype that `to_array` widened to this one."""
    return dtype.metadata.get(_TAG) if dtype.metadata else None


def to_tensor(array: Array) -> Any:
    """The inverse of `to_array`. It copies only what was widened."""
    import torch

    name = widened_from(array.dtype)
    tensor = torch.from_numpy(array)
    return tensor if name is None else tensor.to(getattr(torch, name))


def reduce_tensor(tensor: Any) -> tuple[Any, ...]:
    """Pickle a plain tensor as an array of its bytes. Torch's own way takes a view's whole storage."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    bits = flat.view(sys.modules["torch"].uint8).numpy()
    return _tensor_of_bits, (bits, dtype_name(tensor), tuple(tensor.shape))


def _tensor_of_bits(bits: Array, name: str, shape: tuple[int, ...]) -> Any:
    import torch

    dtype = getattr(torch, name)
    return torch.from_numpy(bits).view(dtype).view(shape) if len(bits) else torch.empty(shape, dtype=dtype)
