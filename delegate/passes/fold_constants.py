"""Computes at lowering what depends on no input."""

import operator
from typing import Any

import torch
from torch import fx

from vkdelegate.partitioner.blocklist import KEEP_ON_HOST
from vkdelegate.partitioner.records import torch_name
from vkdelegate.partitioner.torch_private import pytree
from vkdelegate.passes.model import Model, example
from vkdelegate.passes.registry import register_pass
from vkdelegate.runtime.file import STORABLE_DTYPES

# A result may outgrow its inputs up to this size. Past it, expanding or unpacking on the device moves fewer bytes.
_SMALL_BYTES = 1 << 18


def _is_pure(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_aten = getattr(node.target, "namespace", None) == "aten" and torch.Tag.nondeterministic_seeded not in tags
    return (is_aten or node.target is operator.getitem) and KEEP_ON_HOST not in node.meta


def _bytes(tensors: Any) -> int | None:
    """None unless all are dense tensors of static shape."""
    leaves = pytree.tree_leaves(tensors)
    if all(
        isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and isinstance(leaf.numel(), int)
        for leaf in leaves
    ):
        return sum(leaf.numel() * leaf.element_size() for leaf in leaves)
    return None


def _is_worth_folding(node: fx.Node) -> bool:
    after, before = _bytes(node.meta.get("val")), _bytes([example(source) for source in node.all_input_nodes])
    results = pytree.tree_leaves(node.meta.get("val"))
    if (
        after is None
        or before is None
        or any(torch_name(each.dtype) not in STORABLE_DTYPES.values() for each in results)
    ):
        return False
    # Folding a transposed weight would store a tied one twice, and the runtime transposes at load anyway.
    is_shared_view = node.target is torch.ops.aten.permute.default and len(node.all_input_nodes[0].users) > 1
    is_quantized = any(
        getattr(example(source), "dtype", None) in (torch.int8, torch.uint8) for source in node.all_input_nodes
    )
    return (after <= _SMALL_BYTES and not is_quantized) or (after <= before and not is_shared_view)


@register_pass("fold_constants")
def fold_constants(model: Model) -> None:
    tuples: dict[fx.Node, Any] = {}

    def value_of(node: fx.Node) -> Any:
        return tuples.get(node, model.constant(node))

    for node in list(model.graph.nodes):
        if (
            not _is_pure(node)
            or any(value_of(source) is None for source in node.all_input_nodes)
            or not _is_worth_folding(node)
        ):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
        # Views are folded as reshapes, since earlier passes drop the copies that made them legal.
        target: Any = torch.reshape if node.target is torch.ops.aten.view.default else node.target
        try:
            result = target(*args, **kwargs)
        except (IndexError, RuntimeError):  # the call will raise it, as eager does
            continue
        if isinstance(result, torch.Tensor):
            node.replace_all_uses_with(model.add_constant(result, node.name))
        else:
            tuples[node] = result
