"""Python float arithmetic on dynamic sizes, as in `x / math.sqrt(length)`, becomes arithmetic on 0-dim tensors."""

import functools
from typing import Any

import torch
from torch import fx

from vkdelegate.passes.model import example, match
from vkdelegate.passes.registry import Rewrite, register_pass

aten = torch.ops.aten
_USERS = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
_AS_TENSOR = {
    **dict(zip(("add", "sub", "mul", "truediv"), _USERS, strict=True)),
    "neg": aten.neg.default,
    "pow": aten.pow.Tensor_Tensor,
    "sym_float": aten.alias.default,
    **dict.fromkeys(("sqrt", "sym_sqrt", "_sym_sqrt"), aten.sqrt.default),
}


def _is_float(value: Any) -> bool:
    return isinstance(value, fx.Node) and isinstance(example(value), torch.SymFloat)


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def _is_convertible(value: Any) -> bool:
    return not _is_float(value) or (_name(value) in _AS_TENSOR and all(map(_is_convertible, value.args)))


@register_pass("tensorize_size_math")
class TensorizeSizeMath(Rewrite):
    def verify(self, node: fx.Node) -> bool:
        other = match(node, *_USERS).get("other")
        return _is_float(other) and _is_convertible(other) and example(node).dtype == torch.float32

    def rewrite(self, node: fx.Node) -> fx.Node:
        call = functools.partial(self.model.call, node)

        def convert(value: Any) -> fx.Node:
            if _is_float(value):
                return call(_AS_TENSOR[_name(value)], *map(convert, value.args))
            return call(aten.scalar_tensor.default, value, dtype=torch.float32)

        assert callable(node.target)
        args = match(node, *_USERS)
        return call(node.target, **args | {"other": convert(args["other"])})
