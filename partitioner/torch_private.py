"""Everything that this package takes from PyTorch's private modules."""

import contextlib
import copy
import itertools
import math
import operator
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens as without_effect_tokens
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

__all__ = [
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "ShapeEnv",
    "detect_fake_mode",
    "enable_python_dispatcher",
    "get_decompositions",
    "input_guards",
    "pytree",
    "schema_of",
    "symbolic",
    "with_graph",
    "without_effect_tokens",
]


def schema_of(operator: Any) -> Any:
    return operator._schema


def symbolic(value: torch.SymInt | torch.SymBool) -> Any:
    """The SymPy expression."""
    return value.node.expr


def input_guards(exported: ExportedProgram) -> list[torch.SymBool]:
    """What export assumed about the input sizes beyond their ranges. It keeps them as Python text, for `module()`."""
    user_inputs = [spec.kind is InputKind.USER_INPUT for spec in exported.graph_signature.input_specs]
    examples = [
        node.meta.get("val") for node in itertools.compress(exported.graph.find_nodes(op="placeholder"), user_inputs)
    ]
    args, kwargs = pytree.tree_unflatten(examples, exported.call_spec.in_spec)
    names = getattr(exported.module_call_graph[0].signature, "forward_arg_names", None) or ()
    named = {"args": args, "kwargs": kwargs, **dict(zip(names, args, strict=False)), **kwargs}
    guards = []
    for code in getattr(exported, "_guards_code", ()):
        with contextlib.suppress(LookupError, NameError, AttributeError, TypeError):
            guards.append(
                eval(code, {"L": named, "torch": torch, "math": math, "min": torch.sym_min, "max": torch.sym_max})
            )
    return [guard for guard in guards if isinstance(guard, torch.SymBool)]


def with_graph(exported: ExportedProgram, graph: fx.Graph, constants: dict[str, Any]) -> ExportedProgram:
    """A shallow copy that has another graph and other constants."""
    changed = copy.copy(exported)
    changed._graph_module, changed._constants = fx.GraphModule(exported.graph_module, graph), constants
    changed._graph_module.meta = dict(exported.graph_module.meta)
    return changed


tensor_version = operator.attrgetter("_version")


def is_module_state(given: object) -> bool:
    """Whether an input of a Dynamo graph is a parameter or a buffer."""
    return isinstance(given, torch.nn.Parameter) or getattr(given, "_dynamo_static_input_type", None) is not None
