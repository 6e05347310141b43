"""Matrix products, all as one contraction."""

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.dtypes import FLOATS
from vkdelegate.runtime.graph.expr import Expr, call, number
from vkdelegate.runtime.graph.index import Shape, product
from vkdelegate.runtime.graph.values import RmsNorm, Value
from vkdelegate.runtime.ops.common import fold, is_long
from vkdelegate.runtime.registry import Args, register_aten, register_op


def transposed(graph: ComputeGraph, value: Value) -> Value:
    return graph.permute(value, [*range(value.rank - 2), value.rank - 1, value.rank - 2])


def multiply(graph: ComputeGraph, left: Value, right: Value) -> Value:
    """[..., m, k] and [..., n, k] to [..., m, n], with broadcasting. Floats give float32."""
    rank = max(left.rank, right.rank)
    left, right = (graph.reshape(value, (1,) * (rank - value.rank) + value.shape) for value in (left, right))
    batch = tuple(other if size == 1 else size for size, other in zip(left.shape[:-2], right.shape[:-2], strict=True))
    (rows, depth), columns = left.shape[-2:], right.shape[-2]
    if product(right.shape[:-2]) == 1:  # one weight for the whole batch: more rows make better tiles
        left, right = (
            graph.reshape(left, (1, product(batch) * rows, depth)),
            graph.reshape(right, (1, *right.shape[-2:])),
        )
    else:
        left, right = (
            graph.reshape(graph.expand(value, batch + value.shape[-2:]), (product(batch), *value.shape[-2:]))
            for value in (left, right)
        )
    dtype = "float32" if left.dtype in FLOATS else left.dtype
    terms = graph.map(
        (*left.shape[:2], columns, depth),
        lambda i: left[i[0], i[1], i[3]].to(dtype) * right[i[0], i[2], i[3]].to(dtype),
    )
    # Integers have no matrix kernel, and a few very long sums spread better as a reduction.
    is_reduction = dtype != "float32" or (is_long(terms) and 1 in (rows, columns))
    return graph.reshape(
        fold(graph, terms, "add") if is_reduction else graph.contract(left, right), (*batch, rows, columns)
    )


def _finish(graph: ComputeGraph, sums: Value, args: Args, bias: Value | None) -> Value:
    shape, alpha, beta = args.result.shape, args.get("alpha", 1), args.get("beta", 1)
    sums = graph.reshape(sums, shape)

    def element(index: Shape) -> Expr:
        result = sums[index] if alpha == 1 else sums[index] * number(alpha, sums.dtype)
        if bias and beta != 0:
            added = graph.broadcast_read(bias, index, shape).to(sums.dtype)
            result = result + (added if beta == 1 else added * number(beta, sums.dtype))
        return result.to(args.result.dtype)

    return graph.map(shape, element)


@register_aten("linear")
def linear(graph: ComputeGraph, args: Args) -> Value:
    norm = graph.pending_norms.get(args.input)
    if norm and args.weight.rank == 2 and product(args.input.shape[:-1]) == 1:
        # One row: the product sums its squares as it goes, which saves the norm's dispatch.
        scaled, rows = (graph.reshape(value, (1, 1, value.numel)) for value in (norm.scaled, norm.rows))
        weight = graph.reshape(args.weight, (1, *args.weight.shape))
        return _finish(graph, graph.contract(scaled, weight, norm=RmsNorm(rows, scaled, norm.epsilon)), args, args.bias)
    left, right = (
        graph.reshape(value, (product(value.shape[:-1]), value.shape[-1])) for value in (args.input, args.weight)
    )
    return _finish(graph, multiply(graph, left, right), args, args.bias)


@register_aten("mm bmm matmul mv dot addmm baddbmm addmv")
def matmul(graph: ComputeGraph, args: Args) -> Value:
    *bias, left, right = (value for value in args.named.values() if isinstance(value, Value))
    require(left.dtype == right.dtype, "the operands have different types")
    left = left if left.rank > 1 else graph.reshape(left, (1, *left.shape))
    right = transposed(graph, right) if right.rank > 1 else graph.reshape(right, (1, *right.shape))
    return _finish(graph, multiply(graph, left, right), args, bias[0] if bias else None)


@register_op("vkdelegate.dequantize.default")
def dequantize(graph: ComputeGraph, args: Args) -> Value:
    data, group = args.data, args.result.shape[1] // args.scale.shape[1]

    def element(index: Shape) -> Expr:
        row, column = index
        if data.dtype == "uint8":
            code = call("bitAnd", call("shiftRight", data[row, column // 2].to("int32"), number(column % 2 * 4)), 15)
        else:
            code = data[index].to("int32")
        value: Expr = call("smallIntegerToFloat", code, dtype="float32") * args.scale[row, column // group].to(
            "float32"
        )
        if args.offset:
            value = value + args.offset[row, column // group].to("float32")
        return value.to(args.result.dtype)

    return graph.map(args.result.shape, element)
