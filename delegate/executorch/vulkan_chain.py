"""Replays the operator chain that ExecuTorch's own Vulkan backend serializes, as PyTorch calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from executorch.backends.vulkan import custom_ops_lib
from executorch.backends.vulkan.serialization import vulkan_graph_schema as schema
from executorch.backends.vulkan.serialization.vulkan_graph_serialize import (
    extract_vk_flatbuffer,
    flatbuffer_to_vk_graph,
)

from vkdelegate.executorch.calls import call, tensor_from
from vkdelegate.interpreter import find_operator
from vkdelegate.partitioner.torch_private import OpOverload, schema_of
from vkdelegate.shaders.errors import Error, UnsupportedError


def _convolution_with_clamp(*args: Any) -> torch.Tensor:
    *convolution, low, high = args
    image, weight, bias, *windows, transposed, output_padding, groups = convolution
    stride, padding, dilation, output_padding = ([int(step) for step in each] for each in (*windows, output_padding))
    result = torch.convolution(image, weight, bias, stride, padding, dilation, transposed, output_padding, int(groups))
    return result.clamp(low, None if high > torch.finfo(result.dtype).max else high)


# The fused float operators. ExecuTorch defines most of them in plain PyTorch, where our passes find the patterns again.
_FUSED: dict[str, Callable[..., Any]] = {
    "prepack": lambda tensor: tensor,
    "conv_with_clamp": _convolution_with_clamp,
    "select_as_symint": lambda tensor, dim, index: tensor.select(dim, index).item(),
    **{
        name: getattr(custom_ops_lib, f"{name}_impl")
        for name in (
            "apply_rotary_emb",
            "apply_rotary_emb_hf",
            "apply_rotary_emb_interleaved",
            "grid_priors",
            "rms_norm",
            "sdpa",
        )
    },
}


def _stored_dtype(kind: Any) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, schema.VkDataType(kind).name.lower())
    return dtype


def _find(name: str) -> Any:
    namespace, _, rest = name.partition(".")
    if namespace == "et_vk" and (fused := _FUSED.get(rest.partition(".")[0])):
        return fused
    try:
        if namespace in ("aten", "dim_order_ops") or name.count(".") < 2:
            return find_operator(("python.", "aten.", "")[name.count(".")] + name)
    except Error:
        pass
    raise UnsupportedError(f"The file's Vulkan delegate uses {name}, which vkdelegate cannot translate.")


class VulkanChain:
    def __init__(self, blob: bytes, named_data: Mapping[str, bytes]) -> None:
        self._graph = flatbuffer_to_vk_graph(extract_vk_flatbuffer(blob))
        self._entries = [entry.value for entry in self._graph.values]
        self.input_count = len(self._graph.input_ids)
        self._operators = [_find(step.name) for step in self._graph.chain]
        tensors = {number: entry for number, entry in enumerate(self._entries) if isinstance(entry, schema.VkTensor)}
        half, single = schema.VkDataType.FLOAT16, schema.VkDataType.FLOAT32
        self.is_fp16 = any((entry.datatype, entry.staging_datatype) == (half, single) for entry in tensors.values())
        self.weights: dict[int, torch.Tensor] = {}
        for number, entry in tensors.items():
            if entry.constant_id >= 0:
                data = named_data[self._graph.constants[entry.constant_id].named_key] if 0 not in entry.dims else b""
                self.weights[number] = tensor_from(data, entry.dims, _stored_dtype(entry.datatype)).to(
                    self._dtype(number)
                )

    def _dtype(self, number: int) -> Any:
        """The type before ExecuTorch narrowed it for its shaders."""
        entry = self._entries[number]
        dtype = _stored_dtype(entry.datatype) if isinstance(entry, schema.VkTensor) else None
        return (
            torch.int64 if dtype is torch.int32 else torch.float32 if dtype is torch.float16 and self.is_fp16 else dtype
        )

    def __call__(self, weights: Mapping[int, torch.Tensor], inputs: Sequence[Any]) -> list[Any]:
        values = {**weights, **dict(zip(self._graph.input_ids, inputs, strict=True))}

        def read(number: int) -> Any:
            entry = self._entries[number]
            if isinstance(entry, schema.VkTensor | schema.SymInt):
                return values[number]
            return (
                [read(item) for item in entry.items]
                if isinstance(entry, schema.ValueList)
                else next(iter(vars(entry).values()), None)
            )

        for step, operator in zip(self._graph.chain, self._operators, strict=True):
            *arguments, target = step.args
            targets = self._entries[target].items if isinstance(self._entries[target], schema.ValueList) else [target]
            if isinstance(operator, OpOverload):
                named = {
                    argument.name: read(number)
                    for argument, number in zip(schema_of(operator).arguments, arguments, strict=True)
                }
                results = call(operator, named, [self._dtype(number) for number in targets])
            else:
                results = operator(*map(read, arguments))
            values.update(zip(targets, results if isinstance(results, tuple | list) else [results], strict=True))
        return [values[number] for number in self._graph.output_ids]
