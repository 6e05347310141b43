"""Reductions and running folds."""

import math
from collections.abc import Sequence

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.dtypes import math_dtype
from vkdelegate.runtime.graph.expr import Expr, call, number, where
from vkdelegate.runtime.graph.index import Shape, product
from vkdelegate.runtime.graph.values import Scan, Value
from vkdelegate.runtime.ops.common import (
    as_rows,
    as_type,
    at_least_1d,
    axes_of,
    axis_of,
    first_extreme,
    fold,
    identity,
    in_parts,
    is_long,
    last_axis_to,
    matches,
    moments,
)
from vkdelegate.runtime.ops.views import narrow
from vkdelegate.runtime.registry import Args, register_aten


def _rows(graph: ComputeGraph, args: Args, dtype: str | None = None) -> Value:
    value = graph.cast(args.self, dtype or args.self.dtype)
    return as_rows(graph, value, axes_of(args.get("dim"), value.rank))


def _register_fold(overloads: str, combine: str) -> None:
    @register_aten(overloads)
    def reduce(graph: ComputeGraph, args: Args) -> Value:
        return as_type(graph, fold(graph, _rows(graph, args, args.result.dtype), combine), args.result)


_register_fold("sum sum.dim_IntList", "add")
_register_fold("prod prod.dim_int", "multiply")
_register_fold("amax max", "maximum")
_register_fold("amin min", "minimum")


def _register_logic(overloads: str, combine: str) -> None:
    @register_aten(overloads)
    def reduce(graph: ComputeGraph, args: Args) -> Value:
        # Unlike the other reductions, these take an empty list to mean no dimensions.
        truths = (
            graph.cast(args.self, "bool") if args.get("dim") == [] else fold(graph, _rows(graph, args, "bool"), combine)
        )
        return as_type(graph, truths, args.result)


_register_logic("any any.dim any.dims", "maximum")
_register_logic("all all.dim all.dims", "minimum")


@register_aten("mean mean.dim")
def mean(graph: ComputeGraph, args: Args) -> Value:
    rows = _rows(graph, args, args.result.dtype)
    total = fold(graph, rows, "add")
    return as_type(graph, graph.map(total.shape, lambda i: total[i] / number(rows.shape[-1], "float32")), args.result)


@register_aten("var.correction var.dim var_mean.correction")
def variance(graph: ComputeGraph, args: Args) -> Sequence[Value]:
    rows, correction = _rows(graph, args), args.get("correction", args.get("unbiased", True))
    freedom = call("maximum", number(rows.shape[-1], "float32") - number(correction, "float32"), 0)
    results = moments(graph, rows, lambda squares: squares / freedom)[::-1]
    return [as_type(graph, value, kind) for value, kind in zip(results, args.results, strict=False)]


def _register_extreme(name: str, combine: str) -> None:
    @register_aten(f"arg{name} {name}.dim")
    def extreme(graph: ComputeGraph, args: Args) -> Sequence[Value]:
        rows = _rows(graph, args)
        values = [as_type(graph, fold(graph, rows, combine), args.result)] if len(args.results) == 2 else []
        return [*values, as_type(graph, first_extreme(graph, rows, combine), args.results[-1])]


_register_extreme("max", "maximum")
_register_extreme("min", "minimum")


def norm(graph: ComputeGraph, rows: Value, order: float) -> Value:
    def term(index: Shape) -> Expr:
        size = call("abs", rows[index].to("float32"))
        if order == 0:
            return (~size.equals(0)).to("float32")
        return size if order == 1 or math.isinf(order) else size * size if order == 2 else call("power", size, order)

    total = fold(graph, graph.map(rows.shape, term), {math.inf: "maximum", -math.inf: "minimum"}.get(order, "add"))
    if order in (0, 1) or math.isinf(order):
        return total
    return graph.map(
        total.shape, lambda i: call("squareRoot", total[i]) if order == 2 else call("power", total[i], 1 / order)
    )


@register_aten("linalg_vector_norm")
def vector_norm(graph: ComputeGraph, args: Args) -> Value:
    require(args.self.numel != 0 or math.isfinite(args.ord), "the input is empty")
    return as_type(graph, norm(graph, _rows(graph, args), args.ord), args.result)


@register_aten("_cdist_forward")
def distances(graph: ComputeGraph, args: Args) -> Value:
    *batch, rows, columns = args.result.shape
    first, second = (graph.expand(value, (*batch, *value.shape[-2:])) for value in (args.x1, args.x2))
    differences = graph.map(
        (*batch, rows, columns, first.shape[-1]), lambda i: first[(*i[:-2], i[-1])] - second[(*i[:-3], *i[-2:])]
    )
    return graph.cast(norm(graph, differences, args.p), args.result.dtype)


def scan(graph: ComputeGraph, rows: Value, combine: str) -> Value:
    """The running fold along the last axis. Floats are folded, and returned, as float32."""
    dtype, length = math_dtype(rows.dtype), rows.shape[-1]
    rows, start = graph.cast(rows, dtype), identity(combine, dtype)
    if is_long(rows):
        parts = in_parts(graph, rows, start)
        within, totals = scan(graph, parts, combine), scan(graph, fold(graph, parts, combine), combine)
        whole = graph.map(parts.shape, lambda i: call(combine, totals.get((*i[:-2], i[-2] - 1), start), within[i]))
        return narrow(
            graph, graph.reshape(whole, (*rows.shape[:-1], product(parts.shape[-2:]))), rows.rank - 1, 0, length
        )
    flat = graph.reshape(rows, (product(rows.shape[:-1]), length))
    return graph.reshape(graph.add(Scan(flat.shape, dtype, flat, combine, start)), rows.shape)


def _register_scan(overloads: str, combine: str) -> None:
    @register_aten(overloads)
    def running(graph: ComputeGraph, args: Args) -> Sequence[Value]:
        value, axis = at_least_1d(graph, graph.cast(args.self, args.result.dtype)), axis_of(args.dim, args.self.rank)
        rows = as_rows(graph, value, [axis])
        results = [best := scan(graph, rows, combine)]
        if len(args.results) == 2:
            found = graph.map(rows.shape, lambda i: where(matches(rows[i].to(best.dtype), best[i]), number(i[-1]), 0))
            results.append(scan(graph, found, "maximum"))
        return [
            as_type(graph, last_axis_to(graph, result, axis), kind)
            for result, kind in zip(results, args.results, strict=True)
        ]


_register_scan("cumsum", "add")
_register_scan("cumprod", "multiply")
_register_scan("logcumsumexp", "logAddExp")
_register_scan("cummax", "maximum")
_register_scan("cummin", "minimum")
