"""Refusing a program that needs more than a device has."""

from vulkite.errors import DeviceError
from vulkite.probe import probed
from vulkite.program import Program
from vulkite.runtime.device import Device


def check_needs(program: Program, device: Device) -> None:
    # Probing takes time, so it is left until something seems to be missing.
    if program.unmet_by(device.info) and (unmet := program.unmet_by(probed(device))):
        raise DeviceError(
            f"{device.info.name} lacks what this model was planned with: "
            f"{'; '.join(unmet)}. Compile it for this device."
        )
