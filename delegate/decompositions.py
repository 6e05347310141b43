"""Operators that have no builder, written in terms of those that have one."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from vkdelegate.partitioner import Blocklist
from vkdelegate.partitioner.torch_private import get_decompositions
from vkdelegate.runtime.registry import has_op

aten = torch.ops.aten

# PyTorch has these but leaves them out of its default table.
_FROM_PYTORCH = (
    "_batch_norm_no_update _batch_norm_with_update_functional "
    "_native_batch_norm_legit _native_batch_norm_legit_functional "
    "grid_sampler_2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d upsample_nearest1d "
    "upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d "
    "lstm gru rnn_relu rnn_tanh nll_loss2d_forward"
)
_COPYING_VIEWS = (
    "alias.default as_strided.default detach.default diagonal.default expand.default narrow.default permute.default "
    "select.int slice.Tensor split.Tensor split_with_sizes.default squeeze.default squeeze.dim squeeze.dims t.default "
    "transpose.int unbind.int unfold.default unsqueeze.default"
)


def _median(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if not self.dim():
        return self.clone(), torch.zeros_like(self, dtype=torch.int64)
    middle = _kth_value(self, (self.shape[dim] + 1) // 2, dim, keepdim)
    has_nan, first_nan = self.isnan().max(dim, keepdim)
    return middle[0].masked_fill(has_nan, torch.nan) if self.is_floating_point() else middle[0], torch.where(
        has_nan, first_nan, middle[1]
    )


def _kth_value(self: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, positions = (part.narrow(dim, k - 1, 1) if self.dim() else part for part in self.sort(dim=dim, stable=True))
    return (values, positions) if keepdim else (values.squeeze(dim), positions.squeeze(dim))


def _pairwise_distances(self: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(self), len(self), 1)
    distances: Tensor = torch.linalg.vector_norm(self[first] - self[second], p, dim=1)
    return distances


def _index_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    shape = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    return self.scatter_reduce(
        dim, index.long().view(shape).expand_as(source), source, reduce, include_self=include_self
    )


def _bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halfway = torch.nn.functional.linear(second, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result: Tensor = (halfway * first.unsqueeze(-2)).sum(-1, dtype=first.dtype)
    return result if bias is None else result + bias


def _resize(self: Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None) -> Any:
    count = functools.reduce(lambda total, length: total * length, size, 1)
    if not self.is_contiguous() or memory_format not in (None, torch.contiguous_format) or count > self.numel():
        return NotImplemented
    return self.flatten()[:count].reshape(size)


_OWN: dict[Any, Callable[..., Any]] = {
    aten._pdist_forward.default: _pairwise_distances,
    aten.addbmm.default: lambda self, first, second, **scales: torch.addmm(
        self, first.transpose(0, 1).flatten(1), second.flatten(0, 1), **scales
    ),
    aten.bilinear.default: _bilinear,
    aten.dist.default: lambda self, other, p=2: torch.linalg.vector_norm(self - other, p),
    aten.index_reduce.default: _index_reduce,
    aten.kthvalue.default: _kth_value,
    aten.median.default: lambda self: _median(self.flatten(), 0)[0] if self.numel() else NotImplemented,
    aten.median.dim: _median,
    aten.put.default: lambda self, index, source, accumulate=False: (
        self.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(self.shape)
    ),
    aten.resize.default: _resize,
}


def _unless_integer(decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For ranges and interpolation with integer results, PyTorch's decomposition rounds otherwise than eager."""
    dtype = (
        args[0].dtype if "dtype" not in kwargs and isinstance(args[0], Tensor) else kwargs.get("dtype") or torch.float32
    )
    return decompose(*args, **kwargs) if dtype.is_floating_point else NotImplemented


def _copy_of_view(view: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = view(*args, **kwargs)
    if isinstance(result, Tensor):
        return result.clone(memory_format=torch.contiguous_format)
    return [part.clone(memory_format=torch.contiguous_format) for part in result]


@functools.cache
def _for_aten() -> dict[Any, Any]:
    more = get_decompositions([getattr(aten, name) for name in _FROM_PYTORCH.split()])
    table = {**torch.export.default_decompositions().materialize(), **more, **_OWN}
    for packet in (aten.linspace, aten.logspace, aten.upsample_bilinear2d, aten.upsample_bicubic2d):
        for overload in (getattr(packet, name) for name in packet.overloads()):
            if overload in table:
                table[overload] = functools.partial(_unless_integer, table[overload])
    for name in _COPYING_VIEWS.split():
        table[attrgetter(name.replace(".", "_copy."))(aten)] = functools.partial(_copy_of_view, attrgetter(name)(aten))
    return table


def has_decomposition(operator: object) -> bool:
    return operator in _for_aten()


def decompositions(exported: ExportedProgram, blocklist: Blocklist) -> dict[Any, Any]:
    table = _for_aten()
    if any(getattr(node.target, "namespace", "aten") != "aten" for node in exported.graph.nodes):
        table = {**torch.export.default_decompositions().materialize(), **table}  # it may have been defined since
    return {
        operator: how
        for operator, how in table.items()
        if not has_op(operator) and not blocklist.blocks_operator(operator)
    }
