"""Replays the `.vkd` image that this package's backend put in a `.pte`, as PyTorch calls."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vkdelegate import tensors
from vkdelegate.interpreter import host_step, reader
from vkdelegate.runtime import file
from vkdelegate.runtime.schema import Items, Partition, Ref, SizeArgument


class OwnDelegate:
    def __init__(self, blob: bytes) -> None:
        saved = file.parse(memoryview(blob), "A delegate in the file")
        self._record = record = saved.record
        self.is_fp16, self.input_count = record.precision == "fp16", len(record.inputs)
        self.weights = {
            value: tensors.from_array(saved.weights[name].copy()).to(getattr(torch, str(record.values[value].dtype)))
            for value, name in record.weights.items()
        }
        self._steps = [
            host_step(node) for step in record.steps for node in (step.nodes if isinstance(step, Partition) else [step])
        ]

    def __call__(self, weights: Mapping[int, torch.Tensor], inputs: Sequence[Any]) -> list[Any]:
        values, symbols = dict[int, Any](weights), dict[str, int]()
        for argument, given in zip(self._record.inputs, inputs, strict=True):
            if isinstance(argument, Ref):
                values[argument.id] = given
                symbols |= {
                    size: actual
                    for size, actual in zip(self._record.values[argument.id].shape or (), given.shape, strict=True)
                    if isinstance(size, str)
                }
            elif isinstance(argument, SizeArgument) and isinstance(argument.size, str):
                symbols[argument.size] = given
        for step in self._steps:
            step(values, symbols)
        return list(reader(Items(self._record.outputs))(values, symbols))
