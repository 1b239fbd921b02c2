"""A program's steps for one input size, bound to buffers and ready to record."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from vulkite import sizes
from vulkite.errors import DeviceError
from vulkite.program import MAX_GROUPS, Block, Step
from vulkite.program.placement import Placement, barriers
from vulkite.runtime import vulkan as vk
from vulkite.runtime.buffers import Buffer
from vulkite.runtime.commands import Commands
from vulkite.runtime.device import Resources
from vulkite.runtime.loaded import LoadedProgram
from vulkite.runtime.pacing import Stretch
from vulkite.runtime.pipelines import descriptor_types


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
        self._resources = resources
        counts = Counter(type for step in self.steps for type in descriptor_types(step))
        counts[vk.STORAGE_BUFFER] += 1  # A pool may not be empty.
        pool = resources.create(
            "DescriptorPool",
            maxSets=len(self.steps) + 1,
            poolSizeCount=len(counts),
            pPoolSizes=[*counts.items()],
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
            pSetLayouts=[self.loaded.layout(step).descriptors],
        )
        vk.check(self.lib.vkAllocateDescriptorSets(device, info, made), "bind buffers")
        first = 0
        for words, run in itertools.groupby(step.texel_words):  # One write serves each run.
            blocks = step.bindings[first : first + len([*run])]
            write = vk.struct(
                "VkWriteDescriptorSet",
                dstSet=made[0],
                dstBinding=first,
                descriptorCount=len(blocks),
                descriptorType=descriptor_types(step)[first],
                pBufferInfo=[*map(self._range, blocks)],
                pTexelBufferView=[self._view(block, words) for block in blocks if words],
            )
            self.lib.vkUpdateDescriptorSets(device, 1, write, 0, vk.NULL)
            first += len(blocks)
        return made

    def _range(self, block: Block) -> tuple[int, int, int]:
        spot = self.placements[block.role].ranges[block]
        return self.buffers[block.role][spot.buffer].handle, spot.offset, spot.nbytes

    def _view(self, block: Block, words: int) -> int:
        (buffer, offset, nbytes), info = self._range(block), self.loaded.device.info
        if (count := nbytes // (4 * words)) > info.max_texels:
            raise DeviceError(
                f"{block.name} is read as {count:,} texels, but {info.name} allows "
                f"{info.max_texels:,}. Compile the model for this device."
            )
        format = vk.TEXEL_FORMATS[words]
        return self._resources.create(
            "BufferView", buffer=buffer, format=format, offset=offset, range=nbytes
        )

    def _dispatch(self, commands: Any, number: int, groups: range) -> None:
        lib, step = self.lib, self.steps[number]
        layout = self.loaded.layout(step).pipeline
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
