"""Sorting, and searching sorted rows."""

from collections.abc import Callable, Sequence

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.dtypes import FLOATS, extremes, math_dtype, promote
from vkdelegate.runtime.graph.expr import Expr, below, call, constant, lookup, number, where
from vkdelegate.runtime.graph.index import Shape, Size, limits, minimum, product
from vkdelegate.runtime.graph.values import SORT_BLOCK, Sort, Value
from vkdelegate.runtime.ops.common import as_rows, as_type, at_least_1d, axis_of, last_axis_to, static
from vkdelegate.runtime.ops.views import narrow
from vkdelegate.runtime.registry import Args, register_aten


def at(position: Expr, size: Size) -> Size:
    """A position that this library computed, and so is in range."""
    return lookup(position, size, "An internal position is out of range. Please report this.")


def take(graph: ComputeGraph, rows: Value, order: Value, *, must_store: bool = False) -> Value:
    return graph.map(order.shape, lambda i: rows[i[0], at(order[i], rows.shape[1])], must_store=must_store)


def sort_key(value: Expr) -> Expr:
    if value.dtype in FLOATS:
        return call("sortKey", value.to("float32"), dtype="int32")
    return value if value.dtype == "int64" else value.to("int32")


def _count_leading(length: Expr, longest: int, holds: Callable[[Expr], Expr]) -> Expr:
    """A binary search: how many of the first `length` positions satisfy `holds`, which starts true and turns false."""
    count = constant(0, "int32")
    for bit in reversed(range(longest.bit_length())):
        trial = count + (1 << bit)
        count = where((trial <= length) & holds(call("maximum", call("minimum", trial, length) - 1, 0)), trial, count)
    return count


def _merge(graph: ComputeGraph, keys: Value, order: Value, run: int) -> Value:
    """Join pairs of sorted runs. Each element finds its place by searching the other run."""
    length, ordered = keys.shape[1], take(graph, keys, order, must_store=True)

    def write(index: Shape) -> tuple[Shape, Expr]:
        row, position = index
        pair_start, is_second = position // (2 * run) * (2 * run), position // run % 2
        other_start = pair_start + (1 - is_second) * run
        other_length = call("minimum", call("maximum", number(length - other_start), 0), run)

        def goes_before(other: Expr) -> Expr:
            key = ordered[row, at(call("minimum", number(other_start) + other, number(length - 1)), length)]
            return where(below(0, is_second), key <= ordered[index], key < ordered[index])

        place = number(pair_start + position % run) + _count_leading(other_length, run, goes_before)
        return (row, at(place, length)), order[index]

    return graph.scatter(order, order.shape, write)


def stable_order(graph: ComputeGraph, keys: Value, wanted: Size | None = None) -> Value:
    """The int32 positions that sort each row of integer `keys` [rows, length], or the first `wanted` of them."""
    rows, length = keys.shape
    order: Value = graph.add(Sort(keys.shape, "int32", keys))
    if isinstance(wanted, int) and isinstance(length, int) and 0 < 4 * wanted <= SORT_BLOCK < length:
        # Only the head of each block can be among the first.
        count = length // SORT_BLOCK * wanted + min(wanted, length % SORT_BLOCK)
        heads = graph.map((rows, count), lambda i: order[i[0], i[1] // wanted * SORT_BLOCK + i[1] % wanted])
        return take(graph, heads, stable_order(graph, take(graph, keys, heads), wanted))
    run = SORT_BLOCK
    while run < min(limits(length)[1], 2**30):
        order, run = _merge(graph, keys, order, run), 2 * run
    return order if wanted is None else narrow(graph, order, 1, 0, wanted)


@register_aten("sort sort.stable topk")
def sort(graph: ComputeGraph, args: Args) -> Sequence[Value]:
    value, axis = at_least_1d(graph, args.self), axis_of(args.dim, args.self.rank)
    *outer, length = (moved := as_rows(graph, value, [axis])).shape
    rows, descending = graph.reshape(moved, (product(outer), length)), args.get("descending", args.get("largest"))
    keys = graph.map(rows.shape, lambda index: ~sort_key(rows[index]) if descending else sort_key(rows[index]))
    wanted = args.result.shape[axis] if "k" in args.named and args.self.rank else None
    order = stable_order(graph, keys, wanted)
    return [
        as_type(graph, last_axis_to(graph, graph.reshape(result, (*outer, order.shape[1])), axis), kind)
        for result, kind in zip((take(graph, rows, order), order), args.results, strict=True)
    ]


@register_aten("searchsorted.Tensor bucketize.Tensor")
def search_sorted(graph: ComputeGraph, args: Args) -> Value:
    rows, values = args.get("sorted_sequence", args.get("boundaries")), args.self
    require(args.get("sorter") is None and rows.numel != 0, "it needs a sorted sequence that is not empty")
    length, dtype = rows.shape[-1], promote(rows.dtype, values.dtype)
    right = args.right or args.get("side") == "right"

    def element(index: Shape) -> Expr:
        wanted = values[index].to(dtype).to(math_dtype(dtype))

        def goes_before(position: Expr) -> Expr:
            entry = rows[(*index[: rows.rank - 1], at(position, length))].to(dtype).to(math_dtype(dtype))
            return ~(entry > wanted if right else entry >= wanted)

        return _count_leading(number(length), limits(length)[1], goes_before).to(args.result.dtype)

    return graph.map(args.result.shape, element)
