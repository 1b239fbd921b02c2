"""A command buffer that is recorded once and submitted many times."""

from time import perf_counter

from vulkite.runtime import vulkan as vk
from vulkite.runtime.device import Resources

# Sleeping on a fence costs about 30 us, which matters only to short runs.
_POLL_SECONDS = 0.002
_SLEEP_NANOSECONDS = 100_000_000  # Then Python gets a turn, so that Ctrl-C works.


class Commands:
    def __init__(self, resources: Resources) -> None:
        self.device = device = resources.device
        self.lib, self.pending = device.lib, False
        self._pool = pool = resources.create(
            "CommandPool", queueFamilyIndex=device.physical.queue_family
        )
        info = vk.struct("VkCommandBufferAllocateInfo", commandPool=pool, commandBufferCount=1)
        made = vk.ffi.new("Object *")
        vk.check(self.lib.vkAllocateCommandBuffers(device.handle, info, made), "record commands")
        self.handle = made[0]
        self._fence = vk.ffi.new("Handle *", resources.create("Fence"))
        resources.defer(self.settle)
        self._submit = vk.struct("VkSubmitInfo", commandBufferCount=1, pCommandBuffers=made)
        # A software device needs the core that polling would take.
        self._poll_seconds = 0 if device.info.kind == "software" else _POLL_SECONDS
        self._begin()

    def start_over(self) -> None:
        self.device.check(
            self.lib.vkResetCommandPool(self.device.handle, self._pool, 0), "record commands"
        )
        self._begin()

    def _begin(self) -> None:
        begin = vk.struct("VkCommandBufferBeginInfo")
        vk.check(self.lib.vkBeginCommandBuffer(self.handle, begin), "record commands")

    def barrier(
        self,
        after: tuple[int, int] = (vk.STAGE_COMPUTE, vk.SHADER_WRITE),
        before: tuple[int, int] = (vk.STAGE_COMPUTE, vk.SHADER_READ | vk.SHADER_WRITE),
    ) -> None:
        """Each side is a pipeline stage and its kinds of access."""
        memory = vk.struct("VkMemoryBarrier", srcAccessMask=after[1], dstAccessMask=before[1])
        self.lib.vkCmdPipelineBarrier(
            self.handle, after[0], before[0], 0, 1, memory, 0, vk.NULL, 0, vk.NULL
        )

    def end(self) -> None:
        vk.check(self.lib.vkEndCommandBuffer(self.handle), "record commands")

    def run(self) -> float:
        self.submit()
        return self.wait()

    def submit(self) -> None:
        device = self.device
        self.pending = True
        result = device.queue_lock.call(
            self.lib.vkQueueSubmit, device.queue, 1, self._submit, self._fence[0]
        )
        if result != vk.SUCCESS:
            self.pending = False
            device.check(result, "run the model")

    def wait(self) -> float:
        """Returns the seconds that it waited."""
        handle, fence, status = self.device.handle, self._fence[0], self.lib.vkGetFenceStatus
        deadline = (start := perf_counter()) + self._poll_seconds
        while (result := status(handle, fence)) > 0 and perf_counter() < deadline:
            pass
        while result in (vk.NOT_READY, vk.TIMEOUT):
            result = self.lib.vkWaitForFences(handle, 1, self._fence, 1, _SLEEP_NANOSECONDS)
        if result != vk.SUCCESS or self.device.lost:  # A lost device may signal all its fences.
            self.device.check(result or vk.DEVICE_LOST, "run the model")
        self.lib.vkResetFences(handle, 1, self._fence)
        self.pending = False
        return perf_counter() - start

    def settle(self) -> None:
        """After an interruption, let the device finish with these commands."""
        if self.pending:
            self.device.queue_lock.call(self.lib.vkQueueWaitIdle, self.device.queue)
            self.lib.vkResetFences(self.device.handle, 1, self._fence)
            self.pending = False
