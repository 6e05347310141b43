"""Softmax and the norms. Their statistics are always float32."""

from collections.abc import Sequence

import numpy as np

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.expr import Expr, call, number, where
from vkdelegate.runtime.graph.index import Shape, product
from vkdelegate.runtime.graph.values import RmsNorm, Value, element, statistic
from vkdelegate.runtime.ops.common import (
    as_rows,
    as_type,
    at_least_1d,
    axis_of,
    fold,
    is_long,
    last_axis_to,
    moments,
    stage,
)
from vkdelegate.runtime.registry import Args, register_aten

_X, _FIRST, _SECOND = element("float32"), statistic(0, "float32"), statistic(1, "float32")


def _softmax_of(x: Expr, peak: Expr, total: Expr, kind: str) -> Expr:
    if kind == "log":
        return x - peak - call("logarithm", total)
    weight = call("exponential", x - peak) / total
    return where(peak.equals(float("-inf")), 0, weight) if kind == "safe" else weight


def softmax(graph: ComputeGraph, rows: Value, kind: str) -> Value:
    """Over the last axis. `kind` is "plain", "log", or "safe", which gives zeros for a row that is masked whole."""
    rows = graph.cast(rows, "float32")
    if is_long(rows):
        peak = fold(graph, rows, "maximum")
        total = fold(graph, graph.map(rows.shape, lambda i: call("exponential", rows[i] - peak[i[:-1]])), "add")
        return graph.map(rows.shape, lambda i: _softmax_of(rows[i], peak[i[:-1]], total[i[:-1]], kind))
    stages = [stage("maximum", _X), stage("add", call("exponential", _X - _FIRST))]
    return graph.rows(rows, stages, _softmax_of(_X, _FIRST, _SECOND, kind), per_element=True)


def _register_softmax(overloads: str, kind: str) -> None:
    @register_aten(overloads)
    def build(graph: ComputeGraph, args: Args) -> Value:
        value, axis = at_least_1d(graph, graph.cast(args.self, args.result.dtype)), axis_of(args.dim, args.self.rank)
        return as_type(
            graph, last_axis_to(graph, softmax(graph, as_rows(graph, value, [axis]), kind), axis), args.result
        )


_register_softmax("softmax.int _softmax", "plain")
_register_softmax("log_softmax.int _log_softmax", "log")
_register_softmax("_safe_softmax", "safe")


def _affine(graph: ComputeGraph, value: Value, args: Args, shape: Shape) -> Value:
    """Scale and shift, where the parameters broadcast as `shape`."""
    weight, bias = (args.get(name) and graph.reshape(args.get(name), shape) for name in ("weight", "bias"))

    def apply(index: Shape) -> Expr:
        result = value[index]
        if weight:
            result = result * graph.broadcast_read(weight, index, value.shape).to("float32")
        if bias:
            result = result + graph.broadcast_read(bias, index, value.shape).to("float32")
        return result.to(args.result.dtype)

    return graph.map(value.shape, apply)


def _statistics(graph: ComputeGraph, rows: Value, epsilon: float) -> tuple[Value, Value]:
    """Each row's mean and inverse standard deviation."""
    count = number(rows.shape[-1], "float32")
    return moments(graph, rows, lambda squares: call("inverseRoot", squares / count + epsilon))


def _trailing_rows(graph: ComputeGraph, args: Args) -> tuple[Value, Shape]:
    value, count = graph.cast(args.input, "float32"), len(args.normalized_shape)
    return as_rows(graph, value, range(value.rank - count, value.rank)), value.shape[value.rank - count :]


@register_aten("layer_norm native_layer_norm")
def layer_norm(graph: ComputeGraph, args: Args) -> Sequence[Value]:
    rows, shape = _trailing_rows(graph, args)
    require(rows.shape[-1] != 0, "it normalizes over no elements")
    count, (mean, scale) = number(rows.shape[-1], "float32"), _statistics(graph, rows, args.eps)
    normal: Value
    if is_long(rows):
        normal = graph.map(rows.shape, lambda index: (rows[index] - mean[index[:-1]]) * scale[index[:-1]])
    else:
        centred = _X - _FIRST / count
        result = centred * call("inverseRoot", _SECOND / count + args.eps)
        normal = graph.rows(rows, [stage("add", _X), stage("add", centred * centred)], result, per_element=True)
    results = _affine(graph, graph.reshape(normal, args.input.shape), args, shape), mean, scale
    return [as_type(graph, value, kind) for value, kind in zip(results, args.results, strict=False)]


@register_aten("rms_norm")
def rms_norm(graph: ComputeGraph, args: Args) -> Value:
    rows, shape = _trailing_rows(graph, args)
    epsilon = args.get("eps", float(np.finfo(np.float32).eps))
    count = number(rows.shape[-1], "float32")
    normal: Value
    if is_long(rows):
        total = fold(graph, graph.map(rows.shape, lambda index: rows[index] * rows[index]), "add")
        normal = graph.map(rows.shape, lambda i: rows[i] * call("inverseRoot", total[i[:-1]] / count + epsilon))
    else:
        normal = graph.rows(
            rows, [stage("add", _X * _X)], _X * call("inverseRoot", _FIRST / count + epsilon), per_element=True
        )
    result = _affine(graph, graph.reshape(normal, args.input.shape), args, shape)
    if len(shape) == 1 and isinstance(shape[0], int) and args.input.dtype == "float32":
        graph.pending_norms[result] = RmsNorm(args.input, _affine(graph, args.input, args, shape), epsilon)
    return result


def _per_channel(value: Value) -> Shape:
    return (value.shape[1],) + (1,) * (value.rank - 2)


@register_aten("group_norm native_group_norm")
def group_norm(graph: ComputeGraph, args: Args) -> Sequence[Value]:
    value, groups = args.input, args.get("group", args.get("num_groups"))
    require(value.numel != 0, "the input is empty")
    width = value.shape[1] // groups
    grouped = graph.reshape(value, (value.shape[0], groups, width, product(value.shape[2:])))
    # Channels go innermost, as a convolution leaves them.
    mean, scale = _statistics(graph, as_rows(graph, grouped, [3, 2]), args.eps)
    normal = graph.map(
        value.shape, lambda i: (value[i].to("float32") - mean[i[0], i[1] // width]) * scale[i[0], i[1] // width]
    )
    results = _affine(graph, normal, args, _per_channel(value)), mean, scale
    return [as_type(graph, result, kind) for result, kind in zip(results, args.results, strict=False)]


@register_aten("_native_batch_norm_legit_no_training")
def batch_norm(graph: ComputeGraph, args: Args) -> Sequence[Value]:
    def normalize(index: Shape) -> Expr:
        value, mean, variance = (
            read.to("float32")
            for read in (args.input[index], args.running_mean[index[1:2]], args.running_var[index[1:2]])
        )
        return call("multiply", value - mean, call("inverseRoot", variance + args.eps))

    unused = [graph.full(kind.shape, 0, kind.dtype) for kind in args.results[1:]]
    return [_affine(graph, graph.map(args.input.shape, normalize), args, _per_channel(args.input)), *unused]
