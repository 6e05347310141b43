"""Rebuilds a ComputeGraph from records, through the registry and nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any

from vkdelegate.runtime.file import Saved
from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.dtypes import DEVICE_DTYPES
from vkdelegate.runtime.graph.index import Size
from vkdelegate.runtime.graph.values import Constant, Input, State, Value
from vkdelegate.runtime.registry import Args, TensorType, get_op_fn
from vkdelegate.runtime.schema import (
    Argument,
    Items,
    Named,
    Node,
    Partition,
    Ref,
    SizeArgument,
    Subgraph,
    ValueRecord,
    decode_size,
    node_inputs,
)
from vkdelegate.shaders.errors import UnsupportedError


class GraphBuilder:
    def __init__(self, precision: str, records: Sequence[ValueRecord], symbols: Mapping[str, Size]) -> None:
        self.graph = ComputeGraph(precision, is_static=not symbols)
        self.values: dict[int, Value] = {}
        self._records, self._symbols = records, symbols

    def type_of(self, value: int) -> TensorType:
        record = self._records[value]
        if record.dtype is None or record.shape is None:
            raise UnsupportedError("a size or a scalar depends on tensor data")
        require(record.dtype in DEVICE_DTYPES, f"{record.dtype} tensors are not supported")
        return TensorType(tuple(decode_size(size, self._symbols) for size in record.shape), record.dtype)

    def add_input(self, value: int) -> None:
        kind = self.type_of(value)
        self.values[value] = self.graph.add(Input(kind.shape, kind.dtype, len(self.graph.inputs)))
        self.graph.inputs.append(self.values[value])

    def _decode(self, argument: Argument) -> Any:
        if isinstance(argument, Ref):
            return self.values[argument.id]
        if isinstance(argument, SizeArgument):
            return decode_size(argument.size, self._symbols)
        if isinstance(argument, Items):
            return [self._decode(item) for item in argument.items]
        if isinstance(argument, Named):
            require(argument.kind != "complex", "complex numbers are not supported")
            return float(argument.text) if argument.kind == "float" else argument.text
        require(not isinstance(argument, Subgraph), "control flow runs in PyTorch")
        return argument

    def add_node(self, node: Node) -> None:
        builder = get_op_fn(node.operator)
        types = [self.type_of(value) for value in node.results]
        self.graph.origin = (node.operator, node.module)
        args = Args({name: self._decode(value) for name, value in node.arguments.items()}, types)
        is_empty = all(0 in kind.shape for kind in types)
        built = (
            [self.graph.full(kind.shape, 0, kind.dtype) for kind in types] if is_empty else builder(self.graph, args)
        )
        results = [built] if isinstance(built, Value) else built
        require(len(results) == len(types), f"the builder gave {len(results)} results for {len(types)}")
        for number, value, kind in zip(node.results, results, types, strict=True):
            require(value.dtype == kind.dtype, f"the builder gave {value.dtype} for {kind.dtype}")
            require(value.rank == len(kind.shape), f"the builder gave {value.rank} dimensions for {len(kind.shape)}")
            for size, wanted in zip(value.shape, kind.shape, strict=True):
                self.graph.assume_equal(size, wanted)
            self.values[number] = value


def build_graph(saved: Saved, partition: Partition, symbols: Mapping[str, Size]) -> ComputeGraph:
    builder = GraphBuilder(saved.record.precision, saved.record.values, symbols)
    graph, values = builder.graph, builder.values
    for value in partition.inputs:
        builder.add_input(value)

    states: dict[int, State] = {}
    updated = dict(partition.updates)
    for value in [*updated, *(value for node in partition.nodes for value in node_inputs(node))]:
        if value in saved.record.weights and value not in values:
            name, kind = saved.record.weights[value], builder.type_of(value)
            array = saved.weights[name]
            stored_as = (kind.dtype, "float16") if kind.dtype == "float32" else (kind.dtype,)
            if array.shape != kind.shape or array.dtype.name not in stored_as:
                raise ValueError(f"the weight {name!r} does not have its recorded type")
            if value in updated:
                values[value] = states[value] = graph.add(State(kind.shape, kind.dtype, name, array))
            else:
                values[value] = graph.add(Constant(kind.shape, kind.dtype, name, array, tuple(range(array.ndim))))

    for node in partition.nodes:
        builder.add_node(node)
    for value in partition.outputs:
        graph.add_output(values[value])
    if any(builder.type_of(state) != builder.type_of(value) for state, value in updated.items()):
        raise ValueError("a state changes its type")
    graph.update({states[state]: values[value] for state, value in updated.items()})
    return graph
