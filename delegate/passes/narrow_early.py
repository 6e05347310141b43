"""Taking one position of a linear layer's result, as for a language model's last logits, takes it of the input."""

import torch
from torch import fx

from vkdelegate.passes.model import example, match
from vkdelegate.passes.registry import Rewrite, register_pass

aten = torch.ops.aten


@register_pass("narrow_early")
class NarrowEarly(Rewrite):
    def verify(self, node: fx.Node) -> bool:
        args = match(node, aten.select.int, aten.slice.Tensor)
        layer = match(args.get("self"), aten.linear.default)
        if not layer or len(args["self"].users) > 1 or example(layer["weight"]).dim() != 2:
            return False
        rank = example(args["self"]).dim()
        return bool(args["dim"] % rank < rank - 1) and (layer["bias"] is None or example(layer["bias"]).dim() == 1)

    def rewrite(self, node: fx.Node) -> fx.Node:
        args = match(node, aten.select.int, aten.slice.Tensor)
        source, layer = args["self"], match(args["self"], aten.linear.default)
        assert callable(node.target)
        narrowed = self.model.call(node, node.target, *(args | {"self": layer["input"]}).values())
        smaller = self.model.call(node, aten.linear.default, narrowed, layer["weight"], layer["bias"])
        smaller.meta |= {key: value for key, value in source.meta.items() if key != "val"}
        return smaller
