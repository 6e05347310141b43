"""x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps) is one row program."""

from typing import Any

import torch
from torch import fx

from vkdelegate.passes.model import example, match, same_size
from vkdelegate.passes.registry import Rewrite, register_pass

aten = torch.ops.aten


def _parts(node: fx.Node) -> tuple[fx.Node, float] | None:
    for value, scale in (node.args, node.args[::-1]) if match(node, aten.mul.Tensor) else ():
        shifted = match(match(scale, aten.rsqrt.default).get("self"), aten.add.Tensor, aten.add.Scalar)
        mean = match(shifted.get("self"), aten.mean.dim)
        power, product = (match(mean.get("self"), operator) for operator in (aten.pow.Tensor_Scalar, aten.mul.Tensor))
        is_square = (power.get("self") is value and power["exponent"] == 2) or product.get(
            "self"
        ) is value is product.get("other")
        if is_square and isinstance(value, fx.Node) and isinstance(shifted["other"], float) and shifted["alpha"] == 1:
            tensor: Any = example(value)
            over_last = tensor.dim() > 0 and list(mean["dim"] or ()) in ([-1], [tensor.dim() - 1])
            if (
                over_last
                and mean["keepdim"]
                and tensor.dtype == example(node).dtype == torch.float32
                and isinstance(tensor.shape[-1], int)
            ):
                return value, shifted["other"]
    return None


@register_pass("recognize_rms_norm")
class RecognizeRmsNorm(Rewrite):
    def verify(self, node: fx.Node) -> bool:
        return _parts(node) is not None

    def rewrite(self, node: fx.Node) -> fx.Node:
        parts = _parts(node)
        assert parts
        value, epsilon = parts
        return self.model.call(node, aten.rms_norm.default, value, [example(value).shape[-1]], None, epsilon)


def _weighted(node: fx.Node) -> tuple[dict[str, Any], fx.Node] | None:
    for normal, weight in (node.args, node.args[::-1]) if match(node, aten.mul.Tensor) else ():
        norm: Any = match(normal, aten.rms_norm.default)
        if norm and norm["weight"] is None and isinstance(weight, fx.Node):
            fits = same_size(list(example(weight).shape), list(norm["normalized_shape"]))
            return (norm, weight) if fits and example(weight).dtype == example(normal).dtype else None
    return None


@register_pass("absorb_rms_weight")
class AbsorbRmsWeight(Rewrite):
    def verify(self, node: fx.Node) -> bool:
        return _weighted(node) is not None

    def rewrite(self, node: fx.Node) -> fx.Node:
        found = _weighted(node)
        assert found
        norm, weight = found
        return self.model.call(node, aten.rms_norm.default, *(norm | {"weight": weight}).values())
