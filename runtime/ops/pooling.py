"""Pools."""

from collections.abc import Callable, Sequence

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.dtypes import FLOATS, extremes, math_dtype
from vkdelegate.runtime.graph.expr import Expr, call, guard, in_range, number, where
from vkdelegate.runtime.graph.index import Shape, Size, ceil_divide, flatten, maximum, minimum, product, unflatten
from vkdelegate.runtime.graph.values import Value
from vkdelegate.runtime.ops.common import fold, matches, per_axis
from vkdelegate.runtime.ops.convolution import Window
from vkdelegate.runtime.registry import Args, register_aten

# From a place in the result and a tap: the position in the input, and whether the tap counts.
Taps = Callable[[Shape, Shape], tuple[Sequence[Size], Expr]]


def _gather(
    graph: ComputeGraph, args: Args, size: Sequence[Size], taps: Taps, term: Callable[..., Expr], outside: float
) -> Value:
    """[*result, tap] of `term(element, result index, position)`."""
    value, shape, count = args.self, args.result.shape, len(size)

    def element(index: Shape) -> Expr:
        position, counts = taps(index[-count - 1 : -1], unflatten(index[-1], size))
        source = (*index[: -count - 1], *position)
        read = value.unchecked(source).to(math_dtype(value.dtype))
        return guard(counts & in_range(source, value.shape), term(read, index[:-1], position), outside)

    return graph.map((*shape, product(size)), element)


def _maximum(graph: ComputeGraph, args: Args, size: Sequence[Size], taps: Taps) -> Sequence[Value]:
    image = args.self.shape[-len(size) :]
    best = fold(graph, _gather(graph, args, size, taps, lambda read, *_: read, extremes(args.self.dtype)[0]), "maximum")
    nowhere = extremes("int32")[1]

    def rank(read: Expr, index: Shape, position: Shape) -> Expr:
        # PyTorch reports the first maximum but the last NaN, so NaNs rank below zero and backwards.
        place = number(flatten(position, image))
        place = where(call("isNan", read, dtype="bool"), ~place, place) if read.dtype in FLOATS else place
        return where(matches(read, best[index]), place, nowhere)

    results = [graph.cast(best, args.result.dtype)]
    if len(args.results) == 2:
        ranks = fold(graph, _gather(graph, args, size, taps, rank, nowhere), "minimum")
        results.append(graph.map(ranks.shape, lambda i: call("maximum", ranks[i], ~ranks[i]).to("int64")))
    return results


def _average(
    graph: ComputeGraph, args: Args, size: Sequence[Size], taps: Taps, divisor: Callable[[Shape], Size]
) -> Value:
    require(args.self.dtype in FLOATS, "integer averages are not supported")
    sums = fold(graph, _gather(graph, args, size, taps, lambda read, *_: read, 0), "add")
    return graph.map(
        sums.shape, lambda i: (sums[i] / number(divisor(i[-len(size) :]), "float32")).to(args.result.dtype)
    )


def _sliding(args: Args, count: int) -> tuple[Window, Taps]:
    size, stride = per_axis(args.kernel_size, count), per_axis(args.stride or args.kernel_size, count)
    window = Window(size, stride, per_axis(args.padding, count), per_axis(args.get("dilation", 1), count))
    return window, lambda place, tap: (window.positions(place, tap), in_range((), ()))


def _adaptive(args: Args, count: int) -> tuple[list[Size], Taps, Callable[[Shape], Size]]:
    """The largest window, the taps, and the size of each place's own window."""
    axes = list(zip(args.self.shape[-count:], args.result.shape[-count:], strict=True))

    def spans(place: Shape) -> list[tuple[Size, Size]]:
        starts = [at * length // places for at, (length, places) in zip(place, axes, strict=True)]
        ends = [ceil_divide((at + 1) * length, places) for at, (length, places) in zip(place, axes, strict=True)]
        return [(start, end - start) for start, end in zip(starts, ends, strict=True)]

    def taps(place: Shape, tap: Shape) -> tuple[Sequence[Size], Expr]:
        starts, lengths = zip(*spans(place), strict=True)
        return [start + step for start, step in zip(starts, tap, strict=True)], in_range(tap, lengths)

    size = [length // places + (0 if length % places == 0 else 2) for length, places in axes]
    return size, taps, lambda place: product(length for _, length in spans(place))


def _register_pools(count: int) -> None:
    @register_aten(f"max_pool{count}d max_pool{count}d_with_indices")
    def max_pool(graph: ComputeGraph, args: Args) -> Sequence[Value]:
        window, taps = _sliding(args, count)
        return _maximum(graph, args, window.size, taps)

    @register_aten(f"avg_pool{count}d")
    def average_pool(graph: ComputeGraph, args: Args) -> Value:
        window, taps = _sliding(args, count)

        def divisor(place: Shape) -> Size:
            total: Size = 1
            starts = window.positions(place, [0] * count)
            for start, size, length, padding in zip(
                starts, window.size, args.self.shape[-count:], window.padding, strict=True
            ):
                margin = padding if args.count_include_pad else 0
                total = total * (minimum(start + size, length + margin) - maximum(start, -margin))
            return args.get("divisor_override") or total

        return _average(graph, args, window.size, taps, divisor)

    @register_aten(f"adaptive_max_pool{count}d")
    def adaptive_max_pool(graph: ComputeGraph, args: Args) -> Sequence[Value]:
        return _maximum(graph, args, *_adaptive(args, count)[:2])

    @register_aten(f"adaptive_avg_pool{count}d" + f" _adaptive_avg_pool{count}d" * (count > 1))
    def adaptive_average_pool(graph: ComputeGraph, args: Args) -> Value:
        return _average(graph, args, *_adaptive(args, count))


for _count in (1, 2, 3):
    _register_pools(_count)
