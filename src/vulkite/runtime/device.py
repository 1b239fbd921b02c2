"""Choosing a device and opening it. An open device lasts as long as the process, or until lost."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from vulkite.errors import DeviceError
from vulkite.hardware import INT64, DeviceInfo
from vulkite.runtime import vulkan as vk
from vulkite.runtime.discovery import PhysicalDevice, physical_devices, skipped_devices
from vulkite.runtime.locks import Lock

_PREFERENCE = ("discrete", "integrated", "virtual", "other", "software")
_opening = threading.RLock()
open_devices: dict[int, "Device"] = {}  # By index. Every model on a device shares it.
_owner: int | None = None  # The process that started Vulkan.


def devices() -> list[DeviceInfo]:
    """The Vulkan devices of this machine, in the order that `device=` counts them."""
    global _owner
    check_process()
    with _opening:
        found = [physical.info for physical in physical_devices()]
        _owner = os.getpid()
    return found


def is_forked() -> bool:
    return _owner not in (None, os.getpid())


def check_process() -> None:
    if is_forked():
        raise DeviceError(
            "Vulkan cannot be used in a forked process: start workers with "
            'multiprocessing.get_context("spawn").'
        )


def choose(
    infos: Sequence[DeviceInfo], wanted: int | str | None, skipped: Sequence[str] = ()
) -> int:
    """The index of the device that an index or part of a name selects, or of the best one."""
    matches = list(range(len(infos)))
    if wanted is not None:
        key = str(wanted).strip().casefold()
        # Digits are an index first, and a model number such as "4090" otherwise.
        by_name = isinstance(wanted, str) and not (key.isdigit() and len(key) < 3)
        matches = [
            i for i in matches if (key in infos[i].name.casefold() if by_name else key == str(i))
        ]
    if not matches:
        listing = "; ".join(f"{index}: {info.name}" for index, info in enumerate(infos))
        message = f"There is no device {wanted!r}. The devices are {listing}."
        raise DeviceError(" ".join([message, *skipped]))
    return min(matches, key=lambda index: _PREFERENCE.index(infos[index].kind))


def wanted_by_default() -> str | None:
    return os.environ.get("VULKITE_DEVICE") or None


def open_device(wanted: int | str | None = None) -> "Device":
    wanted = wanted_by_default() if wanted is None else wanted
    infos = devices()
    index = choose(infos, wanted, skipped_devices())
    with _opening:
        if index not in open_devices or open_devices[index].lost:
            open_devices[index] = Device(physical_devices()[index])
            if infos[index].kind == "software" and wanted is None:
                message = (
                    f"Vulkite found no GPU, so it runs on the CPU through {infos[index].name}."
                )
                logging.getLogger("vulkite").warning(" ".join([message, *skipped_devices()]))
    return open_devices[index]


class MemoryType(NamedTuple):
    flags: int
    heap_bytes: int


class Device:
    def __init__(self, physical: PhysicalDevice) -> None:
        self.lib, self.physical, self.info = vk.library(), physical, physical.info
        self.lost, chain = False, vk.NULL
        for structure in physical.features:
            structure.pNext, chain = chain, structure
        queue = vk.struct(
            "VkDeviceQueueCreateInfo",
            queueFamilyIndex=physical.queue_family,
            queueCount=1,
            pQueuePriorities=[1.0],
        )
        info = vk.struct(
            "VkDeviceCreateInfo",
            pNext=chain,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            pEnabledFeatures=vk.struct(
                "VkPhysicalDeviceFeatures", shaderInt64=INT64 in self.info.features
            ),
            enabledExtensionCount=len(physical.extensions),
            ppEnabledExtensionNames=[name.encode() for name in physical.extensions],
        )
        made = vk.ffi.new("Object *")
        result = self.lib.vkCreateDevice(physical.handle, info, vk.NULL, made)
        vk.check(result, f"open {self.info.name}")
        self.handle = made[0]
        self.lib.vkGetDeviceQueue(self.handle, physical.queue_family, 0, made)
        self.queue, self.queue_lock = made[0], Lock()
        memory = vk.struct("VkPhysicalDeviceMemoryProperties")
        self.lib.vkGetPhysicalDeviceMemoryProperties(physical.handle, memory)
        self.memory_types = [
            MemoryType(
                0 if _is_small_window(each, memory) else each.propertyFlags,
                memory.memoryHeaps[each.heapIndex].size,
            )
            for each in memory.memoryTypes[0 : memory.memoryTypeCount]
        ]
        self.memory_bytes = max(each.heap_bytes for each in self.memory_types)

    def check(self, result: int, action: str) -> None:
        self.lost |= result == vk.DEVICE_LOST
        vk.check(result, action)


def _is_small_window(memory_type: Any, memory: Any) -> bool:
    """Without resizable BAR, the host can map only 256 MiB of a GPU's memory, which others need."""
    both = vk.DEVICE_LOCAL | vk.HOST_VISIBLE
    small = memory.memoryHeaps[memory_type.heapIndex].size <= 256 << 20
    return bool(memory_type.propertyFlags & both == both and small and memory.memoryHeapCount > 2)


class Resources:
    """Vulkan objects that are destroyed together, newest first."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._owned: list[Callable[[], object]] = []

    def make(self, function: str, destructor: str, action: str, *args: Any) -> int:
        lib, device, made = self.device.lib, self.device.handle, vk.ffi.new("Handle[1]")
        # Deferred first, so that Ctrl-C cannot come between. The iterator reads the handle and
        # destroys it in one instruction, and only once. Destroying a null handle does nothing.
        destroying = map(getattr(lib, destructor), [device], made, [vk.NULL])
        self.defer(partial(next, destroying, None))
        result = getattr(lib, function)(device, *args, vk.NULL, made)
        if result != vk.SUCCESS:
            made[0] = 0  # A failed call may leave anything there.
        self.device.check(result, action)
        if not made[0]:
            raise DeviceError(f"Could not {action}: the driver returned nothing.")
        return int(made[0])

    def defer(self, release: Callable[[], object]) -> None:
        """`release` must bear being called again, as it is after an interrupted `close`."""
        self._owned.append(release)

    def create(self, kind: str, **fields: Any) -> int:
        info = vk.struct(f"Vk{kind}CreateInfo", **fields)
        return self.make(f"vkCreate{kind}", f"vkDestroy{kind}", f"create a {kind}", info)

    def close(self) -> None:
        if not is_forked():
            for release in self._owned[::-1]:
                release()
            self._owned.clear()
