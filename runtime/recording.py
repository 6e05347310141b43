"""Binds a plan to device memory and records it for replay: as one submit, unless that could run for long."""

import struct
from collections.abc import Mapping, Sequence

from vkdelegate.runtime import transfer
from vkdelegate.runtime.device.buffer import Buffer, Memory
from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.device.commands import Commands
from vkdelegate.runtime.device.device import Device, Pipeline
from vkdelegate.runtime.graph.dtypes import Array
from vkdelegate.runtime.graph.index import Shape
from vkdelegate.runtime.kernels.storage import Storage
from vkdelegate.runtime.plan import Dispatch, Plan
from vkdelegate.runtime.schedule import Schedule

# Kernels write results up to this size straight into host memory. Larger ones take one copy, in bus-sized pieces.
DIRECT_OUTPUT_BYTES = 1 << 19
# Windows resets a GPU whose submit runs for two seconds. The rates are those of a slow compute unit.
_SUBMIT_SECONDS = 0.5
_SLOW_FLOPS, _SLOW_GROUPS = 25e9, 2e5


def _longest_seconds(dispatch: Dispatch, plan: Plan, device: Capabilities) -> float:
    if device.kind == "software":  # it has no watchdog
        return 0.0
    return (plan.size(dispatch.kernel.flops) / _SLOW_FLOPS + dispatch.groups / _SLOW_GROUPS) / device.compute_units


class Workspace:
    """The buffers that a partition's recordings share. They grow to the largest shape seen."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.buffers: dict[tuple[str, int, int, Memory], Buffer] = {}
        self.generation = 0  # moves when a buffer is replaced

    def buffer(self, role: str, slot: int, block: int, size: int, memory: Memory) -> Buffer:
        key = (role, slot, block, memory)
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
        residents: Sequence[transfer.Residents],
        *,
        slot: int = 0,
        timed: bool = False,
    ) -> None:
        """Recordings in different slots can be in flight together.

        A timed one runs the dispatches one at a time, between timestamps.
        """
        self.plan = plan
        self.dispatches = sum(map(len, plan.levels))
        self.barriers = max(0, len(plan.levels) - 1)
        self._slot, self._timed = slot, timed
        self._commands: Commands
        self.submits: list[Commands] = []
        self._keep: list[object] = list(residents)  # what kernels reach by address
        self._workspace = workspace
        self._addresses: dict[Storage, int] = {}
        self._mapped: dict[Storage, tuple[Buffer, int]] = {}

        self._begin_submit()
        self._bind("arena", Memory.DEVICE)
        self._bind("counters", Memory.DEVICE)
        self._bind("error", Memory.HOST)
        mapped_inputs = self._bind("input", Memory.UPLOAD)
        if not all(buffer.is_device_local for buffer in mapped_inputs):
            self._copy("input", mapped_inputs, self._bind("input", Memory.DEVICE))
            self._commands.barrier("copy", "kernel")
        mapped_outputs = device_outputs = self._bind("output", Memory.HOST)
        is_large = sum(plan.regions["output"].blocks) > DIRECT_OUTPUT_BYTES
        if is_large and not all(buffer.is_device_local for buffer in mapped_outputs):
            device_outputs = self._bind("output", Memory.DEVICE)
            self._commands.barrier("copy", "kernel")

        self._record_kernels(pipelines, {key: address for each in residents for key, address in each.addresses.items()})
        if device_outputs is not mapped_outputs:
            self._commands.barrier("kernel", "copy")
            self._copy("output", device_outputs, mapped_outputs)
            self._commands.barrier("copy", "host")
        self._commands.barrier("kernel", "host")
        self._commands.finish()

        graph, storages = schedule.graph, schedule.storages
        self.inputs = [self._view(storages.inputs[number], value.shape) for number, value in enumerate(graph.inputs)]
        self.outputs = [self._view(storages.outputs[value], value.shape) for value in graph.outputs]
        self.error, self.error_messages = self._view(storages.error, (1,)), storages.error_messages

    def _bind(self, role: str, memory: Memory) -> list[Buffer]:
        region = self.plan.regions[role]
        # The device runs one recording after another, so only what the host touches needs a copy for each.
        slot = 0 if role in ("arena", "counters") else self._slot
        buffers = [self._workspace.buffer(role, slot, block, size, memory) for block, size in enumerate(region.blocks)]
        self._keep += buffers
        for storage, (block, offset) in region.places.items():
            self._addresses[storage] = buffers[block].address + offset
            if memory is not Memory.DEVICE:
                self._mapped[storage] = buffers[block], offset
        return buffers

    def _copy(self, role: str, sources: list[Buffer], targets: list[Buffer]) -> None:
        for source, target, size in zip(sources, targets, self.plan.regions[role].blocks, strict=True):
            self._commands.copy(source, 0, target, 0, size)

    def _view(self, storage: Storage, shape: Shape) -> Array:
        return transfer.view(*self._mapped[storage], [self.plan.size(size) for size in shape], storage.dtype)

    def _begin_submit(self) -> None:
        if self.submits:
            self._commands.finish()
        self._commands = Commands(self._workspace.device, timestamps=self.dispatches + 1 if self._timed else 0)
        self._commands.keep_alive(self._keep)
        self.submits.append(self._commands)
        # Kernels of the last submit, or the last call, may have written what this one reads or overwrites.
        self._commands.barrier()

    def _record_kernels(self, pipelines: Mapping[str, Pipeline], residents: Mapping[tuple[object, ...], int]) -> None:
        addresses, symbols, device, seconds = (
            self._addresses,
            self.plan.symbols,
            self._workspace.device.capabilities,
            0.0,
        )
        if self._timed:
            self._commands.timestamp()
        for number, level in enumerate(self.plan.levels):
            if number and not self._timed:
                self._commands.barrier()
            for dispatch in level:
                kernel = dispatch.kernel
                longest = _longest_seconds(dispatch, self.plan, device)
                if seconds and seconds + longest > _SUBMIT_SECONDS:
                    self._begin_submit()
                    seconds = 0.0
                    if self._timed:
                        self._commands.timestamp()
                seconds += longest
                constants = struct.pack(
                    f"{len(kernel.pointers)}Q{len(kernel.symbols)}i",
                    *(residents[storage.key] if storage.key else addresses[storage] for storage in kernel.pointers),
                    *(symbols[name] for name in kernel.symbols),
                )
                self._commands.dispatch(pipelines[kernel.source], constants, *dispatch.grid)
                if self._timed:
                    self._commands.barrier()
                    self._commands.timestamp()

    def start(self) -> None:
        self.error[0] = 0
        for commands in self.submits[:-1]:
            commands.run()
        self.submits[-1].submit()

    def wait(self) -> None:
        for commands in self.submits:
            commands.wait()

    def intervals(self) -> list[float]:
        return [seconds for commands in self.submits for seconds in commands.intervals()]
