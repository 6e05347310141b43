"""Recognizes weights that are already quantized, as torchao's are: (codes - zero point) * scale.

4-bit codes are packed.
"""

from typing import Any

import torch
from torch import fx

from vkdelegate.operators import dequantize
from vkdelegate.passes.model import Model, example, match
from vkdelegate.passes.quantize import pack_nibbles
from vkdelegate.passes.registry import Rewrite, register_pass

aten = torch.ops.aten


def _widened_constant(model: Model, node: Any) -> torch.Tensor | None:
    return model.constant(match(node, aten._to_copy.default).get("self", node))


def _parts(model: Model, node: fx.Node) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
    """Codes as [rows, groups, group], and the scale and zero point of each group."""
    product = match(node, aten.mul.Tensor)
    shift = match(product.get("self"), aten.sub.Tensor)
    codes, scale = (
        _widened_constant(model, shift.get("self", product.get("self"))),
        model.constant(product.get("other")),
    )
    zero = _widened_constant(model, shift["other"]) if shift else torch.zeros(())
    if (
        codes is None
        or scale is None
        or zero is None
        or codes.dtype != torch.int8
        or codes.dim() not in (2, 3)
        or shift.get("alpha", 1) != 1
    ):
        return None
    if (
        scale.shape != (*codes.shape[:-1], 1)
        or zero.shape not in ((), scale.shape)
        or not example(node).is_floating_point()
        or not codes.numel()
    ):
        return None
    return (
        codes.reshape(len(codes), -1, codes.shape[-1]),
        scale.reshape(len(codes), -1),
        zero.expand_as(scale).reshape(len(codes), -1),
    )


@register_pass("pack_quantized")
class PackQuantized(Rewrite):
    def verify(self, node: fx.Node) -> bool:
        return _parts(self.model, node) is not None

    def rewrite(self, node: fx.Node) -> fx.Node:
        parts, model = _parts(self.model, node), self.model
        assert parts
        codes, scale, zero = parts[0].flatten(1), parts[1], parts[2].float()
        if codes.min() >= -8 and codes.max() <= 7 and codes.shape[1] % 2 == 0:
            codes, zero = pack_nibbles(codes + 8), zero + 8
        offset = model.add_constant(-zero * scale.float(), node.name) if zero.any() else None
        weight = model.call(
            node,
            dequantize,
            model.add_constant(codes, node.name),
            model.add_constant(scale, node.name),
            offset,
            example(node).dtype,
        )
        return model.call(node, aten.reshape.default, weight, list(example(node).shape))
