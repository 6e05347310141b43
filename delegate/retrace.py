"""Exports a function of flat inputs, some of which are weights. The integrations all come in this way."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

WEIGHT_PREFIX = "weight"


class _WithWeights(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], weights: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self.function, self.positions = function, set(weights)
        for position, weight in weights.items():
            self.register_buffer(f"{WEIGHT_PREFIX}{position}", weight.detach())

    def forward(self, *inputs: Any) -> Any:
        given, count = iter(inputs), len(inputs) + len(self.positions)
        return self.function(
            *(getattr(self, f"{WEIGHT_PREFIX}{at}") if at in self.positions else next(given) for at in range(count))
        )


def dynamic_axes(fake: Any) -> Any:
    """The entry of `dynamic_shapes` that keeps symbolic whatever is symbolic in this example."""
    if isinstance(fake, torch.Tensor):
        return {axis: Dim.AUTO for axis, size in enumerate(fake.shape) if isinstance(size, torch.SymInt)}
    return Dim.AUTO if isinstance(fake, torch.SymInt) else None


def retrace(
    function: Callable[..., Any], weights: Mapping[int, torch.Tensor], inputs: Sequence[Any], dynamic: Sequence[Any]
) -> ExportedProgram:
    """`weights` are by their position among the function's arguments, and `inputs` fill the other positions."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # export's advice is about a model that the user did not write
        return torch.export.export(
            _WithWeights(function, weights), tuple(inputs), dynamic_shapes=(tuple(dynamic),) if inputs else None
        )
