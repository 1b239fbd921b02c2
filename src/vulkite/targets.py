"""What to plan for: a device's limits and features, and the rules that suit its family."""

import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from vulkite.errors import UsageError
from vulkite.hardware import AMD, APPLE, ARM, BROADCOM, INTEL, NVIDIA, QUALCOMM, DeviceInfo
from vulkite.profiles import PROFILES

REGISTER_FILE = 65536  # That the threads on one core share, where the rules count them.
_AMD_PROPRIETARY = 1
_ADRENO_OLD = {680, 685, 690}  # Despite their numbers, these are of the 640's generation,
_ADRENO_NEW = {635, 642, 643, 644}  # and these of the 660's.


@dataclass(frozen=True)
class Target:
    """The defaults are for a GPU that we know nothing about."""

    device: DeviceInfo
    cores: int = 4  # Units that each run workgroups of their own.
    registers: int = 64  # 32-bit registers that a thread can use without spilling.
    shared_on_chip: bool = True
    use_matrices: bool = False
    pairs_layers: bool = False  # Whether a dispatch costs enough to run two layers in one.
    winograd_from: tuple[int, int] | None = None  # A layer's channels and multiply-adds, in fp32.
    cache_bytes: int = 0  # How much of the weights stays cached between calls, where known.
    depthwise_tile: tuple[int, int] = (2, 1)  # Width and height, where the registers allow.
    depthwise_unroll: bool = False  # Otherwise a loop takes the kernel's rows in turn.
    thread_bytes: int = 8  # How much of a pixel's channels one thread takes, from four channels up.
    threads: int = 64  # In a workgroup whose threads do not cooperate.

    @property
    def spare_registers(self) -> bool:
        """Whether it pays to load early: a bias, a residual, or a loop's next turns."""
        return self.registers > 192

    @property
    def packs_halves(self) -> bool:
        """Whether it surely has an instruction for that. SwiftShader's makes infinity NaN."""
        return self.device.maker in (AMD, APPLE, ARM, BROADCOM, INTEL, NVIDIA, QUALCOMM)

    def allows(self, threads: int, shared_bytes: int) -> bool:
        return threads <= self.device.max_threads and shared_bytes <= self.device.max_shared_bytes


def for_device(device: DeviceInfo) -> Target:
    vendor, device = device.maker, replace(device, features=device.trusted_features)
    target = Target(device, cores=device.cores or (32 if device.kind == "discrete" else 4))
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
            winograd_from=(128, 2_000_000 * target.cores),
            cache_bytes=(256 << 10) * device.cores * (vendor == NVIDIA),
            depthwise_tile=(4, 2),
            depthwise_unroll=True,
            thread_bytes=16,
            threads=128,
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
        )
    return target


def _is_adreno_660_or_later(name: str) -> bool:
    if found := re.search(r"(?<!\d)\d{3}(?!\d)", name):
        model = int(found[0])
        return model in _ADRENO_NEW or (model >= 660 and model not in _ADRENO_OLD)
    return bool(re.search(r"\bX\d", name))  # The laptop parts, such as the X1-85.


def named(name: str | os.PathLike[str]) -> Target:
    """A profile, or the one device in a file from `vulkite devices --json`."""
    if (key := str(name).strip().lower()) in PROFILES:
        return for_device(PROFILES[key])
    if not Path(name).is_file():
        raise UsageError(
            f"There is no target {str(name)!r}. Name one of {', '.join(PROFILES)}, "
            "or a file from `vulkite devices --json`."
        )
    try:
        listed = [_device(entry) for entry in json.loads(Path(name).read_bytes())]
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"{name} is not a file from `vulkite devices --json`: {error}") from error
    gpus = [device for device in listed if device.kind != "software"] or listed
    if len(gpus) != 1:
        raise UsageError(f"{name} lists {len(gpus)} GPUs; keep only the one to plan for.")
    return for_device(gpus[0])


def _device(entry: dict[str, object]) -> DeviceInfo:
    device = DeviceInfo(**entry)  # type: ignore[arg-type]
    device = replace(device, features=tuple(device.features))
    for key, default in vars(DeviceInfo("")).items():
        if type(getattr(device, key)) is not type(default):
            raise TypeError(f"{key} must be of type {type(default).__name__}")
    return device
