"""`vulkite devices`"""

import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from vulkite.cli import options, terminal
from vulkite.hardware import DeviceInfo
from vulkite.runtime import device
from vulkite.runtime.discovery import skipped_devices
from vulkite.runtime.loader import install_advice
from vulkite.runtime.probe import probed


def devices(as_json: options.Json = False) -> None:
    """List the Vulkan devices. With --json, the result can be given to --target elsewhere."""
    found = device.devices()
    if as_json:
        terminal.say_json([asdict(_for_planning(*each)) for each in enumerate(found)])
        for reason in skipped_devices():
            logging.getLogger("vulkite").warning(reason)
        return
    default = device.choose(found, device.wanted_by_default())
    for index, info in enumerate(found):
        terminal.say(f"{index}: {info.name} ({info.kind}{', the default' * (index == default)})")
        terminal.say(f"   driver: {info.driver}")
        terminal.say(f"   features: {', '.join(info.features) or 'none beyond Vulkan 1.1'}")
    for reason in skipped_devices():
        terminal.say(reason)
    if all(info.kind == "software" for info in found) and not skipped_devices():
        terminal.say(f"Only a software device was found. {why_no_gpu()}")


def _for_planning(index: int, info: DeviceInfo) -> DeviceInfo:
    """With what only running a shader can tell."""
    return info if info.kind == "software" else probed(device.open_device(index))


def why_no_gpu(environ: Mapping[str, str] = os.environ, nodes: Path = Path("/dev/dri")) -> str:
    for variable in "VK_DRIVER_FILES", "VK_ICD_FILENAMES":
        if environ.get(variable):
            return f"{variable} limits which drivers are loaded: try without it."
    found = sorted(nodes.glob("renderD*"))
    if denied := [node for node in found if not os.access(node, os.R_OK | os.W_OK)]:
        return (
            f"You may not open {denied[0]}: run `sudo usermod -aG render $USER`, and log in again."
        )
    if sys.platform == "linux" and not found:
        return f"No GPU appears in {nodes}. A container or virtual machine must be given one."
    return (
        f"No installed driver runs this GPU with Vulkan 1.1. {install_advice()} "
        "Mesa hides a Mali-G52 or older unless PAN_I_WANT_A_BROKEN_VULKAN_DRIVER=1 is set."
    )
