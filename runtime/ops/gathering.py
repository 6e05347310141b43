"""Reads at positions that come from data. Every position is checked in the kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.expr import Expr, guard, lookup, number, where
from vkdelegate.runtime.graph.index import Shape, Size, at_most, flatten
from vkdelegate.runtime.graph.values import Constant, Value
from vkdelegate.runtime.ops.common import as_type, at_least_1d, axis_of, replaced
from vkdelegate.runtime.ops.reduction import scan
from vkdelegate.runtime.registry import Args, register_aten


def checked(graph: ComputeGraph, position: Expr, size: Size, *, from_end: bool = False) -> Size:
    require(
        position.dtype in ("int32", "int64"),
        f"{position.dtype} positions select a number of elements that depends on data",
    )
    require(size != 0, "it indexes an empty dimension")
    if from_end:
        position = where(position < 0, position + number(size, position.dtype), position)
    return lookup(position, size, f"An index is out of range in {graph.operator}, for a dimension of size {size}.")


@register_aten("embedding")
def embedding(graph: ComputeGraph, args: Args) -> Value:
    table = args.weight
    return graph.map(args.result.shape, lambda i: table[checked(graph, args.indices[i[:-1]], table.shape[0]), i[-1]])


@register_aten("index_select")
def index_select(graph: ComputeGraph, args: Args) -> Value:
    value, positions = at_least_1d(graph, args.self), at_least_1d(graph, args.index)
    axis = axis_of(args.dim, value.rank)
    selected = graph.map(
        replaced(value.shape, axis, positions.numel),
        lambda i: value[replaced(i, axis, checked(graph, positions[i[axis],], value.shape[axis]))],
    )
    return as_type(graph, selected, args.result)


@register_aten("gather")
def gather(graph: ComputeGraph, args: Args) -> Value:
    value, positions = at_least_1d(graph, args.self), at_least_1d(graph, args.index)
    axis = axis_of(args.dim, value.rank)
    gathered = graph.map(
        positions.shape, lambda i: value[replaced(i, axis, checked(graph, positions[i], value.shape[axis]))]
    )
    return as_type(graph, gathered, args.result)


@register_aten("take")
def take(graph: ComputeGraph, args: Args) -> Value:
    flat = graph.reshape(args.self, (args.self.numel,))
    return graph.map(args.result.shape, lambda i: flat[checked(graph, args.index[i], flat.numel, from_end=True),])


def _only_counts(tensor: Value) -> bool:
    """Whether it is a constant 0, 1, 2 and so on, as transformers indexes its masks with. That needs no read."""
    if not isinstance(tensor, Constant) or tensor.dtype not in ("int32", "int64"):
        return False
    return np.array_equal(tensor.array.transpose(tensor.axes).ravel(), np.arange(tensor.array.size))


@dataclass(frozen=True)
class Indexing:
    """NumPy's advanced indexing of `value`: index tensors by axis, which broadcast together."""

    value: Value
    tensors: dict[int, Value]

    @staticmethod
    def of(args: Args) -> "Indexing":
        return Indexing(args.self, {axis: tensor for axis, tensor in enumerate(args.indices) if tensor})

    @property
    def picks(self) -> Shape:
        rank = max(tensor.rank for tensor in self.tensors.values())
        shapes = [(1,) * (rank - tensor.rank) + tensor.shape for tensor in self.tensors.values()]
        return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))

    @property
    def kept_axes(self) -> list[int]:
        return [axis for axis in range(self.value.rank) if axis not in self.tensors]

    @property
    def first(self) -> int:
        """Where the picks stand among the kept axes: in place if the indexed axes are neighbours, else in front."""
        return min(self.tensors) if max(self.tensors) - min(self.tensors) < len(self.tensors) else 0

    def arrange(self, kept: Sequence[Size], picks: Sequence[Size]) -> Shape:
        return (*kept[: self.first], *picks, *kept[self.first :])

    def positions(self, graph: ComputeGraph, pick: Shape, *, from_end: bool = True) -> list[Size]:
        def position(tensor: Value, size: Size) -> Size:
            read = graph.broadcast_read(tensor, pick, self.picks)
            if _only_counts(tensor) and at_most(tensor.numel, size):
                return flatten(read.indices, tensor.shape)
            return checked(graph, read, size, from_end=from_end)

        return [position(tensor, self.value.shape[axis]) for axis, tensor in self.tensors.items()]

    def index(self, kept: Sequence[Size], positions: Sequence[Size]) -> Shape:
        parts = dict(zip([*self.kept_axes, *self.tensors], [*kept, *positions], strict=True))
        return tuple(parts[axis] for axis in range(self.value.rank))


@register_aten("index.Tensor _unsafe_index.Tensor")
def index(graph: ComputeGraph, args: Args) -> Value:
    indexing = Indexing.of(args)
    require(0 < len(indexing.tensors) <= 8, "it needs between one and eight index tensors")
    start, end = indexing.first, indexing.first + len(indexing.picks)
    return graph.map(
        args.result.shape,
        lambda i: args.self[indexing.index(i[:start] + i[end:], indexing.positions(graph, i[start:end]))],
    )


@register_aten("masked_scatter")
def masked_scatter(graph: ComputeGraph, args: Args) -> Value:
    value, mask = (graph.expand(operand, args.result.shape) for operand in (args.self, args.mask))
    value, mask, source = (graph.reshape(operand, (operand.numel,)) for operand in (value, mask, args.source))
    counts = scan(graph, graph.cast(mask, "int32"), "add")
    filled = graph.map(
        value.shape, lambda i: guard(mask[i], source[checked(graph, counts[i] - 1, source.numel),], value[i])
    )
    return as_type(graph, filled, args.result)
