"""Run `torch.export` programs on any Vulkan GPU.

Names load on first use, so that `vkdelegate.runtime` works without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from vkdelegate.shaders.errors import DeviceError, Error, FileError, InputError, UnsupportedError

if TYPE_CHECKING:
    from vkdelegate.lowering import lower
    from vkdelegate.module import Module
    from vkdelegate.profiling import profile
    from vkdelegate.program import Program, load
    from vkdelegate.runtime.registry import get_op_fn, has_op, register_op
    from vkdelegate.tuning import tune
    from vkdelegate.verification import verify

_HOMES = {
    "Module": "module",
    "Program": "program",
    "get_op_fn": "runtime.registry",
    "has_op": "runtime.registry",
    "load": "program",
    "lower": "lowering",
    "profile": "profiling",
    "register_op": "runtime.registry",
    "tune": "tuning",
    "verify": "verification",
}
__all__ = [
    "DeviceError",
    "Error",
    "FileError",
    "InputError",
    "Module",
    "Program",
    "UnsupportedError",
    "get_op_fn",
    "has_op",
    "load",
    "lower",
    "profile",
    "register_op",
    "tune",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
