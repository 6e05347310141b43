"""Linear layers that read the same tensor (Q, K and V; gate and up) become one wider product."""

from collections import defaultdict

import torch
from torch import fx

from vkdelegate.passes.model import Model, example, match
from vkdelegate.passes.registry import register_pass

aten = torch.ops.aten
_LINEAR = aten.linear.default


def _is_mergeable(model: Model, node: fx.Node) -> bool:
    args = match(node, _LINEAR)
    return (
        bool(args)
        and model.constant(args["weight"]) is not None
        and example(args["weight"]).dim() == 2
        and len(args["weight"].users) == 1  # a shared weight would be stored twice
        and (
            args["bias"] is None
            or (model.constant(args["bias"]) is not None and example(args["bias"]).shape == example(node).shape[-1:])
        )
    )


def _is_gated(layers: list[fx.Node]) -> bool:
    """activation(first) * second, either way round."""
    if len(layers) != 2 or example(layers[0]).shape[-1] != example(layers[1]).shape[-1]:
        return False
    for gate, other in (layers, layers[::-1]):
        (product, *more) = other.users
        if (
            not more
            and match(product, aten.mul.Tensor)
            and any(gate in factor.all_input_nodes for factor in product.all_input_nodes)
        ):
            return True
    return False


def _merge(model: Model, layers: list[fx.Node]) -> None:
    first, arguments = layers[0], [match(layer, _LINEAR) for layer in layers]
    weights = [model.tensors[args["weight"]] for args in arguments]
    biases = [
        model.tensors[args["bias"]] if args["bias"] else weight.new_zeros(len(weight))
        for args, weight in zip(arguments, weights, strict=True)
    ]
    # A gate's two halves alternate, so that the product's epilogue has both at hand.
    gated = _is_gated(layers)

    def joined(parts: list[torch.Tensor], name: str) -> fx.Node:
        return model.add_constant(
            torch.stack(parts, 1).flatten(0, 1) if gated else torch.cat(parts), f"{first.name}_{name}"
        )

    bias = joined(biases, "bias") if any(args["bias"] for args in arguments) else None
    merged = model.call(first, _LINEAR, arguments[0]["input"], joined(weights, "weight"), bias)
    start = 0
    for position, (layer, weight) in enumerate(zip(layers, weights, strict=True)):
        bounds = (position, 2 * len(weight), 2) if gated else (start, start + len(weight))
        layer.replace_all_uses_with(model.call(layer, aten.slice.Tensor, merged, -1, *bounds))
        start += len(weight)


@register_pass("merge_projections")
def merge_projections(model: Model) -> None:
    siblings: dict[object, list[fx.Node]] = defaultdict(list)
    for node in model.graph.nodes:
        if _is_mergeable(model, node):
            siblings[match(node, _LINEAR)["input"]].append(node)
    for layers in siblings.values():
        if len(layers) > 1:
            _merge(model, layers)
