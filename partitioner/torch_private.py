"""Everything that this package takes from PyTorch's private modules."""

from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

__all__ = [
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "ShapeEnv",
    "detect_fake_mode",
    "get_decompositions",
    "pytree",
    "schema_of",
    "symbolic",
]


def schema_of(operator: Any) -> Any:
    return operator._schema


def symbolic(value: torch.SymInt | torch.SymBool) -> Any:
    """The SymPy expression."""
    return value.node.expr
