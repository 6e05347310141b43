"""Finds the physical devices and asks each what it can do."""

import functools
import os
from dataclasses import dataclass
from typing import Any

from vkdelegate.runtime.device.api import INSTALL_HINT, chain, text, vk, vulkan_errors
from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.shaders.errors import DeviceError

# By VkPhysicalDeviceType.
_KINDS = ("other", "integrated", "discrete", "virtual", "software")
_PREFERENCE = ("discrete", "integrated", "virtual", "other", "software")
_VULKAN_1_2, _VULKAN_1_3 = vk.VK_MAKE_VERSION(1, 2, 0), vk.VK_MAKE_VERSION(1, 3, 0)
_SIZE_CONTROL, _MATRICES = "VK_EXT_subgroup_size_control", "VK_KHR_cooperative_matrix"

# The features that kernels can use: structure, the extension that it needs, and its fields.
_FEATURES = (
    ("VkPhysicalDeviceVulkan11Features", None, ("storageBuffer16BitAccess",)),
    (
        "VkPhysicalDeviceVulkan12Features",
        None,
        (
            "bufferDeviceAddress",
            "shaderFloat16",
            "shaderInt8",
            "shaderSubgroupExtendedTypes",
            "storageBuffer8BitAccess",
            "vulkanMemoryModel",
            "vulkanMemoryModelDeviceScope",
        ),
    ),
    ("VkPhysicalDeviceSubgroupSizeControlFeatures", _SIZE_CONTROL, ("subgroupSizeControl", "computeFullSubgroups")),
    ("VkPhysicalDeviceCooperativeMatrixFeaturesKHR", _MATRICES, ("cooperativeMatrix",)),
)
_CORE_FEATURES = ("shaderInt16", "shaderInt64")


@dataclass(frozen=True, eq=False)
class Adapter:
    index: int
    handle: Any
    capabilities: Capabilities
    extensions: tuple[str, ...]  # those to switch on
    can_require_subgroup_size: bool
    pipeline_cache_key: bytes
    nanoseconds_per_tick: float

    def feature_chain(self) -> list[Any]:
        """Linked structures that switch on this adapter's features. The first is the head."""
        wanted = self.capabilities.features
        core = vk.VkPhysicalDeviceFeatures(**dict.fromkeys(wanted.intersection(_CORE_FEATURES), True))
        structures = [vk.VkPhysicalDeviceFeatures2(features=core)] + [
            getattr(vk, structure)(**dict.fromkeys(wanted.intersection(fields), True))
            for structure, extension, fields in _FEATURES
            if extension is None or extension in self.extensions
        ]
        chain(*structures)
        return structures


@functools.cache
def instance() -> Any:
    available = {text(entry.extensionName) for entry in vk.vkEnumerateInstanceExtensionProperties(None)}
    # Without this extension the loader hides MoltenVK.
    portability = sorted(available & {"VK_KHR_portability_enumeration"})
    application = vk.VkApplicationInfo(pApplicationName="vkdelegate", apiVersion=_VULKAN_1_3)
    info = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portability else 0,
        pApplicationInfo=application,
        ppEnabledExtensionNames=portability or None,
    )
    try:
        return vk.vkCreateInstance(info, None)
    except vk.VkError as error:
        raise DeviceError(f"No Vulkan driver was found ({type(error).__name__}). {INSTALL_HINT}") from error


def _features(handle: Any, extensions: set[str]) -> set[str]:
    queries = [
        (getattr(vk, structure)(), fields)
        for structure, extension, fields in _FEATURES
        if extension is None or extension in extensions
    ]
    head = chain(vk.VkPhysicalDeviceFeatures2(), *(structure for structure, _ in queries))
    vk.lib.vkGetPhysicalDeviceFeatures2(handle, vk.ffi.addressof(head))
    queries.append((head.features, _CORE_FEATURES))
    return {field for structure, fields in queries for field in fields if getattr(structure, field)}


def _properties(handle: Any, structure: Any) -> Any:
    head = chain(vk.VkPhysicalDeviceProperties2(), structure)
    vk.lib.vkGetPhysicalDeviceProperties2(handle, vk.ffi.addressof(head))
    return structure


def _matrix_shape(handle: Any) -> tuple[int, int, int] | None:
    query = vk.ffi.cast(
        "PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR",
        vk.lib.vkGetInstanceProcAddr(instance(), b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"),
    )
    count = vk.ffi.new("uint32_t*")
    query(handle, count, vk.ffi.NULL)
    blank = {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR}
    listed = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
    query(handle, count, listed)
    half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
    shapes = [
        (entry.MSize, entry.NSize, entry.KSize)
        for entry in listed
        if (entry.AType, entry.BType, entry.CType, entry.ResultType) == (half, half, single, single)
        and entry.scope == vk.VK_SCOPE_SUBGROUP_KHR
        and not entry.saturatingAccumulation
        and {entry.MSize, entry.NSize, entry.KSize} <= {8, 16}
    ]
    return max(shapes, default=None)


def _compute_units(handle: Any, extensions: set[str], kind: str) -> int:
    if "VK_NV_shader_sm_builtins" in extensions:
        return int(_properties(handle, vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV()).shaderSMCount)
    if "VK_AMD_shader_core_properties2" in extensions:
        return int(_properties(handle, vk.VkPhysicalDeviceShaderCoreProperties2AMD()).activeComputeUnitCount)
    # Core Vulkan does not report the count.
    return {"software": os.cpu_count() or 1, "discrete": 32}.get(kind, 8)


def _describe(index: int, handle: Any) -> Adapter | None:
    properties = vk.vkGetPhysicalDeviceProperties(handle)
    if properties.apiVersion < _VULKAN_1_2:
        return None
    available = {text(entry.extensionName) for entry in vk.vkEnumerateDeviceExtensionProperties(handle, None)}
    features = _features(handle, available)
    if "bufferDeviceAddress" not in features:
        return None
    version_1_1 = _properties(handle, vk.VkPhysicalDeviceVulkan11Properties())
    version_1_2 = _properties(handle, vk.VkPhysicalDeviceVulkan12Properties())
    if version_1_2.shaderSignedZeroInfNanPreserveFloat32:
        features.add("shaderSignedZeroInfNanPreserveFloat32")

    kind, limits = _KINDS[properties.deviceType], properties.limits
    max_threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
    subgroup_size, can_require = 1, False
    operations = vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT | vk.VK_SUBGROUP_FEATURE_VOTE_BIT
    if (
        version_1_1.subgroupSupportedOperations & operations == operations
        and {"subgroupSizeControl", "computeFullSubgroups"} <= features
    ):
        control = _properties(handle, vk.VkPhysicalDeviceSubgroupSizeControlProperties())
        can_require = bool(control.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT)
        # Without a required size, full subgroups have the device's default size.
        subgroup_size = version_1_1.subgroupSize
        if can_require:
            subgroup_size = max(control.minSubgroupSize, min(32, control.maxSubgroupSize))
            max_threads = min(max_threads, subgroup_size * control.maxComputeWorkgroupSubgroups)

    has_matrices = (
        subgroup_size > 1 and {"cooperativeMatrix", "shaderFloat16", "vulkanMemoryModelDeviceScope"} <= features
    )
    is_lavapipe = version_1_2.driverID == vk.lib.VK_DRIVER_ID_MESA_LLVMPIPE
    # Lavapipe 26.2 lists matrices at other vector widths too, and then crashes compiling them.
    has_matrices &= subgroup_size == 8 or not is_lavapipe
    capabilities = Capabilities(
        name=text(properties.deviceName),
        kind=kind,
        driver=f"{text(version_1_2.driverName)} {text(version_1_2.driverInfo)}",
        subgroup_size=subgroup_size,
        shared_bytes=limits.maxComputeSharedMemorySize,
        push_constant_bytes=min(256, limits.maxPushConstantsSize),
        max_threads=1 << max_threads.bit_length() - 1,
        max_allocation=version_1_1.maxMemoryAllocationSize,
        compute_units=_compute_units(handle, available, kind),
        cuts_loops_short=is_lavapipe and properties.driverVersion < vk.VK_MAKE_VERSION(26, 2, 0),
        matrix_shape=_matrix_shape(handle) if has_matrices else None,
        features=frozenset(features),
    )
    extensions = tuple(sorted(available & {_SIZE_CONTROL, _MATRICES, "VK_KHR_portability_subset"}))
    identity = (properties.vendorID, properties.deviceID, properties.driverVersion, *properties.pipelineCacheUUID)
    cache_key = repr((identity, capabilities.name, subgroup_size)).encode()
    return Adapter(index, handle, capabilities, extensions, can_require, cache_key, limits.timestampPeriod)


@functools.cache
def adapters() -> tuple[Adapter, ...]:
    """The devices that can run our kernels: Vulkan 1.2 with buffer device addresses."""
    with vulkan_errors("list devices"):
        try:
            handles = vk.vkEnumeratePhysicalDevices(instance())
        except vk.VkErrorInitializationFailed:  # how the loader reports drivers that found no hardware
            handles = []
        described = [_describe(index, handle) for index, handle in enumerate(handles)]
    return tuple(adapter for adapter in described if adapter)


def choose_adapter(wanted: int | str | None) -> Adapter:
    found = adapters()
    if not found:
        raise DeviceError(f"No device with Vulkan 1.2 and buffer device addresses was found. {INSTALL_HINT}")
    matching = [
        adapter
        for adapter in found
        if wanted is None
        or wanted == adapter.index
        or (isinstance(wanted, str) and wanted.lower() in adapter.capabilities.name.lower())
    ]
    if not matching:
        listing = ", ".join(f"{adapter.index}: {adapter.capabilities.name}" for adapter in found)
        raise DeviceError(f"No Vulkan device matches {wanted!r}. The devices are {listing}.")
    return min(matching, key=lambda adapter: _PREFERENCE.index(adapter.capabilities.kind))
