"""What builders of several families share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.dtypes import extremes, math_dtype
from vkdelegate.runtime.graph.expr import Expr, call, number, where
from vkdelegate.runtime.graph.index import Shape, Size, at_most, ceil_divide, product, typical
from vkdelegate.runtime.graph.values import Stage, Value, column, element, row, statistic
from vkdelegate.runtime.registry import TensorType

# A longer row is folded in parts first, unless there are enough rows to fill a device.
_LONG_ROW = 16384
_MANY_ROWS = 512
_PART_LENGTH = 4096


def axis_of(dim: int, rank: int) -> int:
    require(-max(rank, 1) <= dim < max(rank, 1), f"dimension {dim} is out of range")
    return dim % max(rank, 1)


def axes_of(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """No dimensions means all of them. A 0-dim tensor has none."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({axis_of(dim, rank) for dim in listed}) if rank else []


def replaced(index: Sequence[Size], axis: int, *parts: Size) -> Shape:
    return (*index[:axis], *parts, *index[axis + 1 :])


def static(size: Any, what: str) -> int:
    require(isinstance(size, int), f"{what} must not be dynamic")
    return int(size)


def from_end(position: Size, size: Size) -> Size:
    """Python's negative indices."""
    require(at_most(0, position) or at_most(position, -1), "a dynamic position may have either sign")
    return position if at_most(0, position) else position + size


def per_axis(values: int | Sequence[int], count: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return [static(value, "a window") for value in (listed * count if len(listed) == 1 else listed)]


def operand(graph: ComputeGraph, value: Any, index: Shape, shape: Shape, dtype: str) -> Expr:
    """An element of a tensor that broadcasts to `shape`, or a scalar, ready for arithmetic in `dtype`."""
    if isinstance(value, Value):
        return graph.broadcast_read(value, index, shape).to(dtype).to(math_dtype(dtype))
    return number(value, math_dtype(dtype))


def as_type(graph: ComputeGraph, value: Value, kind: TensorType) -> Value:
    return graph.cast(graph.reshape(value, kind.shape), kind.dtype)


def at_least_1d(graph: ComputeGraph, value: Value) -> Value:
    return value if value.rank else graph.reshape(value, (1,))


def as_rows(graph: ComputeGraph, value: Value, axes: Sequence[int]) -> Value:
    """The other axes, then `axes` merged into one."""
    kept = [axis for axis in range(value.rank) if axis not in axes]
    shape = [*(value.shape[axis] for axis in kept), product(value.shape[axis] for axis in axes)]
    return graph.reshape(graph.permute(value, [*kept, *axes]), shape)


def last_axis_to(graph: ComputeGraph, value: Value, axis: int) -> Value:
    order = list(range(value.rank - 1))
    return graph.permute(value, [*order[:axis], value.rank - 1, *order[axis:]])


def identity(combine: str, dtype: str) -> float:
    low, high = extremes(dtype)
    return {"add": 0, "multiply": 1, "maximum": low, "minimum": high, "logAddExp": -math.inf}[combine]


def stage(combine: str, term: Expr) -> Stage:
    return Stage(combine, identity(combine, term.dtype), term)


def is_long(rows: Value) -> bool:
    """Whether one workgroup a row would leave most of a device idle for long."""
    length, count = typical(rows.shape[-1]), typical(product(rows.shape[:-1]))
    return length > _LONG_ROW and (count < _MANY_ROWS or length > _LONG_ROW * 64)


def in_parts(graph: ComputeGraph, rows: Value, padding: float, length: int = _PART_LENGTH) -> Value:
    """[..., n] as [..., parts, length]."""
    shape = (*rows.shape[:-1], ceil_divide(rows.shape[-1], length), length)
    return graph.map(shape, lambda index: rows.get((*index[:-2], index[-2] * length + index[-1]), padding))


def fold(graph: ComputeGraph, rows: Value, combine: str) -> Value:
    """Reduce the last axis. Floats are folded, and returned, as float32."""
    dtype = math_dtype(rows.dtype)
    rows = graph.cast(rows, dtype)
    if is_long(rows):
        return fold(graph, fold(graph, in_parts(graph, rows, identity(combine, dtype)), combine), combine)
    return graph.rows(rows, [stage(combine, element(dtype))], statistic(0, dtype), per_element=False)


def matches(value: Expr, best: Expr) -> Expr:
    """Equality under which NaN is equal to itself."""
    return value.equals(best) | call("isNan", value, dtype="bool") if value.dtype == "float32" else value.equals(best)


def first_extreme(graph: ComputeGraph, rows: Value, combine: str) -> Value:
    """The int32 position of each row's first maximum or minimum."""
    dtype, nowhere = math_dtype(rows.dtype), extremes("int32")[1]
    rows = graph.cast(rows, dtype)
    if is_long(rows):
        best = fold(graph, rows, combine)
        found = graph.map(rows.shape, lambda i: where(matches(rows[i], best[i[:-1]]), number(i[-1]), nowhere))
        return fold(graph, found, "minimum")
    position = where(matches(element(dtype), statistic(0, dtype)), column(), nowhere)
    stages = [stage(combine, element(dtype)), stage("minimum", position)]
    return graph.rows(rows, stages, statistic(1, "int32"), per_element=False)


def moments(graph: ComputeGraph, rows: Value, spread: Callable[[Expr], Expr]) -> tuple[Value, Value]:
    """The mean of each row, and `spread` of its sum of squared deviations, in float32. It reads the rows once."""
    rows, length = graph.cast(rows, "float32"), rows.shape[-1]
    value, total, squares = element("float32"), statistic(0, "float32"), statistic(1, "float32")
    mean = total / number(length, "float32")
    term, square = value, _squared(value - mean)
    if is_long(rows):

        def count(part: Expr) -> Expr:
            return call("minimum", number(length) - part * _PART_LENGTH, _PART_LENGTH)

        own_square = where(column() < count(row()), _squared(value - total / count(row()).to("float32")), 0)
        parts = graph.summaries(
            in_parts(graph, rows, 0), [stage("add", value), stage("add", own_square)], total, squares
        )
        # Sums and squares alternate. A part adds its own squares, and those of its mean's distance from the row's.
        rows = graph.reshape(parts, (*rows.shape[:-1], product(parts.shape[-2:])))
        is_sum, size = call("bitAnd", column(), 1).equals(0), count(call("shiftRight", column(), 1)).to("float32")
        term, square = where(is_sum, value, 0), where(is_sum, size * _squared(value / size - mean), value)
    both = graph.summaries(rows, [stage("add", term), stage("add", square)], mean, spread(squares))
    return graph.map(both.shape[:-1], lambda i: both[(*i, 0)]), graph.map(both.shape[:-1], lambda i: both[(*i, 1)])


def _squared(value: Expr) -> Expr:
    return value * value
