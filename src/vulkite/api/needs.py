"""Refusing a program that needs more than a device has, and saying what would work."""

from vulkite.errors import DeviceError
from vulkite.hardware import DeviceInfo
from vulkite.profiles import PROFILES
from vulkite.program import Needs, Program
from vulkite.runtime.device import Device
from vulkite.runtime.probe import probed


def check_needs(program: Program, device: Device) -> None:
    # Probing takes time, so it is left until something seems to be missing.
    if program.unmet_by(device.info) and program.unmet_by(info := probed(device)):
        raise DeviceError(_refusal(program, info))


def _refusal(program: Program, device: DeviceInfo) -> str:
    driver = f", with {device.driver}," if device.driver else ""
    unmet = "; ".join(program.unmet_by(device))
    sentences = [f"{device.name}{driver} lacks what this model was planned with: {unmet}."]
    sentences += [
        f"On {profile.name}, that needs {profile.driver}."
        for profile in PROFILES.values()
        if profile.driver and profile.maker == device.maker and not program.unmet_by(profile)
    ]
    target = _best_target(device)
    alternative = f', or with target="{target}"' if target else ""
    return " ".join([*sentences, f"Compile it for this device{alternative}."])


def _best_target(device: DeviceInfo) -> str | None:
    """The richest profile, of its maker or of none, whose every program would load there."""
    suitable = [
        name
        for name, profile in PROFILES.items()
        if profile.maker in (device.maker, 0) and not _all_of(profile).unmet_by(device)
    ]
    return max(
        suitable,
        key=lambda name: (bool(PROFILES[name].maker), len(PROFILES[name].features)),
        default=None,
    )


def _all_of(profile: DeviceInfo) -> Needs:
    limits = profile.max_threads, profile.max_shared_bytes, profile.max_bindings
    return Needs(frozenset(profile.features), *limits, profile.subgroup_size)
