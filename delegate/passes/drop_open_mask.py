"""Drops an attention mask that is proved to hide nothing."""

from typing import Any

import torch
from torch import fx

from vkdelegate.passes.model import Model, match
from vkdelegate.passes.registry import Rewrite, register_pass

aten = torch.ops.aten
_ATTENTION = aten.scaled_dot_product_attention.default


def _is_open(model: Model, mask: Any) -> bool:
    while view := match(mask, aten.expand.default, aten.slice.Tensor, aten.unsqueeze.default, aten.view.default):
        mask = view["self"]
    tensor = model.constant(mask)
    return tensor is not None and bool(tensor.all() if tensor.dtype == torch.bool else not tensor.any())


@register_pass("drop_open_mask")
class DropOpenMask(Rewrite):
    def verify(self, node: fx.Node) -> bool:
        return _is_open(self.model, match(node, _ATTENTION).get("attn_mask"))

    def rewrite(self, node: fx.Node) -> fx.Node:
        return self.model.call(node, _ATTENTION, **match(node, _ATTENTION) | {"attn_mask": None})
