"""Buffers, each in the kind of memory that suits its role."""

import numpy as np

from vulkite.errors import DeviceError
from vulkite.runtime import vulkan as vk
from vulkite.runtime.device import Resources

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


def memory_type(types: list[int], allowed: int, role: str) -> int:
    for wanted in _WANTED[role]:
        for index, flags in enumerate(types):
            if allowed >> index & 1 and flags & wanted == wanted:
                return index
    raise DeviceError(f"The device has no memory that suits {role} buffers.")


class Buffer:
    def __init__(self, resources: Resources, nbytes: int, role: str) -> None:
        self.device = device = resources.device
        self.nbytes = nbytes
        self.handle = resources.create("Buffer", size=nbytes, usage=vk.USAGE_TRANSFER_AND_STORAGE)
        needs = vk.struct("VkMemoryRequirements")
        device.lib.vkGetBufferMemoryRequirements(device.handle, self.handle, needs)
        index = memory_type(device.memory_types, needs.memoryTypeBits, role)
        action = f"allocate {nbytes:,} bytes of {role} memory"
        info = vk.struct("VkMemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=index)
        memory = resources.make("vkAllocateMemory", "vkFreeMemory", action, info)
        vk.check(device.lib.vkBindBufferMemory(device.handle, self.handle, memory, 0), action)
        self.coherent = bool(device.memory_types[index] & vk.HOST_COHERENT)
        self._whole = vk.struct("VkMappedMemoryRange", memory=memory, size=vk.WHOLE_SIZE)
        if role not in ("weights", "activation"):
            address = vk.ffi.new("void **")
            result = device.lib.vkMapMemory(device.handle, memory, 0, vk.WHOLE_SIZE, 0, address)
            vk.check(result, action)
            self.bytes = np.frombuffer(vk.ffi.buffer(address[0], nbytes), np.uint8)

    def invalidate(self) -> None:
        """Let the host see what the device wrote to memory that is not coherent."""
        result = self.device.lib.vkInvalidateMappedMemoryRanges(self.device.handle, 1, self._whole)
        vk.check(result, "read the outputs")
