"""An embedding bag is a lookup and a scatter into the bags. Its other three results serve only the backward pass."""

import functools
import operator
from typing import Any

import torch
from torch import fx

from vkdelegate.passes.model import example, match
from vkdelegate.passes.registry import Rewrite, register_pass

aten = torch.ops.aten
_REDUCTIONS = ("sum", "mean", "amax")


def _bag(node: fx.Node) -> dict[str, Any]:
    is_result = node.target is operator.getitem and node.args[1] == 0
    return (
        match(node.args[0], aten._embedding_bag.default, aten._embedding_bag_forward_only.default) if is_result else {}
    )


@register_pass("expand_embedding_bag")
class ExpandEmbeddingBag(Rewrite):
    def verify(self, node: fx.Node) -> bool:
        bag = _bag(node)
        return bool(bag) and all(
            isinstance(example(bag[name]).numel(), int) and example(bag[name]).numel()
            for name in ("indices", "offsets")
        )

    def rewrite(self, node: fx.Node) -> fx.Node:
        bag, call = _bag(node), functools.partial(self.model.call, node)
        (bags, features), count = example(node).shape, example(bag["indices"]).numel()
        rows = call(aten.embedding.default, bag["weight"], bag["indices"])
        if bag["per_sample_weights"]:
            rows = call(aten.mul.Tensor, rows, call(aten.unsqueeze.default, bag["per_sample_weights"], 1))
        after = call(aten.searchsorted.Tensor, bag["offsets"], call(aten.arange.default, count), right=True)
        # Padding, and whatever lies past the last offset, goes to an extra bag that is then cut off.
        is_padding = call(aten.eq.Scalar, bag["indices"], bag["padding_idx"])
        owner = call(aten.masked_fill.Scalar, call(aten.sub.Tensor, after, 1), is_padding, bags)
        places = call(aten.expand.default, call(aten.unsqueeze.default, owner, 1), [count, features])
        empty = call(aten.zeros.default, [bags + 1, features], dtype=example(node).dtype)
        filled = call(aten.scatter_reduce.two, empty, 0, places, rows, _REDUCTIONS[bag["mode"]], include_self=False)
        return call(aten.slice.Tensor, filled, 0, 0, bags)
