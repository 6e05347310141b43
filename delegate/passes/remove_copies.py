"""In a functional graph, a copy that changes neither shape nor type is its source."""

import torch
from torch import fx

from vkdelegate.passes.model import Model, example, match, same_size
from vkdelegate.passes.registry import Rewrite, register_pass

aten = torch.ops.aten
_COPIES = (
    aten.alias.default,
    aten.clone.default,
    aten.copy.default,
    aten.detach.default,
    aten.lift_fresh_copy.default,
    aten._to_copy.default,
    aten.expand.default,
    aten.view.default,
    aten.reshape.default,
)


class _RemoveCopies(Rewrite):
    def verify(self, node: fx.Node) -> bool:
        if not match(node, *_COPIES):
            return False
        before, after = example(self.rewrite(node)), example(node)
        return (before.dtype, before.layout) == (after.dtype, after.layout) and same_size(before.shape, after.shape)

    def rewrite(self, node: fx.Node) -> fx.Node:
        source = node.args[1 if node.target is aten.copy.default else 0]
        assert isinstance(source, fx.Node)
        return source


@register_pass("remove_copies")
def remove_copies(model: Model) -> None:
    # Export has checked these already, and they would keep their tensors alive on the host.
    for check in model.graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        model.graph.erase_node(check)
    _RemoveCopies(model).run()
