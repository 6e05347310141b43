"""Folds an inference batch norm into the convolution or linear layer before it."""

import operator
from typing import Any

import torch
from torch import fx

from vkdelegate.passes.model import example, match
from vkdelegate.passes.registry import Rewrite, register_pass

aten = torch.ops.aten
_LAYERS = (
    aten.linear.default,
    aten.convolution.default,
    *(overload for packet in (aten.conv1d, aten.conv2d, aten.conv3d) for overload in (packet.default, packet.padding)),
)


def _parts(node: fx.Node) -> tuple[dict[str, Any], dict[str, Any]]:
    is_result = node.target is operator.getitem and node.args[1] == 0
    norm = match(node.args[0], aten._native_batch_norm_legit_no_training.default) if is_result else {}
    return norm, match(norm.get("input"), *_LAYERS)


@register_pass("fold_batch_norm")
class FoldBatchNorm(Rewrite):
    def verify(self, node: fx.Node) -> bool:
        norm, layer = _parts(node)
        if not layer or layer.get("transposed") or len(norm["input"].users) > 1:
            return False
        parameters = [
            layer["weight"],
            layer["bias"],
            *(norm[name] for name in ("weight", "bias", "running_mean", "running_var")),
        ]
        return (
            all(parameter is None or self.model.constant(parameter) is not None for parameter in parameters)
            and example(node).dim() == example(layer["weight"]).dim()  # so that the layer's outputs are the channels
            and example(node).dtype == torch.float32
        )

    def rewrite(self, node: fx.Node) -> fx.Node:
        (norm, layer), model = _parts(node), self.model

        def value(parameter: fx.Node | None, default: float = 0.0) -> torch.Tensor:
            tensor = model.constant(parameter)
            return torch.tensor(default) if tensor is None else tensor

        scale = value(norm["weight"], 1.0) * torch.rsqrt(value(norm["running_var"]) + norm["eps"])
        weight = value(layer["weight"])
        layer["weight"] = model.add_constant(weight * scale.view(-1, *[1] * (weight.dim() - 1)), layer["weight"].name)
        layer["bias"] = model.add_constant(
            (value(layer["bias"]) - value(norm["running_mean"])) * scale + value(norm["bias"]), node.name
        )
        return model.call(norm["input"], norm["input"].target, *layer.values())
