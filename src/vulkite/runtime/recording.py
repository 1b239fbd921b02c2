"""A program's dispatches for one input size."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite import sizes
from vulkite.errors import DeviceError
from vulkite.program import MAX_GROUPS, Port, Step
from vulkite.program.placement import Placement, barriers
from vulkite.runtime import vulkan as vk
from vulkite.runtime.buffers import Buffer
from vulkite.runtime.commands import Commands
from vulkite.runtime.copying import LARGE_BYTES, copy_large
from vulkite.runtime.device import Resources
from vulkite.runtime.loaded import LoadedProgram


class Recording:
    """`placements` and `buffers` are by role, and hold all but the weights."""

    def __init__(
        self,
        loaded: LoadedProgram,
        dimensions: Mapping[str, int],
        placements: Mapping[str, Placement],
        buffers: Mapping[str, list[Buffer]],
    ) -> None:
        self.loaded, self.lib, self.dimensions = loaded, loaded.device.lib, dimensions
        self.placements = {**placements, "weights": loaded.weights}
        self.buffers = {**buffers, "weights": loaded.buffers}
        self.steps = [step.for_size(dimensions) for step in loaded.program.steps]
        self.inputs = [self._view(port) for port in loaded.program.inputs]
        self.outputs = [self._view(port) for port in loaded.program.outputs]
        self._not_coherent = [buffer for buffer in buffers["output"] if not buffer.coherent]
        self.resources = Resources(loaded.device)
        try:
            self._sets = self._bind_all()
            self.commands = self._record(self.resources)
        except BaseException:
            self.resources.close()
            raise

    def run(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        try:
            self.start(arrays)
            return self.finish()
        finally:
            self.commands.settle()

    def start(self, arrays: Sequence[NDArray[Any]]) -> None:
        """With no arrays, the inputs are those already in place."""
        for view, array in zip(self.inputs, arrays):
            if view.nbytes < LARGE_BYTES:
                view[...] = array
            else:
                copy_large(view, array)
        self.commands.submit()

    def finish(self) -> list[NDArray[Any]]:
        self.commands.wait()
        for buffer in self._not_coherent:
            buffer.invalidate()
        return [
            view.copy() if view.nbytes < LARGE_BYTES else copy_large(np.empty_like(view), view)
            for view in self.outputs
        ]

    def gpu_seconds(self, marks: Sequence[int], runs: int) -> NDArray[np.float64]:
        """Run again on the last inputs. For each run, the time between successive `marks`.

        Mark `i` lies before step `i`. Steps on either side of a mark do not overlap.
        """
        device = self.loaded.device
        if not device.physical.timestamp_bits:
            raise DeviceError(f"{device.info.name} cannot time its work.")
        ticks = np.empty((runs, len(marks)), np.uint64)
        with closing(Resources(device)) as temporary:
            pool = temporary.create(
                "QueryPool", queryType=vk.QUERY_TIMESTAMP, queryCount=len(marks)
            )
            commands = self._record(temporary, marks, pool)
            for row in ticks:
                commands.run()
                destination = row.nbytes, vk.ffi.from_buffer(row), row.itemsize
                result = self.lib.vkGetQueryPoolResults(
                    device.handle, pool, 0, len(marks), *destination, vk.RESULT_64_BIT_AND_WAIT
                )
                vk.check(result, "read timestamps")
        elapsed = np.diff(ticks) & np.uint64(2**device.physical.timestamp_bits - 1)
        return elapsed.astype(np.float64) * device.physical.tick_seconds

    def _view(self, port: Port) -> NDArray[Any]:
        spot = self.placements[port.block.role].ranges[port.block]
        shape = [sizes.evaluate(size, self.dimensions) for size in port.shape]
        mapped = self.buffers[port.block.role][spot.buffer].bytes
        return np.ndarray(shape, port.dtype, mapped.data, spot.offset)

    def _bind_all(self) -> list[Any]:
        total = sum(len(step.bindings) for step in self.steps)
        pool = self.resources.create(
            "DescriptorPool",
            maxSets=len(self.steps) + 1,
            poolSizeCount=1,
            pPoolSizes=[(vk.STORAGE_BUFFER, total + 1)],
        )
        return [self._bind(step, pool) for step in self.steps]

    def _bind(self, step: Step, pool: int) -> Any:
        device, made = self.loaded.device.handle, vk.ffi.new("Handle *")
        info = vk.struct(
            "VkDescriptorSetAllocateInfo",
            descriptorPool=pool,
            descriptorSetCount=1,
            pSetLayouts=[self.loaded.layouts[len(step.bindings)].descriptors],
        )
        vk.check(self.lib.vkAllocateDescriptorSets(device, info, made), "bind buffers")
        ranges = []
        for block in step.bindings:
            spot = self.placements[block.role].ranges[block]
            ranges.append((self.buffers[block.role][spot.buffer].handle, spot.offset, spot.nbytes))
        write = vk.struct(
            "VkWriteDescriptorSet",
            dstSet=made[0],
            descriptorCount=len(ranges),
            descriptorType=vk.STORAGE_BUFFER,
            pBufferInfo=ranges,
        )
        self.lib.vkUpdateDescriptorSets(device, 1, write, 0, vk.NULL)
        return made

    def _record(self, resources: Resources, marks: Sequence[int] = (), pool: int = 0) -> Commands:
        commands = Commands(resources)
        if marks:
            self.lib.vkCmdResetQueryPool(commands.handle, pool, 0, len(marks))
        queries = {step: query for query, step in enumerate(marks)}

        def mark(index: int) -> None:
            if index in queries:
                self.lib.vkCmdWriteTimestamp(commands.handle, vk.STAGE_BOTTOM, pool, queries[index])

        waits = barriers(self.steps, self.placements["activation"].ranges)
        for index, step in enumerate(self.steps):
            if waits[index] or index in queries:
                commands.barrier()
            mark(index)
            self._dispatch(commands.handle, step, self._sets[index])
        commands.barrier(before=(vk.STAGE_HOST, vk.HOST_READ))
        mark(len(self.steps))
        commands.end()
        return commands

    def _dispatch(self, commands: Any, step: Step, descriptors: Any) -> None:
        lib, layout = self.lib, self.loaded.layouts[len(step.bindings)].pipeline
        lib.vkCmdBindPipeline(commands, vk.BIND_COMPUTE, self.loaded.pipelines[step.spirv])
        lib.vkCmdBindDescriptorSets(
            commands, vk.BIND_COMPUTE, layout, 0, 1, descriptors, 0, vk.NULL
        )
        groups = sizes.evaluate(step.groups, self.dimensions)
        parameters = [sizes.evaluate(size, self.dimensions) for size in step.parameters]
        for first in range(0, groups, MAX_GROUPS):
            if parameters or not sizes.surely_at_most(step.groups, MAX_GROUPS):
                values = [first, *parameters]
                lib.vkCmdPushConstants(
                    commands, layout, vk.COMPUTE_SHADER, 0, 4 * len(values), values
                )
            lib.vkCmdDispatch(commands, min(groups - first, MAX_GROUPS), 1, 1)
