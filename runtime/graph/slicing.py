"""Cuts a graph along its batch, where the index algebra proves that no slice needs another's inputs."""

import dataclasses
from typing import Any

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.expr import Expr, rewrite
from vkdelegate.runtime.graph.index import Shape, Size, Symbol, at_most, leaves
from vkdelegate.runtime.graph.values import (
    Attention,
    Contraction,
    Input,
    Map,
    RowProgram,
    Scan,
    Sort,
    Value,
    bind,
    coordinates,
)

# The symbol that says which slice is running. Values that no input reaches stay whole, and are read by it.
SLICE = "slice"


def sliced(graph: ComputeGraph, count: int) -> ComputeGraph:
    """The graph for one of `count` equal parts of the first axis of every input and output, or UnsupportedError."""
    require(graph.is_static and not graph.updates, "it has dynamic sizes or state")
    return _Slicer(graph, count).build()


class _Slicer:
    def __init__(self, graph: ComputeGraph, count: int) -> None:
        self._graph, self._count, self._number = graph, count, Symbol(SLICE, 0, count - 1, 0)
        self._from_inputs: set[Value] = set(graph.inputs)
        for value in graph.values:
            if not self._from_inputs.isdisjoint(value.sources):
                self._from_inputs.add(value)
        require(self._from_inputs.issuperset(graph.outputs), "an output is constant")
        self._axes: dict[Value, int] = {}  # along which each value is cut
        self._bodies: dict[Value, Expr] = {}
        self._parts: dict[Value, Value] = {}
        self._result = ComputeGraph(graph.precision)

    def build(self) -> ComputeGraph:
        for value in (*self._graph.inputs, *self._graph.outputs):
            self._cut(value, 0)
        for value in reversed(self._graph.values):
            if isinstance(value, Map) and value in self._axes:
                self._bodies[value] = self._shifted_body(value)
            elif value in self._axes:
                for field, axis in _operand_axes(value, self._axes[value]).items():
                    self._cut(getattr(value, field), axis)
        for value in self._graph.values:
            self._result.origin = value.origin
            if value in self._axes:
                self._parts[value] = self._result.add(self._part(value))
            elif value not in self._from_inputs:
                self._result.add(value)
        self._result.inputs = [self._parts[value] for value in self._graph.inputs]
        self._result.outputs = [self._parts[value] for value in self._graph.outputs]
        return self._result

    def _cut(self, value: Value, axis: int | None) -> None:
        if value in self._from_inputs:
            require(axis is not None and axis < value.rank, "every slice needs a whole value")
            require(self._axes.setdefault(value, axis or 0) == axis, "a value is cut along two axes")
            self._shape(value, axis or 0)

    def _shape(self, value: Value, axis: int) -> Shape:
        require(value.numel != 0 and value.shape[axis] % self._count == 0, "an axis does not divide")
        return tuple(size // self._count if at == axis else size for at, size in enumerate(value.shape))

    def _index_in_whole(self, value: Value, axis: int) -> list[Size]:
        shape = self._shape(value, axis)
        index = list(coordinates(shape))
        index[axis] += self._number.index * shape[axis]
        return index

    def _shifted_body(self, value: Map) -> Expr:
        """Its reads of what comes from inputs count from the start of the slice, and are proved to stay inside it."""

        def shift(read: Expr) -> Expr:
            if read.kind != "read" or read.detail not in self._from_inputs:
                return read
            source: Value = read.detail
            moving = [axis for axis, part in enumerate(read.indices) if self._number in leaves(part)]
            self._cut(source, moving[0] if len(moving) == 1 else None)
            index, length = list(read.indices), self._shape(source, moving[0])[moving[0]]
            within = index[moving[0]] = index[moving[0]] - self._number.index * length
            require(at_most(0, within) and at_most(within, length - 1), "a slice reads outside itself")
            return source.unchecked(index)

        return rewrite(value.body, bind(value.shape, self._index_in_whole(value, self._axes[value])), shift)

    def _part(self, value: Value) -> Value:
        changes: dict[str, Any] = {"shape": self._shape(value, self._axes[value])}
        if isinstance(value, Map):
            changes["body"] = rewrite(self._bodies[value], {}, self._read_of_part)
        else:
            for field, axis in _operand_axes(value, self._axes[value]).items():
                changes[field] = self._operand(getattr(value, field), axis)
        return dataclasses.replace(value, **changes)

    def _read_of_part(self, node: Expr) -> Expr:
        return self._parts[node.detail].unchecked(node.indices) if node.detail in self._parts else node

    def _operand(self, value: Value, axis: int | None) -> Value:
        if axis is None or value in self._parts:
            return self._parts.get(value, value)
        return self._result.map(self._shape(value, axis), lambda _: value.unchecked(self._index_in_whole(value, axis)))


def _operand_axes(value: Value, axis: int) -> dict[str, int | None]:
    """By field, how the sources of a value that is cut along `axis` are cut. None leaves one whole."""
    if isinstance(value, Contraction):
        require(not value.norm, "it has a single row")
        return {"left": (0, 1, None)[axis], "right": (0, None, 1)[axis]}
    if isinstance(value, Attention):
        require(axis == 0, "attention is not cut along its batch")
        return {field: 0 for field in ("query", "key", "value", "bias") if getattr(value, field)}
    if isinstance(value, RowProgram | Scan | Sort):
        require(axis < value.source.rank - 1, "a row is cut")
        require(
            not isinstance(value, RowProgram) or axis < value.source.rank - 2 or not value.uses_row, "its rows differ"
        )
        return {"source": axis}
    require(isinstance(value, Input), "it writes by index, or runs a custom kernel")
    return {}
