"""Positions that nothing reads are not computed: taking some of a layer's result takes them of its inputs.

A classifier's first token, or a language model's last, then goes alone through all that follows the last attention.
"""

from typing import Any

import torch
from torch import fx

from vkdelegate.passes.model import Model, example, match, same_size
from vkdelegate.passes.registry import register_pass

aten = torch.ops.aten
_PICKS = (aten.select.int, aten.slice.Tensor)


def _shared_pick(node: fx.Node) -> tuple[fx.Node, dict[str, Any]] | None:
    """The first user and its arguments, if all users take the same positions. `dim` counts from the end."""
    picks = [(user, match(user, *_PICKS)) for user in sorted(node.users)]
    if not picks or any(args.get("self") is not node for _, args in picks):
        return None
    for _, args in picks:
        args["dim"] = args["dim"] % example(node).dim() - example(node).dim()
    return picks[0] if all(args == picks[0][1] for _, args in picks) else None


def _by_position(node: fx.Node, dim: int) -> list[fx.Node]:
    """The operands that have the axis `dim`, if each position along it is computed by itself."""
    if layer := match(node, aten.linear.default):
        is_plain = example(layer["weight"]).dim() == 2 and (layer["bias"] is None or example(layer["bias"]).dim() == 1)
        return [layer["input"]] if is_plain and layer["input"] is not layer["weight"] else []
    if norm := match(node, aten.layer_norm.default, aten.rms_norm.default):
        return [norm["input"]] if -dim > len(norm["normalized_shape"]) else []
    tags = getattr(node.target, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    if match(node, node.target if is_pointwise else aten._to_copy.default) and not node.kwargs.get("memory_format"):
        operands = [source for source in node.all_input_nodes if isinstance(example(source), torch.Tensor)]
        return [source for source in operands if example(source).dim() >= -dim]
    return []


def _narrow(model: Model, node: fx.Node, pick: fx.Node, args: dict[str, Any], operands: list[fx.Node]) -> None:
    assert callable(pick.target) and callable(node.target)
    dim, narrowed = args["dim"], {}
    for source in operands:
        if not same_size(example(source).shape[dim], 1) or same_size(example(node).shape[dim], 1):
            narrowed[source] = model.call(pick, pick.target, *(args | {"self": source}).values())
        elif pick.target is aten.select.int:  # it broadcasts
            narrowed[source] = model.call(pick, pick.target, source, dim, 0)
    given, named = fx.node.map_arg((node.args, node.kwargs), lambda source: narrowed.get(source, source))
    smaller = model.call(pick, node.target, *given, **named)
    smaller.meta |= {key: value for key, value in node.meta.items() if key != "val"}
    for user in list(node.users):
        user.replace_all_uses_with(smaller)
        model.graph.erase_node(user)
    model.graph.erase_node(node)


@register_pass("narrow_early")
def narrow_early(model: Model) -> None:
    for node in reversed(list(model.graph.nodes)):
        if (
            (shared := _shared_pick(node))
            and shared[1]["dim"] < -1
            and (operands := _by_position(node, shared[1]["dim"]))
        ):
            _narrow(model, node, *shared, operands)
