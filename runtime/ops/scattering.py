"""Writes at positions that come from data.

Several picks may name one position. Float atomics would make the result depend on timing, so the picks are combined
first, and the last one for each position writes.
"""

from collections.abc import Callable
from typing import Any

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.dtypes import FLOATS, math_dtype
from vkdelegate.runtime.graph.expr import Expr, call, number, where
from vkdelegate.runtime.graph.index import Shape, Size, flatten, limits, product, typical, unflatten
from vkdelegate.runtime.graph.values import State, Value
from vkdelegate.runtime.ops.common import as_type, at_least_1d, axis_of, fold, identity, replaced
from vkdelegate.runtime.ops.gathering import Indexing, checked
from vkdelegate.runtime.ops.sorting import at, stable_order
from vkdelegate.runtime.registry import Args, register_aten

# Up to this much work, comparing every pair of picks takes fewer dispatches than sorting them.
_MAX_PAIRWISE_WORK = 1 << 22
_COMBINE = {
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "multiply",
    "multiply": "multiply",
    "amax": "maximum",
    "amin": "minimum",
}


def _pairwise(graph: ComputeGraph, places: Value, updates: Value, combine: str | None) -> tuple[Value, Value, Value]:
    (count,) = places.shape
    if count == 1:
        return places, updates, graph.full((1,), True, "bool")
    if ("is last", places) not in graph.shared:
        later = graph.map((count, count), lambda i: where(places[i[:1]].equals(places[i[1:]]), number(i[1]), 0))
        last = fold(graph, later, "maximum")
        graph.shared["is last", places] = graph.map((count,), lambda i: last[i].equals(number(i[0])))
    if combine:
        start, single = identity(combine, updates.dtype), updates
        terms = graph.map(
            (*updates.shape, count),
            lambda i: where(places[i[1:2]].equals(places[i[3:]]), single[i[0], i[3], i[2]], start),
        )
        updates = fold(graph, terms, combine)
    return places, updates, graph.shared["is last", places]


def _by_sorting(graph: ComputeGraph, places: Value, updates: Value, combine: str | None) -> tuple[Value, Value, Value]:
    (count,) = places.shape
    order = stable_order(graph, graph.reshape(places, (1, count)))
    ordered = graph.map((count,), lambda i: places[at(order[0, i[0]], count),], must_store=True)
    totals: Value = graph.map(updates.shape, lambda i: updates[i[0], at(order[0, i[1]], count), i[2]])

    def widen(partial: Value, reach: int) -> Value:
        """From totals over `reach` picks to totals over four times as many."""
        assert combine

        def element(index: Shape) -> Expr:
            total = partial[index]
            for back in (reach, 2 * reach, 3 * reach):
                same = ordered.get([index[1] - back], -1).equals(ordered[index[1:2]])
                total = where(same, call(combine, partial.get(replaced(index, 1, index[1] - back), 0), total), total)
            return total

        return graph.map(partial.shape, element, must_store=True)

    reach = 1
    while combine and reach < min(limits(count)[1], 2**29):
        totals, reach = widen(totals, reach), 4 * reach
    return ordered, totals, graph.map((count,), lambda i: ~ordered.get([i[0] + 1], -1).equals(ordered[i]))


def _write(
    graph: ComputeGraph,
    base: Value,
    places: Value,
    updates: Value,
    target: Callable[[Size, Expr, Size], Shape],
    combine: str | None,
    *,
    include_base: bool = True,
) -> Value:
    """Write `updates` [outer, pick, inner] at `target(outer, places[pick], inner)`."""
    if updates.numel == 0:
        return base
    updates = graph.cast(updates, math_dtype(base.dtype) if combine else base.dtype)
    work = typical(places.numel * (updates.numel if combine else places.numel))
    places, updates, is_last = (_pairwise if work <= _MAX_PAIRWISE_WORK else _by_sorting)(
        graph, places, updates, combine
    )

    def write(index: Shape) -> tuple[Shape, Expr]:
        position, update = target(index[0], places[index[1:2]], index[2]), updates[index]
        return position, call(combine, base[position].to(update.dtype), update) if combine and include_base else update

    return graph.scatter(base, updates.shape, write, lambda index: is_last[index[1:2]])


def _put(graph: ComputeGraph, indexing: Indexing, values: Value, combine: str | None, *, wraps: bool = True) -> Value:
    base, picks, first = indexing.value, indexing.picks, indexing.first
    kept, indexed = [base.shape[axis] for axis in indexing.kept_axes], [base.shape[axis] for axis in indexing.tensors]
    key = ("places", wraps, *indexed, *indexing.tensors.values())
    if key not in graph.shared:
        graph.shared[key] = graph.map(
            (product(picks),),
            lambda i: number(flatten(indexing.positions(graph, unflatten(i[0], picks), from_end=wraps), indexed)),
        )
    shape = indexing.arrange(kept, picks)
    values = graph.expand(graph.reshape(values, values.shape[max(0, values.rank - len(shape)) :]), shape)
    updates = graph.reshape(values, (product(kept[:first]), product(picks), product(kept[first:])))

    def target(outer: Size, place: Expr, inner: Size) -> Shape:
        others = (*unflatten(outer, kept[:first]), *unflatten(inner, kept[first:]))
        return indexing.index(others, unflatten(at(place, product(indexed)), indexed))

    places = graph.shared[key]
    result = _write(graph, base, places, updates, target, combine)
    if isinstance(base, State) and places.numel == 1 and not combine:

        def overlaid(index: Shape) -> Expr:
            others = [index[axis] for axis in indexing.kept_axes]
            is_new = number(flatten([index[axis] for axis in indexing.tensors], indexed)).equals(places[0,])
            row = updates[flatten(others[:first], kept[:first]), 0, flatten(others[first:], kept[first:])].to(
                base.dtype
            )
            return where(is_new, row, base[index])

        graph.overlays[result] = overlay = graph.map(base.shape, overlaid)
        overlay.repeated = updates
    return result


@register_aten("index_put _unsafe_index_put")
def index_put(graph: ComputeGraph, args: Args) -> Value:
    base, indexing, values = args.self, Indexing.of(args), args.values
    require(0 < len(indexing.tensors) <= 4, "it needs between one and four index tensors")
    (axis, mask), *others = indexing.tensors.items()
    if mask.dtype == "bool" and not others and values.numel == 1:
        value = values[(0,) * values.rank].to(base.dtype)
        return graph.map(
            base.shape,
            lambda i: where(mask[i[axis : axis + mask.rank]], base[i] + value if args.accumulate else value, base[i]),
        )
    return _put(graph, indexing, values, "add" if args.accumulate else None)


@register_aten("index_copy index_add")
def index_copy(graph: ComputeGraph, args: Args) -> Value:
    base, positions, alpha = at_least_1d(graph, args.self), at_least_1d(graph, args.index), args.get("alpha")
    source = given = at_least_1d(graph, args.source)
    if alpha not in (None, 1):
        dtype = math_dtype(base.dtype)
        source = graph.map(given.shape, lambda index: given[index].to(dtype) * number(alpha, dtype))
    indexing = Indexing(base, {axis_of(args.dim, base.rank): positions})
    return as_type(graph, _put(graph, indexing, source, None if alpha is None else "add", wraps=False), args.result)


@register_aten("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two")
def scatter(graph: ComputeGraph, args: Args) -> Value:
    base, positions = at_least_1d(graph, args.self), at_least_1d(graph, args.index)
    if positions.numel == 0:
        return as_type(graph, base, args.result)
    axis, include_base = axis_of(args.dim, base.rank), args.get("include_self", True)
    reduction = args.get("reduce", "sum" if graph.operator == "aten.scatter_add.default" else None)

    def place(index: Shape) -> Expr:
        pick = unflatten(index[0], positions.shape)
        position = replaced(pick, axis, checked(graph, positions[pick], base.shape[axis]))
        return number(flatten(position, base.shape))

    places = graph.map((positions.numel,), place)

    def into(target: Value, source: Any) -> Value:
        tensor = at_least_1d(graph, source) if isinstance(source, Value) else None
        updates = graph.map(
            (1, positions.numel, 1),
            lambda i: tensor[unflatten(i[1], positions.shape)] if tensor else number(source, target.dtype),
        )
        return _write(
            graph,
            target,
            places,
            updates,
            lambda _, place, __: unflatten(at(place, base.numel), base.shape),
            reduction and _COMBINE[reduction],
            include_base=include_base,
        )

    result = totals = into(base, args.get("src", args.get("value")))
    if reduction == "mean":
        counts = into(graph.full(base.shape, 1, "int32"), 1)
        divide, dtype = "preciseDivide" if base.dtype in FLOATS else "floorDivide", math_dtype(base.dtype)
        result = graph.map(base.shape, lambda index: call(divide, totals[index].to(dtype), counts[index].to(dtype)))
    return as_type(graph, result, args.result)
