"""Operator names to builders. It is the only list of what can be delegated."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from vkdelegate.runtime.graph.compute_graph import ComputeGraph
from vkdelegate.runtime.graph.index import Shape
from vkdelegate.runtime.graph.values import Value
from vkdelegate.shaders.errors import Error, UnsupportedError


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str


class Args:
    """A node's arguments, as attributes with the names in the operator's schema.

    Tensors are Values, symbolic integers are sizes, and dtypes are names. `results` has the types that PyTorch gave
    the node's results.
    """

    def __init__(self, named: Mapping[str, Any], results: Sequence[TensorType]) -> None:
        self.named, self.results = named, results

    @property
    def result(self) -> TensorType:
        return self.results[0]

    def __getattr__(self, name: str) -> Any:
        if name not in self.named:
            raise UnsupportedError(f"the argument {name!r} is missing")
        return self.named[name]

    def get(self, name: str, default: Any = None) -> Any:
        """For arguments that are optional, or that only some overloads have."""
        value = self.named.get(name)
        return default if value is None else value


Builder: TypeAlias = Callable[[ComputeGraph, Args], Value | Sequence[Value]]
_builders: dict[str, Builder] = {}


def register_op(*operators: object) -> Callable[[Builder], Builder]:
    """Register a builder for overloads, given as `torch.ops.aten.add.Tensor` or `"aten.add.Tensor"`."""

    def register(builder: Builder) -> Builder:
        for name in map(str, operators):
            if name.count(".") != 2:
                raise Error(f"{name!r} does not name an overload. Write it as namespace.name.overload.")
            if has_op(name):
                raise Error(f"{name} already has a builder.")
            _builders[name] = builder
        return builder

    return register


def register_aten(overloads: str) -> Callable[[Builder], Builder]:
    """For aten overloads, separated by spaces. A bare name means its default overload."""
    return register_op(*(f"aten.{name}" if "." in name else f"aten.{name}.default" for name in overloads.split()))


def operators() -> Mapping[str, Builder]:
    # The built-in builders import this module, so they load on first use.
    importlib.import_module("vkdelegate.runtime.ops")
    return _builders


def has_op(operator: object) -> bool:
    return str(operator) in operators()


def get_op_fn(operator: object) -> Builder:
    if not has_op(operator):
        raise UnsupportedError(f"no builder is registered for {operator}")
    return _builders[str(operator)]
