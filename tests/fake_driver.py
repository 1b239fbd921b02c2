"""The real driver behind a layer that keeps accounts, and that a test can make misbehave."""

from dataclasses import replace

from vulkite.runtime import vulkan as vk
from vulkite.runtime.device import Device, open_device


class Driver:
    """An attribute named for a Vulkan function takes its place. `real` has the originals."""

    def __init__(self):
        self.real, self.faults = vk.library(), []
        self.live = set()  # Objects, as kind and handle.
        self.unfinished = set()  # The fences of submits that the host has not seen end.
        self.closing = False  # Whether it is a fault to destroy anything during a submit.

    def open(self, **changes):
        """A device of its own, with these fields of its `PhysicalDevice` changed."""
        device = Device(replace(open_device().physical, **changes))
        device.lib = self
        return device

    def __getattr__(self, name):
        function = getattr(self.real, name)
        kind = name.removeprefix("vkCreate").removeprefix("vkDestroy")
        kind = {"vkAllocateMemory": "Memory", "vkFreeMemory": "Memory"}.get(name, kind)
        kind = {"ComputePipelines": "Pipeline"}.get(kind, kind)

        def create(*args):
            if (result := function(*args)) == vk.SUCCESS:
                self.live.add((kind, args[-1][0]))
            return result

        def destroy(device, handle, allocator):
            if not handle:
                return
            if (kind, handle) not in self.live:
                self.faults.append(f"{name} of something that does not exist")
                return
            if self.unfinished and self.closing:
                self.faults.append(f"{name} while the device is at work")
                self.vkQueueWaitIdle(self.queue)
            self.live.remove((kind, handle))
            function(device, handle, allocator)

        if kind == name:
            return function
        return destroy if name.startswith(("vkDestroy", "vkFree")) else create

    def vkQueueSubmit(self, queue, count, submit, fence):
        if fence in self.unfinished:
            self.faults.append("Commands were submitted again before they had ended")
        self.queue = queue
        self.unfinished.add(fence)
        return self.real.vkQueueSubmit(queue, count, submit, fence)

    def vkGetFenceStatus(self, device, fence):
        return self._ended(fence, self.real.vkGetFenceStatus(device, fence))

    def vkWaitForFences(self, device, count, fences, *rest):
        return self._ended(fences[0], self.real.vkWaitForFences(device, count, fences, *rest))

    def vkQueueWaitIdle(self, queue):
        self.unfinished.clear()
        return self.real.vkQueueWaitIdle(queue)

    def _ended(self, fence, result):
        if result == vk.SUCCESS:
            self.unfinished.discard(fence)
        return result
