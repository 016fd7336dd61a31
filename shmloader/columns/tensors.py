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
        try:
            array = (tensor.cfloat() if tensor.is_complex() else tensor.float()).numpy(force=True)
        except RuntimeError:  # a packed dtype, such as float4_e2m1fn_x2, which torch cannot convert either
            return to_bits(tensor)
        array = array.view(widened_dtype(array.dtype, dtype_name(tensor)))
    return array


def to_bits(tensor: Any) -> Array:
    """The tensor's memory as unsigned integers, with its dtype named in their dtype's metadata."""
    unsigned = getattr(sys.modules["torch"], f"uint{8 * tensor.element_size()}")
    bits: Array = tensor.resolve_conj().resolve_neg().view(unsigned).numpy(force=True)
    return bits.view(widened_dtype(bits.dtype, dtype_name(tensor)))


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def widened_dtype(dtype: np.dtype[Any], name: str) -> np.dtype[Any]:
    return np.dtype(dtype.str, metadata={_TAG: name})


def widened_from(dtype: np.dtype[Any]) -> str | None:
    """The name of the torch dtype that this one stands for."""
    return dtype.metadata.get(_TAG) if dtype.metadata else None


def to_tensor(array: Array) -> Any:
    """The inverse of `to_array` and of `to_bits`. It copies only what was widened."""
    import torch

    if torch.is_inference_mode_enabled():  # batches arrive ahead of their turn, and may be for training
        with torch.inference_mode(False):
            return to_tensor(array)
    tensor, name = torch.from_numpy(array), widened_from(array.dtype)
    if name is None:
        return tensor
    dtype = getattr(torch, name)
    return tensor.view(dtype) if array.dtype.kind == "u" else tensor.to(dtype)


def reduce_tensor(tensor: Any) -> tuple[Any, ...]:
    """Pickle a plain tensor as an array. Torch's own way takes a view's whole storage, and copies it."""
    try:
        return to_tensor, (tensor.numpy(force=True),)
    except TypeError:
        return to_tensor, (to_bits(tensor),)
