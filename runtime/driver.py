"""What a session needs from the layer that runs its graphs, and the default such layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.graph.compute_graph import ComputeGraph
from vkdelegate.runtime.graph.dtypes import Array


@dataclass(frozen=True)
class Stats:
    dispatches: int = 0  # these three are of the last call
    barriers: int = 0
    submits: int = 0
    shaders_compiled: int = 0  # pipelines built since load
    device_bytes: int = 0


class Runner(Protocol):
    """One partition, loaded."""

    def __call__(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> list[Array]: ...
    def reset(self) -> None: ...
    def settle(self) -> None: ...
    @property
    def stats(self) -> Stats: ...


class Driver(Protocol):
    capabilities: Capabilities

    def load(self, graph: ComputeGraph, single_step: ComputeGraph | None) -> Runner: ...
    def check_process(self) -> None: ...


class VulkanDriver:
    """Its imports are late, so that lowering and inspecting need no Vulkan loader."""

    def __init__(self, device: int | str | None) -> None:
        from vkdelegate.runtime.device.device import open_device

        self._device = open_device(device)
        self.capabilities = self._device.capabilities

    def load(self, graph: ComputeGraph, single_step: ComputeGraph | None) -> Runner:
        from vkdelegate.runtime.executable import Executable

        return Executable(graph, self._device, single_step)

    def check_process(self) -> None:
        self._device.check_process()
