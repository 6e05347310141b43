"""Command buffers that are recorded once and replayed."""

import atexit
import contextlib
from typing import Any

from vkdelegate.runtime.device.api import check, vk, vulkan_errors
from vkdelegate.runtime.device.buffer import Buffer
from vkdelegate.runtime.device.device import Device, Pipeline
from vkdelegate.shaders.errors import DeviceError

_lib, _ffi, _NULL = vk.lib, vk.ffi, vk.ffi.NULL
# Waits are cut into slices so that Python can handle Ctrl-C between them.
_WAIT_SLICE_NANOSECONDS = 50_000_000
# Stage, reads and writes.
_ACCESS = {
    "kernel": (vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_ACCESS_SHADER_READ_BIT, vk.VK_ACCESS_SHADER_WRITE_BIT),
    "copy": (vk.VK_PIPELINE_STAGE_TRANSFER_BIT, vk.VK_ACCESS_TRANSFER_READ_BIT, vk.VK_ACCESS_TRANSFER_WRITE_BIT),
    "host": (vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT, 0),
}
_BARRIERS = {
    (before, after): (stage, next_stage, vk.VkMemoryBarrier(srcAccessMask=writes, dstAccessMask=reads | next_writes))
    for before, (stage, _, writes) in _ACCESS.items()
    for after, (next_stage, reads, next_writes) in _ACCESS.items()
}


class Commands:
    """Record with `dispatch`, `copy` and `barrier`, call `finish`, then `run` any number of times."""

    def __init__(self, device: Device, timestamps: int = 0) -> None:
        self._device = device
        self._timestamps = 0
        self._used: dict[int, object] = {}
        with vulkan_errors("create a command buffer"):
            pool_info = vk.VkCommandPoolCreateInfo(queueFamilyIndex=device.queue_family)
            pool = vk.vkCreateCommandPool(device.handle, pool_info, None)
            fence = vk.vkCreateFence(device.handle, vk.VkFenceCreateInfo(), None)
            query_info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=timestamps)
            queries = self._queries = vk.vkCreateQueryPool(device.handle, query_info, None) if timestamps else _NULL

            def destroy() -> None:
                vk.vkDestroyCommandPool(device.handle, pool, None)
                vk.vkDestroyFence(device.handle, fence, None)
                vk.vkDestroyQueryPool(device.handle, queries, None)

            device.on_collect(self, destroy)
            info = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
            self._handle = vk.vkAllocateCommandBuffers(device.handle, info)[0]
            vk.vkBeginCommandBuffer(self._handle, vk.VkCommandBufferBeginInfo())
        if timestamps:
            _lib.vkCmdResetQueryPool(self._handle, queries, 0, timestamps)
        self._fences = _ffi.new("VkFence[]", [fence])
        self._submit_info = vk.VkSubmitInfo(pCommandBuffers=[self._handle])
        self._submit_pointer = _ffi.addressof(self._submit_info)

    def keep_alive(self, *resources: object) -> None:
        """Kernels use buffers by address, which the recording cannot see."""
        self._used.update({id(resource): resource for resource in resources})

    def dispatch(self, pipeline: Pipeline, constants: bytes, groups_x: int, groups_y: int) -> None:
        self._used[id(pipeline)] = pipeline
        _lib.vkCmdBindPipeline(self._handle, vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.handle)
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        _lib.vkCmdPushConstants(self._handle, self._device.layout, stage, 0, len(constants), constants)
        _lib.vkCmdDispatch(self._handle, groups_x, groups_y, 1)

    def copy(self, source: Buffer, source_offset: int, target: Buffer, target_offset: int, size: int) -> None:
        self.keep_alive(source, target)
        region = _ffi.new("VkBufferCopy*", (source_offset, target_offset, size))
        _lib.vkCmdCopyBuffer(self._handle, source.handle, target.handle, 1, region)

    def clear(self, buffer: Buffer) -> None:
        self.keep_alive(buffer)
        _lib.vkCmdFillBuffer(self._handle, buffer.handle, 0, buffer.size, 0)

    def barrier(self, before: str = "kernel", after: str = "kernel") -> None:
        """Order earlier work of one kind ("kernel" or "copy") before later work of another (those, or "host")."""
        stage, next_stage, memory = _BARRIERS[before, after]
        _lib.vkCmdPipelineBarrier(self._handle, stage, next_stage, 0, 1, _ffi.addressof(memory), 0, _NULL, 0, _NULL)

    def timestamp(self) -> None:
        _lib.vkCmdWriteTimestamp(self._handle, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._queries, self._timestamps)
        self._timestamps += 1

    def finish(self) -> None:
        check(_lib.vkEndCommandBuffer(self._handle), "record commands")

    def submit(self) -> None:
        check(_lib.vkResetFences(self._device.handle, 1, self._fences), "reset a fence")
        try:
            self._device.submit(self._submit_pointer, self._fences[0])
            _in_flight.add(self)
        except KeyboardInterrupt:  # there is no telling whether it was submitted
            self._device.wait_idle()
            raise

    def wait(self) -> None:
        """Returns at once when nothing is in flight. After Ctrl-C, call it again before touching the buffers."""
        if self in _in_flight:
            self._device.check_process()
            device = self._device.handle
            while (
                result := _lib.vkWaitForFences(device, 1, self._fences, 1, _WAIT_SLICE_NANOSECONDS)
            ) == vk.VK_TIMEOUT:
                pass
            _in_flight.discard(self)
            check(result, "finish the work")

    def run(self) -> None:
        self.submit()
        self.wait()

    def intervals(self) -> list[float]:
        """Seconds from each timestamp of the last run to the next."""
        ticks: Any = _ffi.new("uint64_t[]", self._timestamps)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        result = _lib.vkGetQueryPoolResults(
            self._device.handle, self._queries, 0, self._timestamps, _ffi.sizeof(ticks), ticks, 8, flags
        )
        check(result, "read timestamps")
        wrap, tick = 1 << self._device.timestamp_bits, self._device.adapter.nanoseconds_per_tick * 1e-9
        return [(ticks[i + 1] - ticks[i]) % wrap * tick for i in range(self._timestamps - 1)]


# Work whose wait was interrupted must outlive its owner, or the device would use freed memory.
_in_flight: set[Commands] = set()


@atexit.register
def _finish_in_flight() -> None:
    for commands in list(_in_flight):
        with contextlib.suppress(DeviceError):
            commands.wait()
