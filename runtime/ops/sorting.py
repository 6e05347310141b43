"""Sorting, and searching sorted rows."""

import functools
from collections.abc import Callable, Sequence

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.dtypes import FLOATS, math_dtype, promote
from vkdelegate.runtime.graph.expr import Expr, below, call, lookup, number, where
from vkdelegate.runtime.graph.index import Shape, Size, clamp, limits, product
from vkdelegate.runtime.graph.values import SORT_BLOCK, Sort, Value
from vkdelegate.runtime.ops.common import as_rows, as_type, at_least_1d, axis_of, last_axis_to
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


def _count_leading(
    graph: ComputeGraph,
    shape: Shape,
    length: Callable[[Shape], Expr],
    longest: int,
    holds: Callable[[Shape, Expr], Expr],
) -> Value:
    """A binary search at each index: for how many of the first `length` positions `holds` stays true."""

    def try_bit(known: Value, bit: int, index: Shape) -> Expr:
        trial = known[index] + (1 << bit)
        last = call("maximum", call("minimum", trial, length(index)) - 1, 0)
        return where((trial <= length(index)) & holds(index, last), trial, known[index])

    count = graph.full(shape, 0, "int32")
    for bit in reversed(range(longest.bit_length())):
        count = graph.map(shape, functools.partial(try_bit, count, bit))
    return count


def _merge(graph: ComputeGraph, keys: Value, order: Value, run: int) -> Value:
    """Join pairs of sorted runs. Each element finds its place by searching the other run."""
    length, ordered = keys.shape[1], take(graph, keys, order, must_store=True)

    def pair_start(index: Shape) -> Size:
        return index[1] // (2 * run) * (2 * run)

    def other_start(index: Shape) -> Size:
        return pair_start(index) + (1 - index[1] // run % 2) * run

    def goes_before(index: Shape, other: Expr) -> Expr:
        key = ordered[index[0], at(call("minimum", number(other_start(index)) + other, number(length - 1)), length)]
        return where(below(0, index[1] // run % 2), key <= ordered[index], key < ordered[index])

    before = _count_leading(
        graph, order.shape, lambda index: number(clamp(length - other_start(index), 0, run)), run, goes_before
    )
    return graph.scatter(
        order, order.shape, lambda i: ((i[0], at(number(pair_start(i) + i[1] % run) + before[i], length)), order[i])
    )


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
    while run < min(limits(length)[1], 2**29):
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

    def goes_before(index: Shape, position: Expr) -> Expr:
        entry, wanted = (
            read.to(dtype).to(math_dtype(dtype))
            for read in (rows[(*index[: rows.rank - 1], at(position, length))], values[index])
        )
        goes_after: Expr = entry > wanted if right else entry >= wanted
        return ~goes_after

    return graph.cast(
        _count_leading(graph, args.result.shape, lambda _: number(length), limits(length)[1], goes_before),
        args.result.dtype,
    )
