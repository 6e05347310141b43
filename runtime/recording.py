"""Binds a plan to device memory and records it as one command buffer."""

import struct
from collections.abc import Mapping

from vkdelegate.runtime import transfer
from vkdelegate.runtime.device.buffer import Buffer, Memory
from vkdelegate.runtime.device.commands import Commands
from vkdelegate.runtime.device.device import Device, Pipeline
from vkdelegate.runtime.graph.dtypes import Array
from vkdelegate.runtime.graph.index import Shape
from vkdelegate.runtime.kernels.kernel import GRID_WIDTH
from vkdelegate.runtime.kernels.storage import Storage
from vkdelegate.runtime.plan import Plan
from vkdelegate.runtime.schedule import Schedule

# Kernels write results up to this size straight into host memory. Larger ones take one copy, in bus-sized pieces.
_DIRECT_OUTPUT_BYTES = 1 << 19


class Workspace:
    """The buffers that a partition's recordings share. They grow to the largest shape seen."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.buffers: dict[tuple[str, int, Memory], Buffer] = {}
        self.generation = 0  # moves when a buffer is replaced

    def buffer(self, role: str, block: int, size: int, memory: Memory) -> Buffer:
        key = (role, block, memory)
        old = self.buffers.get(key)
        if old is None or old.size < size:
            if old:
                # Room to spare, so that a slowly growing shape does not allocate on every call.
                size = max(size, min(old.size * 5 // 4, self.device.capabilities.max_allocation)) // 4 * 4
                self.generation += 1
            self.buffers[key] = Buffer(self.device, size, memory)
            if role in ("counters", "error"):
                commands = Commands(self.device)
                commands.clear(self.buffers[key])
                commands.barrier("copy", "kernel")
                commands.barrier("copy", "host")
                commands.finish()
                commands.run()
        return self.buffers[key]


class Recording:
    def __init__(
        self,
        schedule: Schedule,
        plan: Plan,
        workspace: Workspace,
        pipelines: Mapping[str, Pipeline],
        residents: Mapping[tuple[object, ...], int],
        *,
        timed: bool = False,
    ) -> None:
        """A timed recording runs the dispatches one at a time, between timestamps."""
        self.plan = plan
        self.dispatches = sum(map(len, plan.levels))
        self.barriers = max(0, len(plan.levels) - 1)
        self.commands = Commands(workspace.device, timestamps=self.dispatches + 1 if timed else 0)
        self._workspace = workspace
        self._addresses: dict[Storage, int] = {}
        self._mapped: dict[Storage, tuple[Buffer, int]] = {}

        self._bind("arena", Memory.DEVICE)
        self._bind("counters", Memory.DEVICE)
        self._bind("error", Memory.HOST)
        # The last call's kernels may have written what this one reads or overwrites.
        self.commands.barrier()
        mapped_inputs = self._bind("input", Memory.UPLOAD)
        if not all(buffer.is_device_local for buffer in mapped_inputs):
            self._copy("input", mapped_inputs, self._bind("input", Memory.DEVICE))
            self.commands.barrier("copy", "kernel")
        mapped_outputs = device_outputs = self._bind("output", Memory.HOST)
        is_large = sum(plan.regions["output"].blocks) > _DIRECT_OUTPUT_BYTES
        if is_large and not all(buffer.is_device_local for buffer in mapped_outputs):
            device_outputs = self._bind("output", Memory.DEVICE)
            self.commands.barrier("copy", "kernel")

        self._record_kernels(pipelines, residents, timed)
        if device_outputs is not mapped_outputs:
            self.commands.barrier("kernel", "copy")
            self._copy("output", device_outputs, mapped_outputs)
            self.commands.barrier("copy", "host")
        self.commands.barrier("kernel", "host")
        self.commands.finish()

        graph, storages = schedule.graph, schedule.storages
        self.inputs = [self._view(storages.inputs[number], value.shape) for number, value in enumerate(graph.inputs)]
        self.outputs = [self._view(storages.outputs[value], value.shape) for value in graph.outputs]
        self.error, self.error_messages = self._view(storages.error, (1,)), storages.error_messages

    def _bind(self, role: str, memory: Memory) -> list[Buffer]:
        region = self.plan.regions[role]
        buffers = [self._workspace.buffer(role, block, size, memory) for block, size in enumerate(region.blocks)]
        self.commands.keep_alive(*buffers)
        for storage, (block, offset) in region.places.items():
            self._addresses[storage] = buffers[block].address + offset
            if memory is not Memory.DEVICE:
                self._mapped[storage] = buffers[block], offset
        return buffers

    def _copy(self, role: str, sources: list[Buffer], targets: list[Buffer]) -> None:
        for source, target, size in zip(sources, targets, self.plan.regions[role].blocks, strict=True):
            self.commands.copy(source, 0, target, 0, size)

    def _view(self, storage: Storage, shape: Shape) -> Array:
        return transfer.view(*self._mapped[storage], [self.plan.size(size) for size in shape], storage.dtype)

    def _record_kernels(
        self, pipelines: Mapping[str, Pipeline], residents: Mapping[tuple[object, ...], int], timed: bool
    ) -> None:
        commands, addresses, symbols = self.commands, self._addresses, self.plan.symbols
        if timed:
            commands.timestamp()
        for number, level in enumerate(self.plan.levels):
            if number and not timed:
                commands.barrier()
            for dispatch in level:
                kernel = dispatch.kernel
                constants = struct.pack(
                    f"{len(kernel.pointers)}Q{len(kernel.symbols)}i",
                    *(residents[storage.key] if storage.key else addresses[storage] for storage in kernel.pointers),
                    *(symbols[name] for name in kernel.symbols),
                )
                commands.dispatch(pipelines[kernel.source], constants, *dispatch.grid)
                if timed:
                    commands.barrier()
                    commands.timestamp()
