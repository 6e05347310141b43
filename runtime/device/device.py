"""An open device: its queue and its pipelines."""

import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from vkdelegate.runtime.device.adapter import Adapter, choose_adapter
from vkdelegate.runtime.device.api import chain, check, vk, vulkan_errors
from vkdelegate.shaders import cache
from vkdelegate.shaders.errors import DeviceError, UnsupportedError
from vkdelegate.shaders.spirv import needed_features


class Pipeline:
    def __init__(self, device: "Device", handle: Any) -> None:
        self.handle = handle
        device.on_collect(self, lambda: vk.vkDestroyPipeline(device.handle, handle, None))


class Device:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.capabilities = adapter.capabilities
        self._process = os.getpid()
        self._queue_lock = threading.Lock()
        self._pipelines: weakref.WeakValueDictionary[bytes, Pipeline] = weakref.WeakValueDictionary()
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(adapter.handle)
        self.queue_family = next(i for i, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        self.timestamp_bits: int = families[self.queue_family].timestampValidBits
        self.memory = vk.vkGetPhysicalDeviceMemoryProperties(adapter.handle)

        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.queue_family, pQueuePriorities=[1.0])
        features = adapter.feature_chain()
        info = vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue], ppEnabledExtensionNames=adapter.extensions or None)
        push_constants = vk.VkPushConstantRange(
            vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, self.capabilities.push_constant_bytes
        )
        layout = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[push_constants])
        with vulkan_errors(f"open {self.capabilities.name}"):
            self.handle = vk.vkCreateDevice(adapter.handle, chain(info, features[0]), None)
            self.layout = vk.vkCreatePipelineLayout(self.handle, layout, None)
        self._queue = vk.vkGetDeviceQueue(self.handle, self.queue_family, 0)

    def on_collect(self, owner: object, destroy: Callable[[], None]) -> None:
        """Run `destroy` once `owner` is collected. A forked child must leave its parent's objects alone."""
        process = self._process
        weakref.finalize(owner, lambda: destroy() if os.getpid() == process else None).atexit = False

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError("A Vulkan device cannot be used after fork(). Use multiprocessing's 'spawn' method.")

    def submit(self, info: Any, fence: Any) -> None:
        with self._queue_lock:
            check(vk.lib.vkQueueSubmit(self._queue, 1, info, fence), "submit work")

    def wait_idle(self) -> None:
        with self._queue_lock:
            check(vk.lib.vkQueueWaitIdle(self._queue), "finish the work")

    def pipeline(self, spirv: bytes) -> Pipeline:
        """Safe to call from several threads. Modules that use the same kernel share one pipeline."""
        if missing := sorted(set(needed_features(spirv)) - self.capabilities.features):
            raise UnsupportedError(f"{self.capabilities.name} lacks {', '.join(missing)}")
        pipeline = self._pipelines.get(spirv)
        if pipeline is None:
            with vulkan_errors("build a pipeline"):
                pipeline = self._pipelines[spirv] = Pipeline(self, self._build(spirv))
        return pipeline

    def _build(self, spirv: bytes) -> Any:
        key = self.adapter.pipeline_cache_key + spirv
        saved = cache.get("pipeline", key) or b""
        cache_info = vk.VkPipelineCacheCreateInfo(initialDataSize=len(saved), pInitialData=vk.ffi.from_buffer(saved))
        pipeline_cache = vk.vkCreatePipelineCache(self.handle, cache_info, None)
        module = vk.vkCreateShaderModule(
            self.handle, vk.VkShaderModuleCreateInfo(codeSize=len(spirv), pCode=spirv), None
        )
        try:
            stage = vk.VkPipelineShaderStageCreateInfo(
                stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName="main"
            )
            size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo()
            size.requiredSubgroupSize = self.adapter.capabilities.subgroup_size
            if self.capabilities.subgroup_size > 1:
                stage.flags = vk.lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
                if self.adapter.can_require_subgroup_size:
                    chain(stage, size)
            info = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
            handle = vk.vkCreateComputePipelines(self.handle, pipeline_cache, 1, [info], None)[0]
            if not saved:
                cache.put("pipeline", key, self._cache_data(pipeline_cache))
            return handle
        finally:
            vk.vkDestroyShaderModule(self.handle, module, None)
            vk.vkDestroyPipelineCache(self.handle, pipeline_cache, None)

    def _cache_data(self, pipeline_cache: Any) -> bytes:
        size = vk.ffi.new("size_t*")
        check(vk.lib.vkGetPipelineCacheData(self.handle, pipeline_cache, size, vk.ffi.NULL), "read a pipeline cache")
        data = vk.ffi.new("char[]", size[0])
        check(vk.lib.vkGetPipelineCacheData(self.handle, pipeline_cache, size, data), "read a pipeline cache")
        return bytes(vk.ffi.buffer(data, size[0]))


_opening = threading.Lock()
_open_once = functools.cache(Device)


@functools.cache
def _announce_software(name: str) -> None:
    warnings.warn(f"No Vulkan GPU was found, so {name} runs on the CPU. Expect it to be slow.", stacklevel=5)


def open_device(wanted: int | str | None = None) -> Device:
    """The device with this index, or with this text in its name. The default is the best one. It stays open."""
    with _opening:
        device = _open_once(choose_adapter(wanted))
    device.check_process()
    if wanted is None and device.capabilities.kind == "software":
        _announce_software(device.capabilities.name)
    return device
