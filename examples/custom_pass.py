"""A pass of your own: replace exact GELU by its tanh approximation."""

import torch
from torch import fx

import vkdelegate
from vkdelegate.passes import Rewrite, match, register_pass

GELU = torch.ops.aten.gelu.default


@register_pass("approximate_gelu")
class ApproximateGelu(Rewrite):
    def verify(self, node: fx.Node) -> bool:
        return match(node, GELU).get("approximate") == "none"

    def rewrite(self, node: fx.Node) -> fx.Node:
        return self.model.call(node, GELU, match(node, GELU)["self"], approximate="tanh")


x = torch.linspace(-3, 3, 100)
run = vkdelegate.lower(torch.export.export(torch.nn.GELU(), (x,)), passes_before=["approximate_gelu"]).module()
torch.testing.assert_close(run(x), torch.nn.functional.gelu(x, approximate="tanh"))
print(f"The result moved by {(run(x) - torch.nn.functional.gelu(x)).abs().max():.1e}")
