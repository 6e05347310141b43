"""The caller's side of a session."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vkdelegate.runtime.containers import Containers
from vkdelegate.runtime.graph.dtypes import Array
from vkdelegate.runtime.schema import Node
from vkdelegate.runtime.signature import Given
from vkdelegate.shaders.errors import Error, InputError

Values = dict[int, Any]
Step = Callable[[Values, Mapping[str, int]], None]


class Host(Containers):
    """The kind of tensor that callers use, and what can run beside the device. This one has only NumPy."""

    def describe(self, name: str, given: Any) -> Given:
        if not isinstance(given, np.ndarray):
            raise InputError(f"Input {name} must be a NumPy array, but it is a {type(given).__name__}.")
        return _dtype_names.get(given.dtype) or _dtype_names.setdefault(given.dtype, given.dtype.name), given.shape

    def to_array(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def from_array(self, array: Array) -> Any:
        return array

    def clone(self, tensor: Any) -> Any:
        return tensor.copy()

    def overwrite(self, tensor: Any, contents: Any) -> None:
        if not tensor.flags.writeable:
            raise InputError("The program writes to an input, and that array is read-only.")
        tensor[...] = contents

    def step(self, node: Node) -> Step:
        raise Error(
            f"{node.operator} needs PyTorch ({node.reason or 'it cannot run on this device'}). Use vkdelegate.load."
        )


_dtype_names: dict[np.dtype[Any], str] = {}  # NumPy takes microseconds to make a dtype's name
