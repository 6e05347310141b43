"""Tensors as NumPy arrays and back, sharing memory."""

import torch

from vkdelegate.runtime.graph.dtypes import Array, numpy_dtype

_BFLOAT16 = numpy_dtype("bfloat16")


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy(force=True).view(_BFLOAT16)
    return tensor.numpy(force=True)


def from_array(array: Array) -> torch.Tensor:
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)
