"""Operators that make a tensor from nothing, or copy one."""

from collections.abc import Sequence

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.dtypes import FLOATS
from vkdelegate.runtime.graph.expr import below, number, where
from vkdelegate.runtime.graph.values import Value
from vkdelegate.runtime.registry import Args, register_aten


def _register_fill(overloads: str, value: float | str) -> None:
    """`value` is a number, or the name of the argument that has it."""

    @register_aten(overloads)
    def fill(graph: ComputeGraph, args: Args) -> Value:
        filler = getattr(args, value) if isinstance(value, str) else value
        return graph.full(args.result.shape, filler, args.result.dtype)


_register_fill("full full_like new_full", "fill_value")
_register_fill("fill.Scalar", "value")
_register_fill("scalar_tensor", "s")
_register_fill("ones ones_like new_ones", 1)
_register_fill(
    "zeros zeros_like new_zeros empty.memory_format empty_like "
    "empty_strided empty_permuted new_empty new_empty_strided",
    0,
)


@register_aten("arange arange.start arange.start_step")
def arange(graph: ComputeGraph, args: Args) -> Value:
    start, step, dtype = args.get("start", 0), args.get("step", 1), args.result.dtype
    wide = "float32" if dtype in FLOATS else "int64" if dtype == "int64" else "int32"
    require(dtype in FLOATS or not any(isinstance(value, float) for value in (start, step)), "integer steps are needed")
    if start == 0 and step == 1:
        return graph.map(args.result.shape, lambda index: number(index[0], dtype))
    return graph.map(
        args.result.shape, lambda i: (number(i[0], wide) * number(step, wide) + number(start, wide)).to(dtype)
    )


@register_aten("clone alias detach contiguous lift_fresh_copy _to_copy")
def convert(graph: ComputeGraph, args: Args) -> Value:
    require(
        args.get("device", "cpu") == "cpu" and args.get("layout", "strided") == "strided", "it leaves dense CPU tensors"
    )
    return graph.cast(args.self, args.result.dtype)


@register_aten("copy")
def copy(graph: ComputeGraph, args: Args) -> Value:
    return graph.expand(graph.cast(args.src, args.result.dtype), args.result.shape)


@register_aten("native_dropout")
def dropout(graph: ComputeGraph, args: Args) -> Sequence[Value]:
    require(args.train is False or args.p == 0, "dropout is random in training mode")
    return args.input, graph.full(args.input.shape, True, "bool")


@register_aten("tril")
def lower_triangle(graph: ComputeGraph, args: Args) -> Value:
    return graph.map(args.self.shape, lambda i: where(below(i[-1] - i[-2], args.diagonal + 1), args.self[i], 0))


@register_aten("triu")
def upper_triangle(graph: ComputeGraph, args: Args) -> Value:
    return graph.map(args.self.shape, lambda i: where(below(i[-1] - i[-2], args.diagonal), 0, args.self[i]))
