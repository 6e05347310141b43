"""The operators that passes introduce. Each plain definition here is its fallback and its tests' oracle."""

import torch


def _dequantize(
    data: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """`code * scale + offset`, for equal groups along each row.

    int8 data holds one code a byte, and uint8 two, low first.
    """
    codes = torch.stack([data & 15, data >> 4], 2).flatten(1) if data.dtype == torch.uint8 else data
    groups: torch.Tensor = codes.unflatten(1, (scale.shape[1], -1)) * scale.float().unsqueeze(2)
    return (groups if offset is None else groups + offset.float().unsqueeze(2)).flatten(1).to(dtype)


torch.library.custom_op("vkdelegate::dequantize", _dequantize, mutates_args=()).register_fake(_dequantize)
dequantize = torch.ops.vkdelegate.dequantize.default
