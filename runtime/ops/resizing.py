"""Nearest-neighbour and antialiased resizing. The other kinds are decomposed."""

import math
from collections.abc import Callable

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.dtypes import FLOATS
from vkdelegate.runtime.graph.expr import Expr, call, guard, lookup, number, where
from vkdelegate.runtime.graph.index import Shape, Size, ceil_divide, maximum
from vkdelegate.runtime.graph.values import Value
from vkdelegate.runtime.ops.common import fold, replaced
from vkdelegate.runtime.registry import Args, register_aten


def _ratio(length: Size, places: Size, scale: float | None) -> Expr:
    """How far apart in the input the result's places lie."""
    if scale:
        return number(1 / scale, "float32")
    return call("preciseDivide", number(length, "float32"), number(places, "float32"))


def _nearest(place: Size, length: Size, places: Size, scale: float | None) -> Size:
    if scale is None and places == length * (places // length):
        scale = places // length if isinstance(places // length, int) else None  # type: ignore[assignment]
    if scale in (1, 2, 4, 8, 16):
        return place // int(scale or 1)
    # PyTorch rounds in float32 here, which sometimes differs from the exact quotient.
    source = call("minimum", (number(place, "float32") * _ratio(length, places, scale)).to("int32"), number(length - 1))
    return lookup(source, length, "Upsampling left its input.")


@register_aten("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def upsample_nearest(graph: ComputeGraph, args: Args) -> Value:
    value, shape = args.input, args.result.shape
    scales = args.scale_factors or [None] * (value.rank - 2)
    return graph.map(shape, lambda i: value[(*i[:2], *map(_nearest, i[2:], value.shape[2:], shape[2:], scales))])


def _triangle(distance: Expr) -> Expr:
    return call("maximum", 1 - distance, 0)


def _cubic(distance: Expr) -> Expr:
    """Keys' kernel with a = -0.5."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return where(distance < 1, near, where(distance < 2, far, 0))


def _filter_axis(
    graph: ComputeGraph, value: Value, axis: int, args: Args, shape: Callable[[Expr], Expr], radius: int
) -> Value:
    """Each place is a weighted mean under `shape`, which widens as the axis shrinks."""
    length, places, scale = value.shape[axis], args.result.shape[axis], args.get(("scales_h", "scales_w")[axis - 2])
    spanned, gaps = length, places
    if args.align_corners:
        spanned, gaps, scale = length - 1, maximum(places - 1, 1), None
    ratio = _ratio(spanned, gaps, scale)
    if args.align_corners:
        ratio = where(number(places) > 1, ratio, 0)
    # Eager leaves an axis alone when its size stays, whatever the scale. A filter of no width does the same.
    stays = number(length).equals(number(places))
    ratio = where(stays, 1, ratio)
    stretch = call("maximum", ratio, 1)
    reach = where(stays, 0.5, radius * stretch)
    taps = 2 * radius * maximum(math.ceil(1 / scale) if scale else ceil_divide(spanned, gaps), 1) + 1

    def position(place: Size, tap: Size) -> tuple[Expr, Expr, Expr]:
        """In the input; its distance from the centre; and whether the filter covers it."""
        centre = ratio * (number(place, "float32") + 0.5)
        first, end = ((centre + side * reach + 0.5).to("int32") for side in (-1, 1))
        at = call("maximum", first, 0) + number(tap)
        return at, call("abs", at.to("float32") - centre + 0.5), at < call("minimum", end, number(length))

    def weight(index: Shape) -> Expr:
        _, distance, is_covered = position(*index)
        return where(is_covered, shape(distance / stretch), 0)

    def term(index: Shape) -> Expr:
        at, _, is_covered = position(index[axis], index[-1])
        source = replaced(index[:-1], axis, lookup(at, length, "Resizing left its input."))
        return guard(is_covered, value[source].to("float32") * weights[index[axis], index[-1]], 0)

    weights = graph.map((places, taps), weight)
    totals = fold(graph, weights, "add")
    sums = fold(graph, graph.map((*replaced(value.shape, axis, places), taps), term), "add")
    return graph.map(sums.shape, lambda i: sums[i] / where(totals[i[axis],].equals(0), 1, totals[i[axis],]))


def _register_antialiased(overload: str, shape: Callable[[Expr], Expr], radius: int) -> None:
    @register_aten(overload)
    def resize(graph: ComputeGraph, args: Args) -> Value:
        value: Value = args.self
        require(value.dtype in FLOATS, "integer images are resized in fixed point")
        for axis in (3, 2):
            if value.shape[axis] != args.result.shape[axis]:
                value = graph.cast(_filter_axis(graph, value, axis, args, shape, radius), args.result.dtype)
        return value


_register_antialiased("_upsample_bilinear2d_aa", _triangle, 1)
_register_antialiased("_upsample_bicubic2d_aa", _cubic, 2)
