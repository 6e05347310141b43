"""`as_strided` reads a tensor's memory, whose layout differs on the device. This spells out eager's layout."""

import torch
from torch import fx

from vkdelegate.partitioner.blocklist import KEEP_ON_HOST
from vkdelegate.passes.model import example, match
from vkdelegate.passes.registry import Rewrite, register_pass

aten = torch.ops.aten


def _owner(node: fx.Node) -> fx.Node:
    """The earliest node that has the same memory."""
    memory = example(node).untyped_storage()
    owner = node
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
        if isinstance(example(node), torch.Tensor):
            if example(node).untyped_storage() is not memory:
                break
            owner = node
    return owner


def _memory_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])


@register_pass("anchor_strided_views")
class AnchorStridedViews(Rewrite):
    def verify(self, node: fx.Node) -> bool:
        if not (args := match(node, aten.as_strided.default)):
            return False
        owner = example(_owner(args["self"]))
        if owner.storage_offset() == 0 and owner.permute(_memory_order(owner)).is_contiguous():
            return True
        node.meta[KEEP_ON_HOST] = "it reads the memory around a tensor that is not dense"
        return False

    def rewrite(self, node: fx.Node) -> fx.Node:
        args, call = match(node, aten.as_strided.default), self.model.call
        owner = _owner(args["self"])
        memory = call(
            node, aten.reshape.default, call(node, aten.permute.default, owner, _memory_order(example(owner))), [-1]
        )
        offset = example(args["self"]).storage_offset() if args["storage_offset"] is None else args["storage_offset"]
        return call(node, aten.as_strided.default, memory, args["size"], args["stride"], offset)
