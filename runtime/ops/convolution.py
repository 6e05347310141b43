"""Convolution in 1, 2 and 3 dimensions: an implicit matrix product, or a window sum when each channel is a group."""

from collections.abc import Sequence
from dataclasses import dataclass

from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.dtypes import FLOATS
from vkdelegate.runtime.graph.expr import TRUE, Expr, Operand, below, guard
from vkdelegate.runtime.graph.index import Shape, Size, flatten, product, typical, unflatten
from vkdelegate.runtime.graph.values import Constant, Value
from vkdelegate.runtime.ops.common import fold, per_axis, static
from vkdelegate.runtime.registry import Args, register_aten


@dataclass(frozen=True)
class Window:
    """Where each tap of a sliding window falls."""

    size: Sequence[Size]
    stride: Sequence[int]
    padding: Sequence[Size]
    dilation: Sequence[int]
    transposed: bool = False

    def positions(self, place: Sequence[Size], tap: Sequence[Size]) -> list[Size]:
        axes = zip(place, tap, self.stride, self.padding, self.dilation, strict=True)
        return [at * stride + step * dilation - padding for at, step, stride, padding, dilation in axes]

    def read(
        self, value: Value, leading: Sequence[Size], place: Sequence[Size], tap: Sequence[Size], outside: Operand
    ) -> Expr:
        if not self.transposed:
            return value.get((*leading, *self.positions(place, tap)), outside)
        lands, source = TRUE, []
        for at, step, stride, padding, dilation in zip(
            place, tap, self.stride, self.padding, self.dilation, strict=True
        ):
            spread = at + padding - step * dilation
            lands &= below(spread % stride, 1)
            source.append(spread // stride)
        return guard(lands, value.get((*leading, *source), outside), outside)


def _window(args: Args) -> Window:
    size = args.weight.shape[2:]
    stride, dilation = per_axis(args.stride, len(size)), per_axis(args.dilation, len(size))
    if isinstance(args.padding, str):
        padding = [
            (count - 1) * gap // 2 if args.padding == "same" else 0 for count, gap in zip(size, dilation, strict=True)
        ]
    else:
        padding = per_axis(args.padding, len(size))
    return Window(size, stride, padding, dilation, args.get("transposed", "output_padding" in args.named))


def _depthwise(graph: ComputeGraph, value: Value, weight: Value, window: Window, shape: Shape) -> Value:
    multiplier = shape[1] // value.shape[1]
    taps = graph.permute(weight, [*range(2, weight.rank), 0, 1])

    def term(index: Shape) -> Expr:
        (batch, channel, *place), tap = index[:-1], unflatten(index[-1], window.size)
        source = window.read(value, (batch, channel // multiplier), place, tap, 0)
        filter_ = (channel // multiplier, channel % multiplier) if window.transposed else (channel, 0)
        return source.to("float32") * taps[(*tap, *filter_)].to("float32")

    products = graph.map((*shape, product(window.size)), term)
    products.is_depthwise = True
    return fold(graph, products, "add")


def _aligned(
    graph: ComputeGraph, value: Value, weight: Value, window: Window, places: Shape
) -> tuple[Value, Value, Window]:
    """The same convolution on a channels-last copy that is padded so that every load is wide.

    It takes one more pass, unless a convolution before it can write the copy as its epilogue.
    """
    chunk, channels = (
        8 if graph.precision == "fp16" or value.dtype == "float16" else 4,
        static(value.shape[1], "the channel count"),
    )
    # An image's few channels share a load with the next pixel's, if each window starts on an even one.
    in_pairs = 2 * channels <= chunk and window.stride[-1] % 2 == 0 and window.dilation[-1] == 1
    wide = chunk // 2 if in_pairs else -(-channels // chunk) * chunk
    before, image = [0] * len(places), value.shape[2:]
    if in_pairs:  # a load may then straddle an edge, so the zeros around the image go into the copy
        size = (*window.size[:-1], window.size[-1] + window.size[-1] % 2)
        before, window = list(map(typical, window.padding)), Window(size, window.stride, before, window.dilation)
        image = tuple(
            last + 1 for last in window.positions([count - 1 for count in places], [count - 1 for count in size])
        )
    to_last = [0, *range(2, value.rank), 1]
    to_first = [0, value.rank - 1, *range(1, value.rank - 1)]
    value = graph.pad(graph.permute(value, to_last), [0, *before, 0], (value.shape[0], *image, wide))
    weight = graph.pad(graph.permute(weight, to_last), [0] * weight.rank, (weight.shape[0], *window.size, wide))
    return graph.permute(value, to_first), graph.permute(weight, to_first), window


def _implicit_product(
    graph: ComputeGraph, value: Value, weight: Value, window: Window, shape: Shape, groups: int
) -> Value:
    # Patches that tile the image, as a vision transformer's do, are read along its rows.
    channels_last = (
        static(value.shape[1], "the channel count") >= 8
        or list(window.size) != list(window.stride)
        or any(window.padding)
    )
    is_plain = groups == 1 and not window.transposed and isinstance(weight, Constant)
    if channels_last and is_plain and value.shape[1] % 8 and value.shape[1] != 1 and product(window.size) != 1:
        value, weight, window = _aligned(graph, value, weight, window, shape[2:])
    inputs, outputs, places = value.shape[1] // groups, shape[1] // groups, (shape[0], *shape[2:])
    depth_shape = (*window.size, inputs) if channels_last else (inputs, *window.size)
    if window.transposed:
        weight = graph.permute(weight, [1, 0, *range(2, weight.rank)])
    if channels_last:
        weight = graph.permute(weight, [0, *range(2, weight.rank), 1])

    def patch(index: Shape) -> Expr:
        (batch, *place), depth = unflatten(index[1], places), unflatten(index[2], depth_shape)
        channel, tap = (depth[-1], depth[:-1]) if channels_last else (depth[0], depth[1:])
        return window.read(value, (batch, index[0] * inputs + channel), place, tap, 0)

    def filter_(index: Shape) -> Expr:
        group, output, depth = index[0], index[1], list(unflatten(index[2], depth_shape))
        if window.transposed:  # its groups lie along the input channels
            depth[-1 if channels_last else 0] += group * inputs
            return weight[(output, *depth)]
        return weight[(group * outputs + output, *depth)]

    patches = graph.map((groups, product(places), product(depth_shape)), patch)
    sums = graph.contract(patches, graph.map((groups, outputs, product(depth_shape)), filter_), is_convolution=True)
    return graph.map(shape, lambda i: sums[i[1] // outputs, flatten((i[0], *i[2:]), places), i[1] % outputs])


@register_aten(
    "convolution conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding "
    "conv_transpose1d conv_transpose2d.input conv_transpose3d.input"
)
def convolution(graph: ComputeGraph, args: Args) -> Value:
    value, weight, groups, window = args.input, args.weight, static(args.groups, "the group count"), _window(args)
    require(value.dtype in FLOATS, "integer convolution is not supported")
    require(weight.numel != 0, "the weight is empty")
    shape = args.result.shape
    if value.rank < weight.rank:
        value, shape = graph.reshape(value, (1, *value.shape)), (1, *shape)
    if groups > 1 and value.shape[1] == groups:
        sums = _depthwise(graph, value, weight, window, shape)
    else:
        sums = _implicit_product(graph, value, weight, window, shape, groups)
    if args.bias:
        bias, plain = args.bias, sums
        sums = graph.map(shape, lambda index: plain[index] + bias[index[1:2]].to("float32"))
    return graph.reshape(graph.cast(sums, args.result.dtype), args.result.shape)


def _image_window(args: Args, *, transposed: bool) -> Window:
    size, stride, padding, dilation = (
        per_axis(getattr(args, name), 2) for name in ("kernel_size", "stride", "padding", "dilation")
    )
    return Window(size, stride, padding, dilation, transposed)


def _window_counts(window: Window, image: Sequence[Size]) -> list[Size]:
    axes = zip(image, window.size, window.stride, window.padding, window.dilation, strict=True)
    return [
        (length + 2 * padding - dilation * (size - 1) - 1) // stride + 1
        for length, size, stride, padding, dilation in axes
    ]


@register_aten("im2col")
def image_to_columns(graph: ComputeGraph, args: Args) -> Value:
    image, window = args.self, _image_window(args, transposed=False)

    def element(index: Shape) -> Expr:
        channel, *tap = unflatten(index[-2], (image.shape[-3], *window.size))
        return window.read(
            image, (*index[:-2], channel), unflatten(index[-1], _window_counts(window, image.shape[-2:])), tap, 0
        )

    return graph.map(args.result.shape, element)


@register_aten("col2im")
def columns_to_image(graph: ComputeGraph, args: Args) -> Value:
    shape, window = args.result.shape, _image_window(args, transposed=True)
    columns = graph.reshape(args.self, (*shape[:-2], product(window.size), *_window_counts(window, shape[-2:])))
    terms = graph.map(
        (*shape, product(window.size)),
        lambda i: window.read(columns, (*i[:-3], i[-1]), i[-3:-1], unflatten(i[-1], window.size), 0),
    )
    return graph.cast(fold(graph, terms, "add"), args.result.dtype)
