"""What every run of a program shares: its pipelines, and its weights on the device."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import closing
from typing import NamedTuple

from vulkite import cache, hardware, sizes
from vulkite.errors import DeviceError
from vulkite.program import PUSH_CONSTANT_BYTES, Program, Step
from vulkite.program.float_controls import keeping_nan
from vulkite.program.placement import Placement, place_role
from vulkite.runtime import vulkan as vk
from vulkite.runtime.buffers import Buffer
from vulkite.runtime.commands import Commands
from vulkite.runtime.device import Resources

_STAGING_BYTES = 4 << 20
_LAVAPIPE, _MOST_TRIPS = 13, 65_535  # It ends a thread's loops there, and says nothing.


def _advice(dimensions: Mapping[str, int]) -> str:
    return " With `shapes=` fixed to this size, Vulkite can split the work." if dimensions else ""


class Layout(NamedTuple):
    descriptors: int
    pipeline: int


class LoadedProgram:
    def __init__(
        self, program: Program, resources: Resources, threads: Executor, keep_pipelines: bool
    ) -> None:
        self.program, self.resources, self.device = program, resources, resources.device
        steps = program.steps_and_variants()
        self.weights = self.place("weights", {})
        self._check_memory("weights", self.weights)
        self.layouts = {n: self._layout(n) for n in {len(s.bindings) for s in steps}}
        distinct = {step.spirv: step for step in steps}
        digest = hashlib.sha256(b"".join(distinct)).digest()
        entry = cache.path_of(
            "pipelines", self.device.info, self.device.physical.cache_uuid, digest
        )
        # Drivers work without the GIL, so pipelines overlap each other and the upload.
        uploading = threads.submit(self._upload)
        saved = cache.read(entry) or b""
        self._cache = resources.create(
            "PipelineCache", initialDataSize=len(saved), pInitialData=saved
        )
        self.pipelines = dict(zip(distinct, threads.map(self._pipeline, distinct.values())))
        self.buffers = uploading.result()
        if keep_pipelines and len(compiled := self._compiled()) > len(saved):
            cache.write(entry, compiled)

    def _compiled(self) -> bytes:
        """The driver's own form of the pipelines."""
        query, size = self.device.lib.vkGetPipelineCacheData, vk.ffi.new("size_t *")
        query(self.device.handle, self._cache, size, vk.NULL)
        data = vk.ffi.new("char[]", size[0])
        whole = query(self.device.handle, self._cache, size, data) == vk.SUCCESS
        return bytes(vk.ffi.buffer(data, size[0])) if whole else b""

    def place(self, role: str, dimensions: Mapping[str, int]) -> Placement:
        placement, info = place_role(self.program, role, dimensions), self.device.info
        for block, spot in placement.ranges.items():
            if spot.nbytes > (limit := min(info.max_binding_bytes, sizes.LARGEST)):
                raise DeviceError(
                    f"{block.name} takes {spot.nbytes:,} bytes, but on {info.name} "
                    f"one tensor can take at most {limit:,}.{_advice(dimensions)}"
                )
        return placement

    def check_limits(self, dimensions: Mapping[str, int], activations: Placement) -> None:
        self._check_memory("weights and activations", self.weights, activations)
        for step in self.program.steps if self.device.info.driver_id == _LAVAPIPE else ():
            if (
                trip_count := sizes.evaluate(step.for_size(dimensions).trip_count, dimensions)
            ) > _MOST_TRIPS:
                raise DeviceError(
                    f"{', '.join(step.nodes)} would loop {trip_count:,} times, but "
                    f"{self.device.info.name} stops after {_MOST_TRIPS:,}.{_advice(dimensions)}"
                )

    def _check_memory(self, what: str, *placements: Placement) -> None:
        nbytes = sum(sum(placement.buffer_sizes) for placement in placements)
        if nbytes > self.device.memory_bytes:
            raise DeviceError(
                f"The model's {what} take {nbytes:,} bytes, "
                f"but {self.device.info.name} has {self.device.memory_bytes:,}."
            )

    def _layout(self, bindings: int) -> Layout:
        descriptors = self.resources.create(
            "DescriptorSetLayout",
            bindingCount=bindings,
            pBindings=[(i, vk.STORAGE_BUFFER, 1, vk.COMPUTE_SHADER) for i in range(bindings)],
        )
        pipeline = self.resources.create(
            "PipelineLayout",
            setLayoutCount=1,
            pSetLayouts=[descriptors],
            pushConstantRangeCount=1,
            pPushConstantRanges=[(vk.COMPUTE_SHADER, 0, PUSH_CONSTANT_BYTES)],
        )
        return Layout(descriptors, pipeline)

    def _pipeline(self, step: Step) -> int:
        spirv, features = step.spirv, self.device.info.trusted_features
        if hardware.KEEPS_FP32_NAN not in step.needs.features:  # It was planned for another GPU.
            spirv, _ = keeping_nan(spirv, features)
        with closing(Resources(self.device)) as temporary:
            module = temporary.create("ShaderModule", codeSize=len(spirv), pCode=spirv)
            fields = {"stage": vk.COMPUTE_SHADER, "module": module, "pName": b"main"}
            if step.needs.subgroup_size:
                fields["flags"] = vk.REQUIRE_FULL_SUBGROUPS
                fields["pNext"] = vk.struct(
                    "VkPipelineShaderStageRequiredSubgroupSizeCreateInfo",
                    requiredSubgroupSize=step.needs.subgroup_size,
                )
            info = vk.struct(
                "VkComputePipelineCreateInfo",
                flags=vk.DISPATCH_BASE,
                stage=vk.struct("VkPipelineShaderStageCreateInfo", **fields),
                layout=self.layouts[len(step.bindings)].pipeline,
            )
            action = f"compile the {step.op} kernel of {', '.join(step.nodes)}"
            return self.resources.make(
                "vkCreateComputePipelines", "vkDestroyPipeline", action, self._cache, 1, info
            )

    def _upload(self) -> list[Buffer]:
        buffers = [Buffer(self.resources, n, "weights") for n in self.weights.buffer_sizes]
        with closing(Resources(self.device)) as temporary:
            largest = max(self.weights.buffer_sizes, default=16)
            staging = Buffer(temporary, min(largest, _STAGING_BYTES), "staging")
            commands = Commands(temporary)
            for index, buffer in enumerate(buffers):
                for start in range(0, buffer.nbytes, staging.nbytes):
                    end = min(start + staging.nbytes, buffer.nbytes)
                    for block, spot in self.weights.ranges.items():
                        low, high = max(start, spot.offset), min(end, spot.end)
                        if spot.buffer == index and low < high and block.data is not None:
                            piece = block.data[low - spot.offset : high - spot.offset]
                            staging.bytes[low - start : high - start] = piece
                    region = vk.struct("VkBufferCopy", dstOffset=start, size=end - start)
                    commands.lib.vkCmdCopyBuffer(
                        commands.handle, staging.handle, buffer.handle, 1, region
                    )
                    commands.barrier(after=(vk.STAGE_TRANSFER, vk.TRANSFER_WRITE))
                    commands.end()
                    commands.run()
                    commands.start_over()
        return buffers
