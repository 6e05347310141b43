"""softmax(q @ k * scale + mask) @ v, written out, is scaled dot-product attention."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from vkdelegate.passes.model import example, match, same_size
from vkdelegate.passes.registry import Rewrite, register_pass

aten = torch.ops.aten
_PRODUCTS = (aten.matmul.default, aten.bmm.default)


@dataclass
class _Parts:
    query: fx.Node
    transposed_key: fx.Node
    value: fx.Node
    scale: float
    masking: list[fx.Node]  # the additions and fills between the product and the softmax, last first


def _only_use(node: Any, *operators: Any) -> dict[str, Any]:
    return match(node, *operators) if isinstance(node, fx.Node) and len(node.users) == 1 else {}


def _parts(node: fx.Node) -> _Parts | None:
    softmax = _only_use(node.args[0], aten.softmax.int, aten._softmax.default) if match(node, *_PRODUCTS) else {}
    if not softmax or softmax["dim"] not in (-1, example(node).dim() - 1):
        return None
    scores, scale, masking = softmax["self"], 1.0, []
    while (added := _only_use(scores, aten.add.Tensor)) or _only_use(scores, aten.masked_fill.Scalar):
        if added and (added["alpha"] != 1 or not isinstance(added["other"], fx.Node)):
            return None
        if not added and scores.args[2] != float("-inf"):
            return None
        masking.append(scores)
        scores = scores.args[0]
    while (
        (scaled := _only_use(scores, aten.mul.Tensor, aten.div.Tensor))
        and isinstance(scaled["other"], int | float)
        and scaled["other"]
    ):
        scale *= scaled["other"] if scores.target is aten.mul.Tensor else 1 / scaled["other"]
        scores = scaled["self"]
    if not _only_use(scores, *_PRODUCTS) or not same_size(example(scores).shape, example(softmax["self"]).shape):
        return None
    operands: list[Any] = [*scores.args, node.args[1]]
    result = example(node)
    fits = all(
        example(operand).dim() == result.dim() >= 3
        and same_size(example(operand).shape[:-2], result.shape[:-2])
        and example(operand).dtype == result.dtype
        for operand in [*operands, softmax["self"]]
    )
    return (
        _Parts(operands[0], operands[1], operands[2], scale, masking)
        if fits and isinstance(example(operands[0]).shape[-1], int)
        else None
    )


@register_pass("recognize_attention")
class RecognizeAttention(Rewrite):
    def verify(self, node: fx.Node) -> bool:
        return _parts(node) is not None

    def rewrite(self, node: fx.Node) -> fx.Node:
        parts, call, rank = _parts(node), self.model.call, example(node).dim()
        assert parts
        mask = call(node, aten.zeros.default, [1, 1], dtype=example(node).dtype) if parts.masking else None
        for step in reversed(parts.masking):
            filler = call(node, aten.scalar_tensor.default, float("-inf"), dtype=example(node).dtype)
            mask = (
                call(node, aten.add.Tensor, mask, step.args[1])
                if step.target is aten.add.Tensor
                else call(node, aten.where.self, step.args[1], filler, mask)
            )
        key = call(node, aten.permute.default, parts.transposed_key, [*range(rank - 2), rank - 1, rank - 2])
        return call(
            node, aten.scaled_dot_product_attention.default, parts.query, key, parts.value, mask, scale=parts.scale
        )
