"""Calls an operator with arguments as ExecuTorch's formats store them, which lose some of their types."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor import get_scalar_type

from vkdelegate.executorch.backend import to_aten
from vkdelegate.partitioner.torch_private import schema_of

_PLACEMENT = ("layout", "device", "pin_memory", "memory_format")


def _typed(value: Any, argument: Any) -> Any:
    kind = str(argument.real_type)
    if value is None or isinstance(value, torch.Tensor | torch.SymInt):
        return value
    if "ScalarType" in kind:
        return get_scalar_type(ScalarType(value))
    # The Vulkan format keeps one entry for 1 and 1.0.
    return int(value) if isinstance(value, float) and "int" in kind.lower() else value


def call(operator: Any, given: Mapping[str, Any], dtypes: Sequence[torch.dtype | None]) -> list[Any]:
    """`dtypes` are those of the results, which stand in for the `dtype` argument that the formats drop."""
    schema = {argument.name: argument for argument in schema_of(operator).arguments}
    named = {
        name: _typed(value, schema[name]) for name, value in given.items() if name in schema and name not in _PLACEMENT
    }
    if "dtype" in schema and named.get("dtype") is None:
        named["dtype"] = dtypes[0]
    positional = [named.pop(name) for name, argument in schema.items() if not argument.kwarg_only and name in named]
    operator, named = to_aten(operator, named)
    result = operator(*positional, **named)
    results = list(result) if isinstance(result, tuple | list) else [result]
    return [
        each.to(dtype) if dtype and isinstance(each, torch.Tensor) and each.dtype != dtype else each
        for each, dtype in zip(results, dtypes, strict=False)
    ]


def tensor_from(data: Any, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    count = torch.Size(shape).numel()
    return (
        torch.frombuffer(bytearray(data), dtype=dtype, count=count).view(list(shape))
        if count
        else torch.empty(list(shape), dtype=dtype)
    )
