"""The rules that suit each family of GPUs."""

import re
from dataclasses import replace
from typing import Any

from vulkite.hardware import (
    AMD,
    APPLE,
    ARM,
    BROADCOM,
    INTEL,
    NVIDIA,
    QUALCOMM,
    QUALCOMM_DRIVER,
    DeviceInfo,
)
from vulkite.targets import chips
from vulkite.targets.costs import h100
from vulkite.targets.target import Target

_COSTS = {NVIDIA: h100.COSTS}  # Of the makers whose GPUs have been timed.
_AMD_PROPRIETARY = 1
_ADRENO_OLD = {680, 685, 690}  # Despite their numbers, these are of the 640's generation,
_ADRENO_NEW = {635, 642, 643, 644}  # and these of the 660's.


def for_device(device: DeviceInfo) -> Target:
    vendor, device = device.maker, replace(device, features=device.trusted_features)
    costs, discrete = _COSTS.get(vendor, Target.costs), device.kind == "discrete"
    target = Target(
        device,
        costs,
        cores=device.cores or (32 if discrete else 4),
        # A copy within unified memory is short.
        microbatching=costs.microbatching if discrete else None,
        # AMD's own driver has offered matrices on chips that only emulate them.
        use_matrices=vendor in (NVIDIA, AMD) and device.driver_id != _AMD_PROPRIETARY,
        layouts=device.matrix_layouts(),
        reads_texels=device.driver_id == QUALCOMM_DRIVER,
    )
    if vendor == NVIDIA or (vendor == AMD and discrete):
        return replace(
            target,
            registers=224,
            pairs_layers=True,
            winograd_from=(costs.winograd_channels, costs.winograd_work_for_a_core * target.cores),
            cache_bytes=costs.cache_bytes_for_a_core * device.cores * (vendor == NVIDIA),
            depthwise_tile=(4, 2),
            depthwise_unroll=True,
            thread_bytes=16,
            threads=128,
            prefetches_epilogue=True,
            unrolls_loops=True,
            uses_staged_core=True,
        )
    if device.kind == "software":
        return replace(
            target,
            cores=1,
            registers=128,
            shared_on_chip=False,
            thread_bytes=16,
            winograd_from=(32, 10**7),
            counts_instructions=True,
            shares_columns=True,
            sums_in_memory=True,
            loads_pairs=True,
        )
    return _small(target)


def _small(target: Target) -> Target:
    """A GPU that is full at batch 1, and is planned from its chip's counts."""
    device = target.device

    def of(chip: chips.Chip, cores: int, **rules: Any) -> Target:
        cores = device.cores or (target.cores if device.kind == "discrete" else cores)
        return replace(target, chip=chip, cores=cores, registers=chip.registers, **rules)

    if device.maker == ARM:
        is_bifrost = re.search(r"G\d[126]\b", device.name)  # Such as the G52 and the G76.
        return of(
            chips.OLD_MALI if is_bifrost else chips.MALI,
            4,
            shared_on_chip=False,
            depthwise_tile=(1, 1),
        )
    if device.maker == BROADCOM:
        return of(chips.V3D, 1, shared_on_chip=False, depthwise_tile=(1, 1))
    if device.maker == QUALCOMM:
        with_texels = chips.ADRENO_WITH_TEXELS if target.reads_texels else None
        if _is_adreno_660_or_later(device.name):
            return of(with_texels or chips.ADRENO, 6, depthwise_tile=(4, 2))
        return of(with_texels or chips.OLD_ADRENO, 2, depthwise_tile=(4, 1))
    if device.maker == AMD:
        return of(chips.AMD, 8, depthwise_tile=(4, 2))
    if device.maker == INTEL:
        return of(chips.INTEL, 6, depthwise_tile=(4, 1))
    if device.maker == APPLE:
        return of(chips.APPLE, 8, depthwise_tile=(4, 1))
    return of(chips.UNKNOWN, 4)


def _is_adreno_660_or_later(name: str) -> bool:
    if found := re.search(r"(?<!\d)\d{3}(?!\d)", name):
        model = int(found[0])
        return model in _ADRENO_NEW or (model >= 660 and model not in _ADRENO_OLD)
    return bool(re.search(r"\bX\d", name))  # The laptop parts, such as the X1-85.
