"""Buffers, each in the kind of memory that suits its role."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from vulkite.errors import DeviceError
from vulkite.runtime import vulkan as vk
from vulkite.runtime.device import Device, MemoryType, Resources

_MAPPED = vk.HOST_VISIBLE | vk.HOST_COHERENT
# Memory properties by preference. The host reads uncached memory many times slower.
_WANTED = {
    "weights": (vk.DEVICE_LOCAL, 0),
    "activation": (vk.DEVICE_LOCAL, 0),
    # Writing straight into the GPU's memory saves it a second trip across the bus.
    "input": (_MAPPED | vk.DEVICE_LOCAL | vk.HOST_CACHED, _MAPPED | vk.DEVICE_LOCAL, _MAPPED),
    "staging": (_MAPPED | vk.HOST_CACHED, _MAPPED),
    "output": (_MAPPED | vk.HOST_CACHED, vk.HOST_VISIBLE | vk.HOST_CACHED, _MAPPED),
}


def suitable_types(types: Sequence[MemoryType], allowed: int, role: str) -> list[int]:
    """The best first. `allowed` has a bit for each type."""
    found = (
        index
        for wanted in _WANTED[role]
        for index, (flags, _) in enumerate(types)
        if allowed >> index & 1 and flags & wanted == wanted and not flags & ~vk.ORDINARY_MEMORY
    )
    return list(dict.fromkeys(found))


def _allocate(resources: Resources, needs: Any, role: str, action: str) -> tuple[int, int]:
    """The memory and its properties. When a heap is full, the next suitable type is tried."""
    device = resources.device
    failure = DeviceError(f"Could not {action}: the device has no suitable heap that large.")
    for index in suitable_types(device.memory_types, needs.memoryTypeBits, role):
        flags, heap_bytes = device.memory_types[index]
        if needs.size > heap_bytes:
            continue
        info = vk.struct("VkMemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=index)
        try:
            return resources.make("vkAllocateMemory", "vkFreeMemory", action, info), flags
        except DeviceError as error:
            if device.lost:
                raise
            failure = error
    raise failure


@cache
def _announce_overflow(device: Device) -> None:
    logging.getLogger("vulkite").warning(
        "The memory of %s is full, so Vulkite uses the host's, which is slower.", device.info.name
    )


class Buffer:
    def __init__(self, resources: Resources, nbytes: int, role: str) -> None:
        self.device = device = resources.device
        self.nbytes = nbytes
        self.handle = resources.create(
            "Buffer", size=nbytes, usage=vk.USAGE_TRANSFER_TEXELS_AND_STORAGE
        )
        needs = vk.struct("VkMemoryRequirements")
        device.lib.vkGetBufferMemoryRequirements(device.handle, self.handle, needs)
        action = f"allocate {nbytes:,} bytes of {role} memory"
        memory, flags = _allocate(resources, needs, role, action)
        vk.check(device.lib.vkBindBufferMemory(device.handle, self.handle, memory, 0), action)
        self.coherent = bool(flags & vk.HOST_COHERENT)
        self._whole = vk.struct("VkMappedMemoryRange", memory=memory, size=vk.WHOLE_SIZE)
        if role not in ("weights", "activation"):
            address = vk.ffi.new("void **")
            result = device.lib.vkMapMemory(device.handle, memory, 0, vk.WHOLE_SIZE, 0, address)
            vk.check(result, action)
            self.bytes = np.frombuffer(vk.ffi.buffer(address[0], nbytes), np.uint8)
        elif device.info.kind == "discrete" and not flags & vk.DEVICE_LOCAL:
            _announce_overflow(device)

    def flush(self) -> None:
        """Let the device see what the host wrote to memory that is not coherent."""
        result = self.device.lib.vkFlushMappedMemoryRanges(self.device.handle, 1, self._whole)
        vk.check(result, "write to the device's memory")

    def invalidate(self) -> None:
        """Let the host see what the device wrote to memory that is not coherent."""
        result = self.device.lib.vkInvalidateMappedMemoryRanges(self.device.handle, 1, self._whole)
        vk.check(result, "read the outputs")
