"""The rules that suit each family of GPUs."""

import re
from dataclasses import replace

from vulkite.hardware import AMD, APPLE, ARM, BROADCOM, NVIDIA, QUALCOMM, DeviceInfo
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
        layouts=device.matrix_layouts(),
    )
    if vendor in (ARM, BROADCOM):  # Of their 64 registers, the compilers keep a few.
        return replace(target, registers=56, shared_on_chip=False, depthwise_tile=(1, 1))
    if vendor == QUALCOMM:
        if _is_adreno_660_or_later(device.name):
            return replace(target, registers=160, depthwise_tile=(4, 2), depthwise_unroll=True)
        return replace(target, cores=2, depthwise_tile=(4, 1))
    if vendor in (NVIDIA, AMD):
        return replace(
            target,
            registers=224,
            # AMD's own driver has offered matrices on chips that only emulate them.
            use_matrices=device.driver_id != _AMD_PROPRIETARY,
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
            splits_freely=True,
        )
    if vendor == APPLE:  # It runs fewer threads above 52 registers, but spills only above 128.
        return replace(target, cores=device.cores or 8, registers=96, depthwise_tile=(4, 1))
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
    return target


def _is_adreno_660_or_later(name: str) -> bool:
    if found := re.search(r"(?<!\d)\d{3}(?!\d)", name):
        model = int(found[0])
        return model in _ADRENO_NEW or (model >= 660 and model not in _ADRENO_OLD)
    return bool(re.search(r"\bX\d", name))  # The laptop parts, such as the X1-85.
