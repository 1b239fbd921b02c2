"""What every run of a program shares: its pipelines, and its weights on the device."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import closing

from vulkite import cache, sizes
from vulkite.errors import DeviceError
from vulkite.program import Program, Step
from vulkite.program.placement import Placement, place_role
from vulkite.runtime import pipelines
from vulkite.runtime import vulkan as vk
from vulkite.runtime.buffers import Buffer
from vulkite.runtime.commands import Commands
from vulkite.runtime.device import Resources

_STAGING_BYTES = 4 << 20
_LAVAPIPE, _MOST_TRIPS = 13, 65_535  # It ends a thread's loops there, and says nothing.


def _advice(dimensions: Mapping[str, int]) -> str:
    return " With `shapes=` fixed to this size, Vulkite can split the work." if dimensions else ""


class LoadedProgram:
    def __init__(
        self, program: Program, resources: Resources, threads: Executor, keep_pipelines: bool
    ) -> None:
        self.program, self.resources, self.device = program, resources, resources.device
        steps = program.steps_and_variants()
        self.weights = self.place("weights", {})
        self._check_memory("weights", self.weights)
        kinds = {pipelines.descriptor_types(step) for step in steps}
        self._layouts = {types: pipelines.make_layout(resources, types) for types in kinds}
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

    def layout(self, step: Step) -> pipelines.Layout:
        return self._layouts[pipelines.descriptor_types(step)]

    def _pipeline(self, step: Step) -> int:
        return pipelines.make_pipeline(self.resources, step, self.layout(step), self._cache)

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
