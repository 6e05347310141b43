"""The graph that passes rewrite, with its weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from vkdelegate.partitioner.blocklist import KEEP_ON_HOST
from vkdelegate.partitioner.records import named_arguments
from vkdelegate.partitioner.torch_private import FakeTensorMode, ShapeEnv, detect_fake_mode, enable_python_dispatcher

_INHERITED_META = ("stack_trace", "nn_module_stack")


class Model:
    """A functional aten graph. Its output node lists the results, then the next value of each node in `mutated`."""

    def __init__(self, module: fx.GraphModule, precision: str, ranges: Mapping[Any, Any], call_spec: Any) -> None:
        self.module, self.graph = module, module.graph
        self.precision, self.ranges = precision, ranges
        self.input_spec, self.output_spec = call_spec.in_spec, call_spec.out_spec
        self.inputs: list[fx.Node] = []
        self.tensors: dict[fx.Node, torch.Tensor] = {}  # the placeholders that hold weights and state
        self.mutated: list[fx.Node] = []
        self.guards: list[torch.SymBool] = []
        examples = [node.meta.get("val") for node in self.graph.nodes]
        self._fake_mode = detect_fake_mode(examples) or FakeTensorMode(shape_env=ShapeEnv())

    def constant(self, node: Any) -> torch.Tensor | None:
        """The value of a weight that never changes. Do not write to it: it may be the caller's own."""
        return self.tensors.get(node) if isinstance(node, fx.Node) and node not in self.mutated else None

    def add_constant(self, tensor: torch.Tensor, name: str) -> fx.Node:
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            node = self.graph.placeholder(f"{name}_constant")
        node.meta["val"] = self._fake_mode.from_tensor(torch.empty_like(tensor, device="cpu"), static_shapes=True)
        self.tensors[node] = tensor
        return node

    def call(self, before: fx.Node, operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        """Add a node ahead of `before`, from which it takes its module path and source line."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(operator, args, kwargs)
        example_args, example_kwargs = fx.node.map_arg((args, kwargs), lambda source: source.meta["val"])
        # Without the Python dispatcher, torch 2.11 runs C++ kernels that refuse symbolic sizes.
        with self._fake_mode, enable_python_dispatcher():
            node.meta["val"] = operator(*example_args, **example_kwargs)
        node.meta.update({key: before.meta[key] for key in _INHERITED_META if key in before.meta})
        return node

    def remove_dead_code(self) -> None:
        self.graph.eliminate_dead_code()
        # State that nothing reads cannot be seen from outside.
        output: Any = self.graph.output_node()
        for state in [node for node in self.mutated if node in self.tensors and not node.users]:
            position = self.mutated.index(state) - len(self.mutated) + len(output.args[0])
            output.args = (output.args[0][:position] + output.args[0][position + 1 :],)
            self.mutated.remove(state)
        self.graph.eliminate_dead_code()
        for node in [node for node in self.tensors if not node.users and node not in self.mutated]:
            del self.tensors[node]
            self.graph.erase_node(node)


def match(node: Any, *operators: Any) -> dict[str, Any]:
    """The arguments by name if `node` calls one of `operators` and may be rewritten, else nothing."""
    found = isinstance(node, fx.Node) and node.target in operators and KEEP_ON_HOST not in node.meta
    return named_arguments(node) if found else {}


def example(node: Any) -> Any:
    """The fake tensor that has the node's shape and dtype."""
    return node.meta["val"]


def same_size(first: Any, second: Any) -> bool:
    """Compares sizes or shapes by form, which adds no guard to a symbolic one."""
    return str(first) == str(second)
