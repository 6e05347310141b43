"""Element types. They go by their PyTorch and NumPy names."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

FLOATS = ("float32", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
DEVICE_DTYPES = (*FLOATS, *INTEGERS, "bool")


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def item_bytes(dtype: str) -> int:
    return numpy_dtype(dtype).itemsize


def math_dtype(dtype: str) -> str:
    """The type that PyTorch computes in before it rounds the result."""
    return "float32" if dtype in FLOATS else dtype


def category(dtype: str) -> int:
    """Orders bool, integer and floating types, as type promotion does."""
    return 2 if dtype in FLOATS else 1 if dtype in INTEGERS else 0


def promote(first: str, second: str) -> str:
    """`torch.promote_types`."""
    if category(first) != category(second):
        return max(first, second, key=category)
    if first != second and item_bytes(first) == item_bytes(second):
        return "float32" if first in FLOATS else "int16"
    return max(first, second, key=item_bytes)


def extremes(dtype: str) -> tuple[float, float]:
    """The least and the greatest value."""
    if dtype in INTEGERS:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (-np.inf, np.inf) if dtype in FLOATS else (False, True)


def convert(value: float, dtype: str) -> float:
    """A Python number as `dtype` holds it."""
    if dtype in INTEGERS:
        low, high = extremes(dtype)
        return (int(value) - low) % (high - low + 1) + low
    if dtype == "bool":
        return bool(value)
    with np.errstate(over="ignore"):
        return float(np.float32(value).astype(numpy_dtype(dtype)))
