"""Decides in how many slices a batch runs. The host copies one slice while the device computes another."""

import contextlib
from collections.abc import Iterable

from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.graph.compute_graph import ComputeGraph
from vkdelegate.runtime.graph.dtypes import item_bytes
from vkdelegate.runtime.graph.index import typical
from vkdelegate.runtime.graph.slicing import sliced
from vkdelegate.runtime.graph.values import Contraction, Map, Value
from vkdelegate.runtime.kernels.tuned import recall, remember
from vkdelegate.shaders.errors import UnsupportedError

_COUNTS = (2, 4, 8)
_LEAST_SLICE_BYTES = 2 << 20
# From an H100, each rounded against slicing: the host's copies, what a kernel and a submit cost once more for each
# slice, and the rates of one compute unit.
_COPY_BYTES_PER_SECOND = 16e9
_KERNEL_SECONDS, _SUBMIT_SECONDS = 10e-6, 50e-6
_UNIT_FLOPS = {"fp32": 0.3e12, "fp16": 1.5e12}
_UNIT_ELEMENTS_PER_SECOND = 5e9


def _copied_bytes(graph: ComputeGraph) -> int:
    return sum(typical(value.numel) * item_bytes(value.dtype) for value in (*graph.inputs, *graph.outputs))


def _kernels(graph: ComputeGraph) -> list[Value]:
    """Roughly the values that take a dispatch."""
    needed = set(graph.outputs)
    for value in reversed(graph.values):
        if value in needed:
            needed.update(value.sources)
    return [value for value in graph.values if value in needed and value.sources and not isinstance(value, Map)]


def _problem(graph: ComputeGraph) -> object:
    return graph.precision, [(value.shape, value.dtype) for value in (*graph.inputs, *_kernels(graph), *graph.outputs)]


def counts_worth_trying(graph: ComputeGraph) -> list[int]:
    return [count for count in _COUNTS if _copied_bytes(graph) >= count * _LEAST_SLICE_BYTES]


def _estimated_counts(graph: ComputeGraph, device: Capabilities) -> list[int]:
    """Those that should be faster than one slice, best first."""
    if device.kind == "software":  # it computes on the cores that copy
        return []
    kernels = _kernels(graph)
    flops = sum(2 * typical(value.numel * value.left.shape[-1]) for value in kernels if isinstance(value, Contraction))
    elements = sum(typical(value.numel) for value in (*kernels, *graph.outputs))
    computing = (flops / _UNIT_FLOPS[graph.precision] + elements / _UNIT_ELEMENTS_PER_SECOND) / device.compute_units
    hidden = min(computing, _copied_bytes(graph) / _COPY_BYTES_PER_SECOND)
    repeated = _KERNEL_SECONDS * len(kernels) + _SUBMIT_SECONDS
    gains = {count: hidden * (1 - 1 / count) - repeated * (count - 1) for count in counts_worth_trying(graph)}
    return sorted((count for count in gains if gains[count] > 0), key=lambda count: -gains[count])


def first_slicing(graph: ComputeGraph, counts: Iterable[int]) -> tuple[ComputeGraph, int]:
    """The graph of a slice, for the first of `counts` that it can be cut into, or else the whole."""
    for count in counts:
        with contextlib.suppress(UnsupportedError):
            return (sliced(graph, count) if count > 1 else graph), count
    return graph, 1


def best_counts(graph: ComputeGraph, device: Capabilities) -> list[int]:
    """The tuned count, or else the estimated ones."""
    if not counts_worth_trying(graph):
        return []
    tuned = recall(int, _problem(graph), device)
    return [tuned] if tuned else _estimated_counts(graph, device)


def remember_count(graph: ComputeGraph, device: Capabilities, count: int) -> None:
    remember(_problem(graph), device, count)
