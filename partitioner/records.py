"""fx nodes as operator records."""

import contextlib
import math
import operator
import re
from pathlib import PurePath
from typing import Any

import torch
from torch import fx

from vkdelegate.partitioner.sizes import NotASizeError, Sizes
from vkdelegate.partitioner.torch_private import HigherOrderOperator, OpOverload, schema_of, symbolic
from vkdelegate.runtime.schema import (
    Argument,
    Items,
    Named,
    Node,
    Ref,
    SizeArgument,
    SizeRecord,
    Subgraph,
    ValueRecord,
)
from vkdelegate.shaders.errors import Error

_FRAME = re.compile(r'File "(?P<path>[^"]*)", line (?P<line>\d+), in .*\n(?P<code>.*)')
_TORCH_FOLDER = PurePath(torch.__file__).parent


def torch_name(value: object) -> str:
    return str(value).removeprefix("torch.")


def type_name(dtype: torch.dtype, layout: torch.layout) -> str:
    return torch_name(dtype) if layout == torch.strided else f"{torch_name(layout)} {torch_name(dtype)}"


def operator_name(node: fx.Node) -> str:
    target: Any = node.target
    if isinstance(target, OpOverload):
        return str(target)
    return f"higher_order.{target.name()}" if isinstance(target, HigherOrderOperator) else f"python.{target.__name__}"


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """By the names in the operator's schema, with defaults. Functions without a schema number their arguments."""
    if not isinstance(node.target, OpOverload):
        return {**{str(position): value for position, value in enumerate(node.args)}, **node.kwargs}
    return {
        argument.name: node.args[position]
        if position < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for position, argument in enumerate(schema_of(node.target).arguments)
    }


def module_path(node: fx.Node) -> str:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return str(stack[-1][0]) if stack else ""


def source_line(node: fx.Node) -> str:
    """The innermost line of the model's own code."""
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or ""))
    own = [frame for frame in frames if not PurePath(frame["path"]).is_relative_to(_TORCH_FOLDER)] or frames
    return f"{PurePath(own[-1]['path']).name}:{own[-1]['line']}: {own[-1]['code'].strip()}" if own else ""


def is_unpacking(node: fx.Node) -> bool:
    return node.target is operator.getitem


class Recorder:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.values: list[ValueRecord] = []
        self.conditions: list[SizeRecord] = []
        self._results: dict[fx.Node, list[int]] = {}

    def _new_value(self, example: Any) -> int:
        record = ValueRecord()
        if isinstance(example, torch.Tensor):
            record.dtype = type_name(example.dtype, example.layout)
            with contextlib.suppress(NotASizeError):
                record.shape = [self.sizes.encode(size) for size in example.shape]
        self.values.append(record)
        return len(self.values) - 1

    def results(self, node: fx.Node) -> list[int]:
        if is_unpacking(node):
            source, position = node.args
            assert isinstance(source, fx.Node) and isinstance(position, int)
            return [self.results(source)[position]]
        if node not in self._results:
            example = node.meta.get("val")
            examples = example if isinstance(example, tuple | list) else [] if example is None else [example]
            self._results[node] = [self._new_value(example) for example in examples]
        return self._results[node]

    def _size(self, node: fx.Node) -> Argument:
        """The node's value if it is an integer that the input sizes determine."""
        example = node.meta.get("val")
        if isinstance(example, int | torch.SymInt):
            with contextlib.suppress(NotASizeError):
                size = self.sizes.encode(example)
                return size if isinstance(size, int) else SizeArgument(size)
        return None

    def is_implied(self, node: fx.Node) -> bool:
        """Whether the node needs no record: size arithmetic, or a check on sizes, which becomes a condition."""
        if node.target is torch.ops.aten._assert_scalar.default and isinstance(checked := node.args[0], fx.Node):
            with contextlib.suppress(NotASizeError):
                holds = checked.meta["val"]
                self.conditions.append(
                    self.sizes.violation(symbolic(holds)) if isinstance(holds, torch.SymBool) else int(not holds)
                )
                return True
        return node.op != "call_function" or is_unpacking(node) or self._size(node) is not None

    def argument(self, value: Any) -> Argument:
        if isinstance(value, fx.Node):
            if value.op == "get_attr":
                return self._subgraph(operator.attrgetter(str(value.target))(value.graph.owning_module))
            if (size := self._size(value)) is not None:
                return size
            ids = self.results(value)
            return (
                Items([Ref(id_) for id_ in ids])
                if isinstance(value.meta.get("val"), tuple | list)
                else Ref(ids[0])
                if ids
                else None
            )
        if isinstance(value, tuple | list):
            return Items([self.argument(item) for item in value])
        if isinstance(value, float) and not math.isfinite(value):
            return Named("float", str(value))
        if value is None or isinstance(value, bool | int | float | str):
            return value
        kinds: dict[type, Any] = {
            complex: "complex",
            torch.dtype: "dtype",
            torch.device: "device",
            torch.layout: "layout",
            torch.memory_format: "memory_format",
            OpOverload: "operator",
        }
        for kind, name in kinds.items():
            if isinstance(value, kind):
                return Named(name, torch_name(value))
        raise Error(f"An argument of type {type(value).__name__} cannot be saved in a program.")

    def _subgraph(self, module: fx.GraphModule) -> Subgraph:
        graph = module.graph
        inputs = [self.results(node)[0] for node in graph.find_nodes(op="placeholder")]
        # A branch's checks hold only when it is taken, so they stay in it.
        kept = [
            node
            for node in graph.nodes
            if node.op == "call_function" and not is_unpacking(node) and self._size(node) is None
        ]
        outputs = graph.output_node().args[0]
        listed = outputs if isinstance(outputs, tuple | list) else [outputs]
        return Subgraph(inputs, [self.record(node) for node in kept], [self.argument(output) for output in listed])

    def record(self, node: fx.Node) -> Node:
        arguments = {name: self.argument(value) for name, value in named_arguments(node).items()}
        return Node(operator_name(node), arguments, self.results(node), node.name, module_path(node), source_line(node))
