"""What a driver says about the steps that it compiles, where it says anything."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import NamedTuple

from vulkite import cache, hardware
from vulkite.program import Step
from vulkite.runtime import pipelines
from vulkite.runtime import vulkan as vk
from vulkite.runtime.device import Device, Resources

# Each driver has its own names, and its own unit of registers.
_REGISTERS = "Registers used", "VGPRs", "Max live registers", "GPRs", "Register Count"
_SPILLS = "Spills", "Spill Count", "STP Count", "Spilled VGPRs", "TMU Spills"


class Statistics(NamedTuple):
    registers: int | None = None
    spills: int | None = None


def statistics(steps: Sequence[Step], device: Device) -> list[Statistics]:
    """Answers are cached, since asking is compiling."""
    if hardware.STATISTICS not in device.info.features:
        return [Statistics()] * len(steps)
    distinct = {step.spirv: step for step in steps}
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        found = dict(zip(distinct, threads.map(partial(_cached, device), distinct.values())))
    return [found[step.spirv] for step in steps]


class SpillCounter:
    """Gives each step's spills. A driver that does not count them is asked about only one."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._counts: bool | None = None

    def __call__(self, steps: Sequence[Step]) -> list[int]:
        if self._counts is None and steps:
            self._counts = statistics(steps[:1], self._device)[0].spills is not None
        if not self._counts:
            return [0] * len(steps)
        return [each.spills or 0 for each in statistics(steps, self._device)]


def _cached(device: Device, step: Step) -> Statistics:
    entry = cache.path_of("statistics", device.info, device.physical.cache_uuid, step.spirv)
    if (saved := cache.read(entry)) is None:
        reported = {name.casefold(): value for name, value in _reported(step, device).items()}
        firsts = [
            next((reported[name] for name in map(str.casefold, names) if name in reported), None)
            for names in (_REGISTERS, _SPILLS)
        ]
        cache.write(entry, saved := json.dumps(firsts).encode())
    return Statistics(*json.loads(saved))


def _reported(step: Step, device: Device) -> dict[str, int]:
    address = device.lib.vkGetDeviceProcAddr(device.handle, b"vkGetPipelineExecutableStatisticsKHR")
    with closing(Resources(device)) as resources:
        layout = pipelines.make_layout(resources, pipelines.descriptor_types(step))
        pipeline = pipelines.make_pipeline(resources, step, layout, flags=vk.CAPTURE_STATISTICS)
        rows = vk.enumerate_all(
            vk.ffi.cast("GetStatistics", address),
            "VkPipelineExecutableStatisticKHR",
            device.handle,
            vk.struct("VkPipelineExecutableInfoKHR", pipeline=pipeline),
        )
    whole = vk.STATISTIC_INT64, vk.STATISTIC_UINT64
    return {vk.text(row.name): int(row.value) for row in rows if row.format in whole}
