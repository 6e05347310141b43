"""Operators that only rearrange elements. They cost nothing until something needs the result in memory."""

from collections.abc import Callable, Sequence

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.expr import Expr, below, guard, in_range, number
from vkdelegate.runtime.graph.index import Shape, Size, ceil_divide, clamp, maximum, minimum
from vkdelegate.runtime.graph.values import Value
from vkdelegate.runtime.ops.common import axes_of, axis_of, from_end, replaced, static
from vkdelegate.runtime.registry import Args, register_aten

# A kernel has few pointers, so more parts than this are joined in rounds.
_MAX_JOINED = 6
_SLICE_TO_END = 2**62


@register_aten("view view_copy _unsafe_view reshape flatten.using_ints unsqueeze squeeze squeeze.dim squeeze.dims")
def reshape(graph: ComputeGraph, args: Args) -> Value:
    return graph.reshape(args.self, args.result.shape)


@register_aten("permute")
def permute(graph: ComputeGraph, args: Args) -> Value:
    return graph.permute(args.self, [axis_of(dim, args.self.rank) for dim in args.dims])


@register_aten("expand")
def expand(graph: ComputeGraph, args: Args) -> Value:
    return graph.expand(args.self, args.result.shape)


def _slice_bound(position: Size | None, size: Size, default: Size) -> Size:
    if position is None:
        return default
    return size if isinstance(position, int) and position >= _SLICE_TO_END else clamp(from_end(position, size), 0, size)


def narrow(graph: ComputeGraph, value: Value, axis: int, start: Size, length: Size, step: Size = 1) -> Value:
    if start == 0 and step == 1 and length == value.shape[axis]:
        return value
    return graph.map(replaced(value.shape, axis, length), lambda i: value[replaced(i, axis, start + i[axis] * step)])


@register_aten("slice.Tensor")
def slice_(graph: ComputeGraph, args: Args) -> Value:
    axis = axis_of(args.dim, args.self.rank)
    start = _slice_bound(args.start, args.self.shape[axis], 0)
    return narrow(graph, args.self, axis, start, args.result.shape[axis], args.step)


@register_aten("select.int")
def select(graph: ComputeGraph, args: Args) -> Value:
    axis = axis_of(args.dim, args.self.rank)
    position = from_end(args.index, args.self.shape[axis])
    return graph.map(args.result.shape, lambda index: args.self[(*index[:axis], position, *index[axis:])])


@register_aten("split_with_sizes split.Tensor")
def split(graph: ComputeGraph, args: Args) -> Sequence[Value]:
    axis, parts = axis_of(args.dim, args.self.rank), []
    start: Size = 0
    for kind in args.results:
        parts.append(narrow(graph, args.self, axis, start, kind.shape[axis]))
        start = start + kind.shape[axis]
    return parts


def join(graph: ComputeGraph, parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > _MAX_JOINED:
        rounds = [join(graph, parts[first : first + _MAX_JOINED], axis) for first in range(0, len(parts), _MAX_JOINED)]
        return join(graph, rounds, axis)
    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    for part in parts:
        for size, wanted in zip(replaced(part.shape, axis), replaced(shape, axis), strict=True):
            graph.assume_equal(size, wanted)

    def element(index: Shape, first: int = 0) -> Expr:
        part = parts[first]
        if first == len(parts) - 1:
            return part.unchecked(index)
        later = element(replaced(index, axis, index[axis] - part.shape[axis]), first + 1)
        return guard(below(index[axis], part.shape[axis]), part.unchecked(index), later)

    return graph.map(shape, element)


@register_aten("cat")
def cat(graph: ComputeGraph, args: Args) -> Value:
    parts = [graph.cast(part, args.result.dtype) for part in args.tensors if part.numel != 0]
    return join(graph, parts, axis_of(args.dim, len(args.result.shape)))


@register_aten("slice_scatter")
def slice_scatter(graph: ComputeGraph, args: Args) -> Value:
    axis, step = axis_of(args.dim, args.self.rank), args.step
    start = _slice_bound(args.start, args.self.shape[axis], 0)
    length = ceil_divide(maximum(_slice_bound(args.end, args.self.shape[axis], args.self.shape[axis]) - start, 0), step)
    source = graph.expand(graph.cast(args.src, args.self.dtype), replaced(args.self.shape, axis, length))

    def element(index: Shape) -> Expr:
        inner = replaced(index, axis, (index[axis] - start) // step)
        taken = in_range(inner, source.shape) & below((index[axis] - start) % step, 1)
        return guard(taken, source.unchecked(inner), args.self[index])

    return graph.map(args.self.shape, element)


@register_aten("select_scatter")
def select_scatter(graph: ComputeGraph, args: Args) -> Value:
    axis, source = axis_of(args.dim, args.self.rank), graph.cast(args.src, args.self.dtype)
    position = from_end(args.index, args.self.shape[axis])
    return graph.map(
        args.self.shape, lambda i: guard(in_range([i[axis] - position], [1]), source[replaced(i, axis)], args.self[i])
    )


@register_aten("flip")
def flip(graph: ComputeGraph, args: Args) -> Value:
    value, axes = args.self, axes_of(args.dims, args.self.rank) if args.dims else []
    return graph.map(
        value.shape, lambda i: value[[value.shape[a] - 1 - part if a in axes else part for a, part in enumerate(i)]]
    )


@register_aten("repeat")
def repeat(graph: ComputeGraph, args: Args) -> Value:
    value, added = args.self, len(args.repeats) - args.self.rank
    return graph.map(
        args.result.shape, lambda i: value[[part % size for part, size in zip(i[added:], value.shape, strict=True)]]
    )


def _diagonal_axes(args: Args) -> tuple[int, int, int, int]:
    """The two axes, and where the diagonal starts on each."""
    offset = static(args.offset, "the offset")
    return axis_of(args.dim1, args.self.rank), axis_of(args.dim2, args.self.rank), max(-offset, 0), max(offset, 0)


@register_aten("diagonal")
def diagonal(graph: ComputeGraph, args: Args) -> Value:
    first, second, first_start, second_start = _diagonal_axes(args)

    def element(index: Shape) -> Expr:
        along, others = {first: index[-1] + first_start, second: index[-1] + second_start}, iter(index)
        read: Expr = args.self[[along[axis] if axis in along else next(others) for axis in range(args.self.rank)]]
        return read

    return graph.map(args.result.shape, element)


@register_aten("diagonal_scatter")
def diagonal_scatter(graph: ComputeGraph, args: Args) -> Value:
    first, second, first_start, second_start = _diagonal_axes(args)

    def element(index: Shape) -> Expr:
        along = index[first] - first_start
        inner = [*(part for axis, part in enumerate(index) if axis not in (first, second)), along]
        taken = in_range([index[second] - second_start - along], [1]) & in_range(inner, args.src.shape)
        return guard(taken, args.src.unchecked(inner).to(args.self.dtype), args.self[index])

    return graph.map(args.self.shape, element)


@register_aten("unfold")
def unfold(graph: ComputeGraph, args: Args) -> Value:
    if not args.self.rank:
        return graph.expand(args.self, args.result.shape)
    axis = axis_of(args.dimension, args.self.rank)
    return graph.map(args.result.shape, lambda i: args.self[replaced(i[:-1], axis, i[axis] * args.step + i[-1])])


def _unpadded(index: Shape, padding: Sequence[Size]) -> list[Size]:
    """PyTorch lists padding from the last axis, before and after."""
    before = [0] * (len(index) - len(padding) // 2) + list(padding[::2])[::-1]
    return [part - count for part, count in zip(index, before, strict=True)]


@register_aten("constant_pad_nd")
def constant_pad(graph: ComputeGraph, args: Args) -> Value:
    return graph.map(
        args.result.shape, lambda i: args.self.get(_unpadded(i, args.pad), number(args.value, args.self.dtype))
    )


def _register_edge_pad(overloads: str, inward: Callable[[Size, Size], Size]) -> None:
    @register_aten(overloads)
    def pad(graph: ComputeGraph, args: Args) -> Value:
        return graph.map(
            args.result.shape, lambda i: args.self[list(map(inward, _unpadded(i, args.padding), args.self.shape))]
        )


_register_edge_pad("replication_pad1d replication_pad2d replication_pad3d", lambda part, size: clamp(part, 0, size - 1))
_register_edge_pad(
    "reflection_pad1d reflection_pad2d reflection_pad3d",
    lambda part, size: minimum(maximum(part, -part), 2 * (size - 1) - maximum(part, 0)),
)


@register_aten("as_strided")
def as_strided(graph: ComputeGraph, args: Args) -> Value:
    require(args.self.rank == 1, "the memory layout of its input is not known")
    start = args.get("storage_offset", 0)
    return graph.map(
        args.result.shape,
        lambda i: args.self[start + sum(part * step for part, step in zip(i, args.stride, strict=True)),],
    )
