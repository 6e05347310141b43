"""Device memory. Kernels reach it by address."""

import enum

import numpy as np

from vkdelegate.runtime.device.api import chain, vk, vulkan_errors
from vkdelegate.runtime.device.device import Device
from vkdelegate.shaders.errors import DeviceError

_LOCAL, _CACHED = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
# Vulkan guarantees a coherent mapped type, so nothing ever needs a flush.
_MAPPED = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)


class Memory(enum.Enum):
    """Where a buffer lives, as memory properties in order of preference."""

    DEVICE = (_LOCAL, 0)
    UPLOAD = (_LOCAL | _MAPPED, _MAPPED)  # the host writes and kernels read
    HOST = (_CACHED | _MAPPED, _MAPPED)  # the host reads


class Buffer:
    def __init__(self, device: Device, size: int, memory: Memory) -> None:
        self.size = size
        if size > device.capabilities.max_allocation:
            raise DeviceError(
                f"A buffer of {size:,} bytes is needed, and {device.capabilities.name} allows "
                f"{device.capabilities.max_allocation:,} in one allocation."
            )
        with vulkan_errors(f"create a buffer of {size:,} bytes"):
            handle = self.handle = vk.vkCreateBuffer(
                device.handle, vk.VkBufferCreateInfo(size=size, usage=_USAGE), None
            )
            device.on_collect(self, lambda: vk.vkDestroyBuffer(device.handle, handle, None))
            allocation = self._allocate(device, memory)
            device.on_collect(self, lambda: vk.vkFreeMemory(device.handle, allocation, None))
            vk.vkBindBufferMemory(device.handle, handle, allocation, 0)
            info = vk.VkBufferDeviceAddressInfo(buffer=handle)
            self.address: int = vk.lib.vkGetBufferDeviceAddress(device.handle, vk.ffi.addressof(info))
            if memory is not Memory.DEVICE:
                # Valid for as long as this buffer lives.
                self.mapped = np.frombuffer(vk.vkMapMemory(device.handle, allocation, 0, size, 0), np.uint8)

    def _allocate(self, device: Device, memory: Memory) -> object:
        needs = vk.vkGetBufferMemoryRequirements(device.handle, self.handle)
        flags = vk.VkMemoryAllocateFlagsInfo(flags=vk.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        for wanted in memory.value:
            for index in range(device.memory.memoryTypeCount):
                kind = device.memory.memoryTypes[index]
                fits = needs.size <= device.memory.memoryHeaps[kind.heapIndex].size
                if fits and needs.memoryTypeBits >> index & 1 and kind.propertyFlags & wanted == wanted:
                    info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=index)
                    try:
                        allocation = vk.vkAllocateMemory(device.handle, chain(info, flags), None)
                    except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory):
                        break
                    self.is_device_local = bool(kind.propertyFlags & _LOCAL)
                    return allocation
        raise DeviceError(f"{device.capabilities.name} is out of memory: {self.size:,} more bytes were needed.")
