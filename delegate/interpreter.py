"""Runs operator records in PyTorch: the fallback for whatever is not delegated."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from vkdelegate import operators  # noqa: F401  (registers them)
from vkdelegate.partitioner.torch_private import OpOverload, schema_of
from vkdelegate.runtime.host import Step, Values
from vkdelegate.runtime.schema import FORMULAS, Argument, Items, Named, Node, Ref, SizeArgument, Subgraph, decode_size
from vkdelegate.shaders.errors import Error, InputError

Reader = Callable[[Values, Mapping[str, int]], Any]

# A program file names the operators to call, so it gets none that reach files, processes or unchecked memory.
_REFUSED_NAMESPACES = [
    "_c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
    "c10d",
    "c10d_functional",
    "debugprims",
    "export",
    "fsdp",
    "inductor",
    "inductor_prims",
    "prim",
    "profiler",
    "static_runtime",
    "symm_mem",
]
_REFUSED_WORDS = (
    "from_file",
    "save",
    "print",
    "warn",
    "_unsafe",
    "_reshape_alias",
    "_nested",
    "_cudnn",
    "_test",
    "set_",
    "set.",
)
_CHECKS = ("_assert", "sym_constrain_range")
_CHECKED_INSTEAD = {
    # Results come from the device in another layout than eager's, where a view may be impossible.
    "aten.view.default": lambda self, size: self.reshape(size),
    "aten._unsafe_view.default": lambda self, size: self.reshape(size),
    "aten._unsafe_index.Tensor": torch.ops.aten.index.Tensor,
    "aten._unsafe_index_put.default": torch.ops.aten.index_put.default,
}
_PYTHON_FUNCTIONS = {
    **{
        name: getattr(operator, name)
        for name in [
            "add",
            "sub",
            "mul",
            "truediv",
            "floordiv",
            "mod",
            "pow",
            "neg",
            "pos",
            "abs",
            "eq",
            "ne",
            "lt",
            "le",
            "gt",
            "ge",
            "and_",
            "or_",
            "not_",
        ]
    },
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt", "log2")},
    **{
        name: getattr(torch, name)
        for name in ("sym_float", "sym_int", "sym_ite", "sym_max", "sym_min", "sym_not", "sym_sum")
    },
    "sym_sqrt": math.sqrt,
    "_sym_sqrt": math.sqrt,
    "round": round,
}
# These also work on PyTorch's symbolic integers, for when the interpreter is traced.
_SIZE_OPERATIONS = FORMULAS | {"//": operator.floordiv, "min": torch.sym_min, "max": torch.sym_max}


def _cond(predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(condition: Any, body: Any, carried: Any, extra: Any) -> Any:
    while condition(*carried, *extra)[0]:
        carried = body(*carried, *extra)
    return carried


def _map(body: Any, mapped: Any, extra: Any) -> Any:
    return [
        torch.stack(parts) for parts in zip(*(body(*row, *extra) for row in zip(*mapped, strict=True)), strict=True)
    ]


_HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "map_impl": _map,
    "auto_functionalized": lambda *args, **kwargs: torch.ops.higher_order.auto_functionalized(*args, **kwargs),
    "auto_functionalized_v2": lambda *args, **kwargs: torch.ops.higher_order.auto_functionalized_v2(*args, **kwargs),
}


def find_operator(name: str) -> Any:
    namespace, _, rest = name.partition(".")
    known = {"python": _PYTHON_FUNCTIONS, "higher_order": _HIGHER_ORDER}.get(namespace, {})
    if found := known.get(rest) or _CHECKED_INSTEAD.get(name):
        return found
    if known or namespace in _REFUSED_NAMESPACES or (namespace == "aten" and rest.startswith(_REFUSED_WORDS)):
        raise Error(f"{name} is not a pure tensor operator, so a program cannot hold it.")
    try:
        found = operator.attrgetter(name)(torch.ops) if name.count(".") == 2 else None
    except AttributeError:
        found = None
    if not isinstance(found, OpOverload):
        raise Error(f"The operator {name} is not registered with PyTorch. Import the module that defines it first.")
    if namespace in ("aten", "prims") and (
        schema_of(found).is_mutable or not ("Tensor" in str(schema_of(found)) or rest.startswith(_CHECKS))
    ):
        raise Error(f"{name} is not a pure tensor operator, so a program cannot hold it.")
    return found


def _named(argument: Named) -> Any:
    parsers: dict[str, Callable[[str], Any]] = {
        "float": float,
        "complex": complex,
        "device": lambda _: torch.device("cpu"),
        "operator": find_operator,
    }
    if argument.kind in parsers:
        return parsers[argument.kind](argument.text)
    value = vars(torch)[argument.text]
    if not isinstance(value, getattr(torch, argument.kind)):
        raise ValueError(f"{argument.text} is not a {argument.kind}")
    return value


def _subgraph(graph: Subgraph) -> Reader:
    steps, outputs = [host_step(node) for node in graph.nodes], reader(Items(graph.outputs))

    def read(_: Values, symbols: Mapping[str, int]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            values = dict(zip(graph.inputs, inputs, strict=True))
            for step in steps:
                step(values, symbols)
            return outputs(values, symbols)

        return run

    return read


def reader(argument: Argument) -> Reader:
    if isinstance(argument, Ref):
        return lambda values, _: values[argument.id]
    if isinstance(argument, SizeArgument):
        return lambda _, symbols: decode_size(argument.size, symbols, _SIZE_OPERATIONS)
    if isinstance(argument, Items):
        items = [reader(item) for item in argument.items]
        return lambda values, symbols: [item(values, symbols) for item in items]
    if isinstance(argument, Subgraph):
        return _subgraph(argument)
    fixed = _named(argument) if isinstance(argument, Named) else argument
    return lambda *_: fixed


def host_step(node: Node) -> Step:
    function = find_operator(node.operator)
    positional = [reader(value) for name, value in node.arguments.items() if name.isdigit()]
    keywords = {name: reader(value) for name, value in node.arguments.items() if not name.isdigit()}

    def run(values: Values, symbols: Mapping[str, int]) -> None:
        try:
            with torch.no_grad():
                result = function(
                    *(read(values, symbols) for read in positional),
                    **{name: read(values, symbols) for name, read in keywords.items()},
                )
        except Error:
            raise
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{node.operator} failed in PyTorch: {error}") from error
        values.update(zip(node.results, result if isinstance(result, tuple | list) else [result], strict=False))

    return run
