"""Computes repeated work once. Every layer of a transformer rebuilds the same masks and positions."""

from typing import Any

import torch
from torch import fx

from vkdelegate.partitioner.blocklist import KEEP_ON_HOST
from vkdelegate.passes.model import Model
from vkdelegate.passes.registry import register_pass

_SMALL_ELEMENTS = 1 << 16


def _is_repeatable(node: fx.Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return getattr(node.target, "namespace", "aten") == "aten" and not is_random and KEEP_ON_HOST not in node.meta


def _contents(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (
        tensor.dtype,
        tensor.shape,
        tensor.resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes(),
    )


@register_pass("merge_duplicates")
def merge_duplicates(model: Model) -> None:
    seen: dict[Any, fx.Node] = {}
    for node in list(model.graph.nodes):
        key: tuple[Any, ...]
        if (
            (tensor := model.constant(node)) is not None
            and 0 < tensor.numel() <= _SMALL_ELEMENTS
            and "weight_name" not in node.meta
        ):
            key = _contents(tensor.clone(memory_format=torch.contiguous_format))
        elif node.op == "call_function" and node.users and _is_repeatable(node):
            key = (node.target, repr((node.args, node.kwargs)))  # repr tells 1 from 1.0, and names each node
        else:
            continue
        if seen.setdefault(key, node) is not node:
            node.replace_all_uses_with(seen[key])
