"""Scaled dot-product attention."""

import math

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.expr import Expr, below, constant, where
from vkdelegate.runtime.graph.index import Shape, product
from vkdelegate.runtime.graph.values import Attention, Value
from vkdelegate.runtime.ops.common import as_type, static
from vkdelegate.runtime.ops.matmul import multiply, transposed
from vkdelegate.runtime.ops.normalization import softmax
from vkdelegate.runtime.registry import Args, register_aten

# Wider heads do not fit the least shared memory that Vulkan promises.
_MAX_FUSED_FEATURES = 128


def _bias(graph: ComputeGraph, args: Args, shape: Shape) -> Value | None:
    def element(index: Shape) -> Expr:
        bias = graph.broadcast_read(args.attn_mask, index, shape) if args.attn_mask else constant(0, "float32")
        bias = where(bias, constant(0, "float32"), -math.inf) if bias.dtype == "bool" else bias.to("float32")
        return where(below(index[-1], index[-2] + 1), bias, -math.inf) if args.is_causal else bias

    return graph.map(shape, element) if args.attn_mask or args.is_causal else None


def _per_head(graph: ComputeGraph, value: Value, batch: Shape) -> Value:
    """[..., heads, position, feature] with the heads repeated and the batch broadcast, as four dimensions."""
    if value.rank > 2 and value.shape[-3] not in (1, batch[-1]):
        grouped, group = value, batch[-1] // value.shape[-3]
        value = graph.map(
            (*value.shape[:-3], batch[-1], *value.shape[-2:]), lambda i: grouped[(*i[:-3], i[-3] // group, *i[-2:])]
        )
    return graph.reshape(
        graph.expand(value, (*batch, *value.shape[-2:])), (product(batch[:-1]), batch[-1], *value.shape[-2:])
    )


@register_aten("scaled_dot_product_attention")
def attention(graph: ComputeGraph, args: Args) -> Value:
    require(args.dropout_p == 0, "dropout is random")
    batch = args.result.shape[:-2] or (1,)
    # With the new row laid over the cache, a decoder's attention need not wait for that row to be written.
    query, key, value = (
        _per_head(graph, graph.overlays.get(operand, operand), batch) for operand in (args.query, args.key, args.value)
    )
    features, value_features = static(query.shape[3], "the head size"), static(value.shape[3], "the head size")
    scale = float(args.get("scale", 1 / math.sqrt(max(1, features))))
    bias = _bias(graph, args, (*batch, query.shape[2], key.shape[2]))
    bias = bias and graph.reshape(bias, (*query.shape[:3], key.shape[2]))

    if 0 < features <= _MAX_FUSED_FEATURES and value_features <= _MAX_FUSED_FEATURES and key.shape[2] != 0:
        fused = Attention((*query.shape[:3], value_features), "float32", query, key, value, bias, scale)
        return as_type(graph, graph.add(fused), args.result)
    products = multiply(graph, query, key)
    scores = graph.map(products.shape, lambda i: products[i] * scale + bias[i] if bias else products[i] * scale)
    weights = graph.cast(softmax(graph, scores, "safe"), value.dtype)
    return as_type(graph, multiply(graph, weights, transposed(graph, value)), args.result)
