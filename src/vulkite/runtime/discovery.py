"""The Vulkan instance, and what each physical device offers."""

import math
import os
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from vulkite import hardware
from vulkite.errors import DeviceError
from vulkite.hardware import DeviceInfo
from vulkite.runtime import vulkan as vk
from vulkite.runtime.loader import driver_settings, install_advice

_KINDS = ("other", "integrated", "discrete", "virtual", "software")
_MATRIX_TYPES = {
    (vk.FLOAT16, vk.FLOAT16, vk.FLOAT32, vk.FLOAT32): "fp16",
    (vk.SINT8, vk.SINT8, vk.SINT32, vk.SINT32): "int8",
}
# The feature structures that we depend on, by the extension that brings each.
_FEATURES = {
    "VK_KHR_shader_float16_int8": "ShaderFloat16Int8Features",
    "VK_KHR_shader_integer_dot_product": "ShaderIntegerDotProductFeatures",
    "VK_KHR_vulkan_memory_model": "VulkanMemoryModelFeatures",
    "VK_EXT_subgroup_size_control": "SubgroupSizeControlFeatures",
    "VK_KHR_cooperative_matrix": "CooperativeMatrixFeaturesKHR",
    "VK_KHR_pipeline_executable_properties": "PipelineExecutablePropertiesFeaturesKHR",
}


@dataclass(frozen=True)
class PhysicalDevice:
    handle: Any
    info: DeviceInfo
    extensions: tuple[str, ...]  # To enable,
    features: tuple[Any, ...]  # with these structures.
    queue_family: int
    timestamp_bits: int  # Zero if it has no timestamps.
    tick_seconds: float
    cache_uuid: bytes  # Changes whenever the driver's compiled pipelines would.


class _Survey(NamedTuple):
    usable: list[PhysicalDevice]
    skipped: list[str]


def physical_devices() -> list[PhysicalDevice]:
    """Every device with Vulkan 1.1 or later."""
    usable, skipped = _survey()
    if not usable:
        advice = " ".join(skipped) or install_advice()
        raise DeviceError(f"No device with Vulkan 1.1 or later was found. {advice}")
    return usable


def skipped_devices() -> list[str]:
    """For each other device, its name and the way to enable it."""
    return _survey().skipped


@cache
def _survey() -> _Survey:
    for name, value in driver_settings().items():
        os.environ.setdefault(name, value)
    lib, instance, survey = vk.library(), _create_instance(), _Survey([], [])
    for handle in vk.enumerate_all(lib.vkEnumeratePhysicalDevices, "Object", instance):
        properties = vk.struct("VkPhysicalDeviceProperties")
        lib.vkGetPhysicalDeviceProperties(handle, properties)
        if properties.apiVersion >= vk.VERSION_1_1:
            survey.usable.append(_Probe(instance, handle, properties).describe())
        else:
            survey.skipped.append(_why_skipped(properties))
    return survey


def _why_skipped(properties: Any) -> str:
    settings = "MESA_VK_VERSION_OVERRIDE=1.1"
    if properties.vendorID == hardware.ARM:
        settings = f"PAN_I_WANT_A_BROKEN_VULKAN_DRIVER=1 {settings}"
    return (
        f"{vk.text(properties.deviceName)} is skipped, as its driver has only Vulkan 1.0. Update "
        f"the driver, or if it is Mesa's, set {settings} and check it with `vulkite verify`."
    )


def _create_instance() -> Any:
    lib = vk.library()
    # MoltenVK is listed only to programs that ask for portability drivers.
    offered = vk.extension_names(lib.vkEnumerateInstanceExtensionProperties)
    extensions = [name.encode() for name in offered & {"VK_KHR_portability_enumeration"}]
    info = vk.struct(
        "VkInstanceCreateInfo",
        flags=vk.ENUMERATE_PORTABILITY if extensions else 0,
        pApplicationInfo=vk.struct(
            "VkApplicationInfo", pEngineName=b"Vulkite", apiVersion=vk.VERSION_1_3
        ),
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=extensions,
    )
    instance = vk.ffi.new("Object *")
    result = lib.vkCreateInstance(info, vk.NULL, instance)
    if result == vk.INCOMPATIBLE_DRIVER:
        raise DeviceError(f"No Vulkan driver was found. {install_advice()}")
    vk.check(result, "start Vulkan")
    return instance[0]


class _Probe:
    def __init__(self, instance: Any, handle: Any, properties: Any) -> None:
        self.lib, self.instance, self.handle = vk.library(), instance, handle
        self.properties = properties
        self.extensions = vk.extension_names(self.lib.vkEnumerateDeviceExtensionProperties, handle)
        self.features = {name: self._ask(name, ext) for ext, name in _FEATURES.items()}

    def describe(self) -> PhysicalDevice:
        families = vk.enumerate_all(
            self.lib.vkGetPhysicalDeviceQueueFamilyProperties,
            "VkQueueFamilyProperties",
            self.handle,
        )
        family = next(i for i, one in enumerate(families) if one.queueFlags & vk.QUEUE_COMPUTE)
        wanted = [*_FEATURES, "VK_KHR_shader_float_controls", "VK_KHR_portability_subset"]
        tick_seconds = self.properties.limits.timestampPeriod * 1e-9
        return PhysicalDevice(
            self.handle,
            self._info(),
            extensions=tuple(name for name in wanted if name in self.extensions),
            features=tuple(self.features[n] for e, n in _FEATURES.items() if e in self.extensions),
            queue_family=family,
            timestamp_bits=families[family].timestampValidBits if tick_seconds else 0,
            tick_seconds=tick_seconds,
            cache_uuid=bytes(self.properties.pipelineCacheUUID),
        )

    def _ask(self, name: str, extension: str = "") -> Any:
        """One structure of features or properties; all zeros if its extension is absent."""
        answer = vk.struct(f"VkPhysicalDevice{name}")
        if not extension or extension in self.extensions:
            kind = "Features2" if "Features" in name else "Properties2"
            question = vk.struct(f"VkPhysicalDevice{kind}", pNext=answer)
            getattr(self.lib, f"vkGetPhysicalDevice{kind}")(self.handle, question)
        return answer

    def _info(self) -> DeviceInfo:
        limits = self.properties.limits
        driver = self._ask("DriverProperties", "VK_KHR_driver_properties")
        controls = self._ask("FloatControlsProperties", "VK_KHR_shader_float_controls")
        dot = self._ask("ShaderIntegerDotProductProperties", "VK_KHR_shader_integer_dot_product")
        subgroups = self._ask("SubgroupProperties")
        subgroup_size, features = subgroups.subgroupSize, []
        if subgroups.supportedOperations & vk.SUBGROUP_SHUFFLE:
            features.append(hardware.SUBGROUP_SHUFFLE)
        halves = self.features["ShaderFloat16Int8Features"].shaderFloat16
        if halves:
            features.append(hardware.HALF_FLOATS)
        if halves and controls.shaderRoundingModeRTEFloat16:
            features.append(hardware.FP16)
        if controls.shaderRoundingModeRTEFloat32:
            features.append(hardware.ROUNDS_TO_EVEN)
        if controls.shaderSignedZeroInfNanPreserveFloat16:
            features.append(hardware.KEEPS_FP16_NAN)
        if controls.shaderSignedZeroInfNanPreserveFloat32:
            features.append(hardware.KEEPS_FP32_NAN)
        if self.features["ShaderIntegerDotProductFeatures"].shaderIntegerDotProduct:
            features.append(hardware.DOT_PRODUCT)
        if self.features["PipelineExecutablePropertiesFeaturesKHR"].pipelineExecutableInfo:
            features.append(hardware.STATISTICS)
        core = vk.struct("VkPhysicalDeviceFeatures2")
        self.lib.vkGetPhysicalDeviceFeatures2(self.handle, core)
        if core.features.shaderInt64:
            features.append(hardware.INT64)
        fast_dots = {
            "signed": dot.integerDotProduct4x8BitPackedSignedAccelerated,
            "mixed": dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated,
        }
        return DeviceInfo(
            name=vk.text(self.properties.deviceName),
            kind=_KINDS[self.properties.deviceType],
            vendor_id=self.properties.vendorID,
            driver_id=driver.driverID,
            driver=f"{vk.text(driver.driverName)} {vk.text(driver.driverInfo)}".strip(),
            max_threads=min(
                limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]
            ),
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            max_binding_bytes=limits.maxStorageBufferRange,
            max_bindings=limits.maxPerStageDescriptorStorageBuffers,
            max_texels=limits.maxTexelBufferElements,
            subgroup_size=subgroup_size,
            cores=self._cores(),
            features=(*features, *self._matrix_features(subgroup_size)),
            fast_dot=next((name for name, fast in fast_dots.items() if fast), ""),
        )

    def _cores(self) -> int:
        nvidia = self._ask("ShaderSMBuiltinsPropertiesNV", "VK_NV_shader_sm_builtins")
        amd = self._ask("ShaderCorePropertiesAMD", "VK_AMD_shader_core_properties")
        units = (
            amd.shaderEngineCount,
            amd.shaderArraysPerEngineCount,
            amd.computeUnitsPerShaderArray,
        )
        return int(nvidia.shaderSMCount or math.prod(units))

    def _matrix_features(self, subgroup_size: int) -> list[str]:
        """Matrix kernels need SPIR-V 1.6, Vulkan's memory model, shuffles and full subgroups."""
        sizes = self._ask("SubgroupSizeControlProperties", "VK_EXT_subgroup_size_control")
        control = self.features["SubgroupSizeControlFeatures"]
        if not (
            self.properties.apiVersion >= vk.VERSION_1_3
            and self.features["CooperativeMatrixFeaturesKHR"].cooperativeMatrix
            and self.features["VulkanMemoryModelFeatures"].vulkanMemoryModel
            and self._ask("SubgroupProperties").supportedOperations & vk.SUBGROUP_SHUFFLE
            and control.subgroupSizeControl
            and control.computeFullSubgroups
            and sizes.requiredSubgroupSizeStages & vk.COMPUTE_SHADER
            and sizes.minSubgroupSize <= subgroup_size <= sizes.maxSubgroupSize
        ):
            return []
        name = b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        address = self.lib.vkGetInstanceProcAddr(self.instance, name)
        query = vk.ffi.cast("GetCooperativeMatrixProperties", address)
        small_types = self.features["ShaderFloat16Int8Features"]
        usable = {"fp16": small_types.shaderFloat16, "int8": small_types.shaderInt8}
        found = []
        for m in vk.enumerate_all(query, "VkCooperativeMatrixPropertiesKHR", self.handle):
            dtype = _MATRIX_TYPES.get((m.AType, m.BType, m.CType, m.ResultType), "")
            if usable.get(dtype) and m.scope == vk.SCOPE_SUBGROUP and not m.saturatingAccumulation:
                found.append(hardware.matrix_feature(dtype, (m.MSize, m.NSize, m.KSize)))
        return list(dict.fromkeys(found))
