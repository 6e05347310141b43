"""Attention over key and value heads that are repeated for a group of queries reads them where they are."""

from typing import Any

import torch
from torch import fx

from vkdelegate.passes.model import example, match, same_size
from vkdelegate.passes.registry import Rewrite, register_pass

aten = torch.ops.aten
_ATTENTION = aten.scaled_dot_product_attention.default


def _before_repeating(node: fx.Node) -> Any:
    """x, if `node` is x[:, :, None].expand(...).reshape(...)."""
    merged = match(node, aten.view.default, aten._unsafe_view.default, aten.reshape.default)
    widened = match(match(merged.get("self"), aten.expand.default).get("self"), aten.unsqueeze.default)
    if not widened or widened["dim"] != 2 or example(widened["self"]).dim() != 4:
        return None
    batch, heads, *rest = example(widened["self"]).shape
    group = example(merged["self"]).shape[-3]
    fits = same_size(list(example(merged["self"]).shape), [batch, heads, group, *rest])
    return widened["self"] if fits and same_size(list(example(node).shape), [batch, heads * group, *rest]) else None


@register_pass("group_heads")
class GroupHeads(Rewrite):
    def verify(self, node: fx.Node) -> bool:
        args = match(node, _ATTENTION)
        return bool(args and _before_repeating(args["key"]) and _before_repeating(args["value"]))

    def rewrite(self, node: fx.Node) -> fx.Node:
        args = match(node, _ATTENTION)
        args |= {"key": _before_repeating(args["key"]), "value": _before_repeating(args["value"]), "enable_gqa": True}
        return self.model.call(node, _ATTENTION, **args)
