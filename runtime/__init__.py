"""The file format, the operator registry and the Vulkan runtime. Nothing here imports torch."""

from vkdelegate.runtime.numpy_module import NumpyModule, load
from vkdelegate.runtime.registry import get_op_fn, has_op, register_op

__all__ = ["NumpyModule", "get_op_fn", "has_op", "load", "register_op"]
