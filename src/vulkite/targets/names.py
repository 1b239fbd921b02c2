"""What `target=` can name."""

import json
import os
from dataclasses import replace
from pathlib import Path

from vulkite.errors import UsageError
from vulkite.hardware import DeviceInfo
from vulkite.profiles import PROFILES
from vulkite.targets.families import for_device
from vulkite.targets.target import Target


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
        listed = [for_device(_device(entry)) for entry in json.loads(Path(name).read_bytes())]
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"{name} is not a file from `vulkite devices --json`: {error}") from error
    gpus = [target for target in listed if target.device.kind != "software"] or listed
    if len(gpus) != 1:
        raise UsageError(f"{name} lists {len(gpus)} GPUs; keep only the one to plan for.")
    return gpus[0]


def _device(entry: dict[str, object]) -> DeviceInfo:
    device = DeviceInfo(**entry)  # type: ignore[arg-type]
    device = replace(device, features=tuple(device.features))
    for key, default in vars(DeviceInfo("")).items():
        if type(getattr(device, key)) is not type(default):
            raise TypeError(f"{key} must be of type {type(default).__name__}")
    return device
