"""`torch.compile(model, backend="vkdelegate")`, for inference.

Dynamo passes weights as inputs on every call. They are lowered as constants, and lowered again when they change.
"""

import ctypes
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from vkdelegate.lowering import lower
from vkdelegate.module import Module
from vkdelegate.partitioner.torch_private import is_module_state, tensor_version
from vkdelegate.retrace import WEIGHT_PREFIX, dynamic_axes, retrace
from vkdelegate.runtime.schema import Partition
from vkdelegate.shaders.errors import Error

_SAMPLES = 4


class _Snapshot:
    """Tells whether weights have changed, cheaply enough to ask on every call.

    Version counters see in-place operators, and addresses see a replaced tensor. Writes through `.data` move neither,
    so a few bytes of each weight are compared too.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._versioned = [not weight.is_inference() for weight in weights]
        self._marks = self._mark(weights)
        addresses = [
            weight.data_ptr() + position * weight.element_size() + byte
            for weight in weights
            if weight.numel() and weight.is_cpu
            for last in [sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))]
            for position in {last * part // (_SAMPLES - 1) for part in range(_SAMPLES)}
            for byte in range(weight.element_size())
        ]
        # One gather over all of them. It is only read while the addresses are unchanged, and so alive.
        start = min(addresses, default=0)
        self._offsets = np.array(addresses, np.int64) - start
        span = (ctypes.c_char * (max(addresses) - start + 1)).from_address(start) if addresses else b""
        self._memory = np.frombuffer(memoryview(span), np.uint8)
        self._sampled = self._memory.take(self._offsets).tobytes()

    def _mark(self, weights: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
        return list(map(torch.Tensor.data_ptr, weights)), list(
            map(tensor_version, itertools.compress(weights, self._versioned))
        )

    def holds(self, weights: Sequence[torch.Tensor]) -> bool:
        return self._mark(weights) == self._marks and self._memory.take(self._offsets).tobytes() == self._sampled


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise Error("The vkdelegate backend is for inference and computes no gradients. Train with another backend.")


_refuse_gradient: Callable[..., torch.Tensor] = _NoGradient.apply


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda inputs: [inputs[at] for at in positions]


class _Compiled:
    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> None:
        self._graph, self._device, self._options = graph, options.pop("device", None), options
        self._examples = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
        # A weight that the graph writes to is passed like an input, so that the write reaches the model.
        self._treat_as_weights(
            [at for at, given in enumerate(inputs) if is_module_state(given) and not tensor_version(self._examples[at])]
        )
        results = fx.node.map_arg(graph.graph.output_node().args[0], lambda node: node.meta.get("example_value"))
        self._needs_gradient = (
            [getattr(result, "requires_grad", False) for result in results] if isinstance(results, Sequence) else []
        )

    def _treat_as_weights(self, positions: list[int]) -> None:
        self._positions, self._weights = positions, _picker(positions)
        self._others = _picker([at for at in range(len(self._examples)) if at not in positions])
        # Dynamo reuses a graph for every instance of a module, so each set of weights has its own entry.
        self._loaded: dict[int, tuple[_Snapshot, Module]] = {}

    def _load(self, inputs: Sequence[Any]) -> Module:
        weights = self._weights(inputs)
        examples = [
            given.detach().clone() if isinstance(given, torch.Tensor) else given for given in self._others(inputs)
        ]
        dynamic = list(map(dynamic_axes, self._others(self._examples)))
        program = lower(
            retrace(self._graph, dict(zip(self._positions, weights, strict=True)), examples, dynamic), **self._options
        )
        record = program.saved.record
        updated = {
            state
            for holder in (record, *record.steps)
            if holder is record or isinstance(holder, Partition)
            for state, _ in holder.updates
        }
        if hidden := {
            int(record.weights[state].removeprefix(WEIGHT_PREFIX)) for state in updated & record.weights.keys()
        }:
            # Batch norm in training mode writes to its statistics without moving their version.
            self._treat_as_weights([at for at in self._positions if at not in hidden])
            return self._load(inputs)
        module, key = program.module(self._device), id(weights[0]) if weights else 0
        if weights and key not in self._loaded:
            weakref.finalize(weights[0], self._loaded.pop, key, None)
        self._loaded[key] = _Snapshot(weights), module
        return module

    def __call__(self, *inputs: Any) -> Any:
        weights = self._weights(inputs)
        snapshot, module = self._loaded.get(id(weights[0]) if weights else 0, (None, None))
        if not (snapshot and module and snapshot.holds(weights)):
            module = self._load(inputs)
        results = module.session(self._others(inputs), {})
        if any(self._needs_gradient):
            source = next(given for given in inputs if getattr(given, "requires_grad", False))
            return [
                _refuse_gradient(result, source) if needs else result
                for result, needs in zip(results, self._needs_gradient, strict=True)
            ]
        return results


def backend(
    graph: fx.GraphModule, inputs: Sequence[Any], *, options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `lower`, and `device`."""
    if mode not in (None, "default"):
        raise Error(
            f"The vkdelegate backend has no mode {mode!r}. Pass options, such as options={{'precision': 'fp16'}}."
        )
    return _Compiled(graph, inputs, dict(options or {}))
