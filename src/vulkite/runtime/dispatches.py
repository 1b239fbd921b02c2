"""A program's steps for one input size, bound to buffers and ready to record."""

from collections.abc import Mapping, Sequence
from typing import Any

from vulkite import sizes
from vulkite.program import MAX_GROUPS, Step
from vulkite.program.placement import Placement, barriers
from vulkite.runtime import vulkan as vk
from vulkite.runtime.buffers import Buffer
from vulkite.runtime.commands import Commands
from vulkite.runtime.device import Resources
from vulkite.runtime.loaded import LoadedProgram
from vulkite.runtime.pacing import Stretch


class Dispatches:
    """`placements` and `buffers` are by role, and hold all but the weights."""

    def __init__(
        self,
        loaded: LoadedProgram,
        resources: Resources,
        dimensions: Mapping[str, int],
        placements: Mapping[str, Placement],
        buffers: Mapping[str, list[Buffer]],
    ) -> None:
        self.loaded, self.lib, self.dimensions = loaded, loaded.device.lib, dimensions
        self.placements = {**placements, "weights": loaded.weights}
        self.buffers = {**buffers, "weights": loaded.buffers}
        self.steps = [step.for_size(dimensions) for step in loaded.program.steps]
        self.groups = [sizes.evaluate(step.groups, dimensions) for step in self.steps]
        self._waits = barriers(self.steps, placements["activation"].ranges)
        pool = resources.create(
            "DescriptorPool",
            maxSets=len(self.steps) + 1,
            poolSizeCount=1,
            pPoolSizes=[(vk.STORAGE_BUFFER, 1 + sum(len(step.bindings) for step in self.steps))],
        )
        self._sets = [self._bind(step, pool) for step in self.steps]

    def work(self) -> list[tuple[int, int]]:
        """Each step's operations, and the bytes that it binds."""
        return [
            (
                sizes.evaluate(step.operations, self.dimensions),
                sum(self.placements[block.role].ranges[block].nbytes for block in step.bindings),
            )
            for step in self.steps
        ]

    def record(
        self,
        resources: Resources,
        submits: Sequence[Sequence[Stretch]],
        marks: Sequence[int] = (),
        pool: int = 0,
    ) -> list[Commands]:
        """With `marks`, write a timestamp into `pool` before each of those steps."""
        recorded, marked = [Commands(resources) for _ in submits], 0
        if marks:
            self.lib.vkCmdResetQueryPool(recorded[0].handle, pool, 0, len(marks))

        def mark_up_to(step: int, commands: Commands) -> None:
            nonlocal marked
            while marked < len(marks) and marks[marked] <= step:
                commands.barrier()
                self.lib.vkCmdWriteTimestamp(commands.handle, vk.STAGE_BOTTOM, pool, marked)
                marked += 1

        done = 0
        for commands, stretches in zip(recorded, submits):
            for step, groups in stretches:
                is_marked = marked < len(marks) and marks[marked] <= step
                if any(self._waits[done : step + 1]) and not is_marked:
                    commands.barrier()
                mark_up_to(step, commands)
                self._dispatch(commands.handle, step, groups)
                done = step + 1
        mark_up_to(len(self.steps), recorded[-1])
        recorded[-1].barrier(before=(vk.STAGE_HOST, vk.HOST_READ))
        for commands in recorded:
            commands.end()
        return recorded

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

    def _dispatch(self, commands: Any, number: int, groups: range) -> None:
        lib, step = self.lib, self.steps[number]
        layout = self.loaded.layouts[len(step.bindings)].pipeline
        lib.vkCmdBindPipeline(commands, vk.BIND_COMPUTE, self.loaded.pipelines[step.spirv])
        lib.vkCmdBindDescriptorSets(
            commands, vk.BIND_COMPUTE, layout, 0, 1, self._sets[number], 0, vk.NULL
        )
        parameters = [sizes.evaluate(size, self.dimensions) for size in step.parameters]
        for pushed in range(groups.start - groups.start % MAX_GROUPS, groups.stop, MAX_GROUPS):
            if parameters or not sizes.surely_at_most(step.groups, MAX_GROUPS):
                values = [pushed, *parameters]
                lib.vkCmdPushConstants(
                    commands, layout, vk.COMPUTE_SHADER, 0, 4 * len(values), values
                )
            first, end = max(groups.start - pushed, 0), min(groups.stop - pushed, MAX_GROUPS)
            lib.vkCmdDispatchBase(commands, first, 0, 0, end - first, 1, 1)
