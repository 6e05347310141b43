"""Stores weights as small integers. Kernels unpack them as they read, so they stay small on the device."""

import functools

import torch
from torch import fx

from vkdelegate.operators import dequantize
from vkdelegate.passes.model import Model, match
from vkdelegate.passes.registry import register_pass

aten = torch.ops.aten
GROUP = 32
# Shorter rows save little, and their scales would cost as much.
_MIN_ROW = 32
_ROWS_AT_ONCE = 4096
_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)


def _row_order(weight: fx.Node, user: fx.Node) -> tuple[int, ...] | None:
    """The axes in the order that `user` sums over them, with the output's first."""
    if match(user, aten.linear.default, aten.embedding.default).get("weight") is weight:
        return (0, 1)
    if match(user, *_CONVOLUTIONS).get("weight") is weight:
        return (0, *range(2, weight.meta["val"].dim()), 1)
    return (
        (1, 0)
        if match(user, aten.mm.default, aten.addmm.default, aten.matmul.default) and user.args[-1] is weight
        else None
    )


def _int8(rows: torch.Tensor) -> list[torch.Tensor]:
    scale = (rows.abs().amax(1, keepdim=True) / 127).clamp_min(torch.finfo(torch.float32).tiny)
    return [(rows / scale).round().to(torch.int8), scale]


def _int4(rows: torch.Tensor) -> list[torch.Tensor]:
    """Each group's 16 levels start at its range, and are then refitted by least squares to the codes that they gave."""
    groups: torch.Tensor = rows.unflatten(1, (-1, GROUP))
    offset = groups.amin(2, keepdim=True)
    scale = (groups.amax(2, keepdim=True) - offset) / 15

    def encode() -> torch.Tensor:
        return ((groups - offset) / scale).nan_to_num(0).round().clamp(0, 15)

    for _ in range(3):
        codes = encode()
        centred = codes - codes.mean(2, keepdim=True)
        scale = (centred * groups).sum(2, keepdim=True) / centred.square().sum(2, keepdim=True).clamp_min(1e-6)
        offset = (groups - scale * codes).mean(2, keepdim=True)
    scale, offset = scale.bfloat16(), offset.bfloat16()  # with the range of float32
    return [pack_nibbles(encode().flatten(1)), scale.squeeze(2), offset.squeeze(2)]


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    codes = codes.to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4


def _quantize(model: Model, bits: int) -> None:
    for weight in list(model.tensors):
        tensor, orders = model.constant(weight), {_row_order(weight, user) for user in weight.users}
        if (
            tensor is None
            or not tensor.is_floating_point()
            or len(orders) != 1
            or (order := orders.pop()) is None
            or len(order) != tensor.dim()
        ):
            continue
        moved = tensor.permute(order)
        rows = moved.flatten(1)
        if rows.shape[1] < _MIN_ROW or not len(rows) or not rows.isfinite().all():
            continue
        encode = _int4 if bits == 4 and rows.shape[1] % GROUP == 0 else _int8
        encoded = zip(*(encode(part.float()) for part in rows.split(_ROWS_AT_ONCE)), strict=True)
        data, scale, *offset = (model.add_constant(torch.cat(parts), weight.name) for parts in encoded)
        call = functools.partial(model.call, next(node for node in model.graph.nodes if node in weight.users))
        restored = call(dequantize, data, scale, offset[0] if offset else None, tensor.dtype)
        if order != (0, 1):
            restored = call(aten.reshape.default, restored, list(moved.shape))
            restored = call(aten.permute.default, restored, [order.index(axis) for axis in range(len(order))])
        weight.replace_all_uses_with(restored)


register_pass("quantize_int8")(functools.partial(_quantize, bits=8))
register_pass("quantize_int4")(functools.partial(_quantize, bits=4))
