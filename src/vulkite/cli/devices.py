"""`vulkite devices`"""

from dataclasses import asdict

from vulkite.cli import options, terminal
from vulkite.runtime import device


def devices(as_json: options.Json = False) -> None:
    """List the Vulkan devices. With --json, the result can be given to --target elsewhere."""
    found = device.devices()
    if as_json:
        terminal.say_json([asdict(info) for info in found])
        return
    default = device.choose(found, device.wanted_by_default())
    for index, info in enumerate(found):
        terminal.say(f"{index}: {info.name} ({info.kind}{', the default' * (index == default)})")
        terminal.say(f"   driver: {info.driver}")
        terminal.say(f"   features: {', '.join(info.features) or 'none beyond Vulkan 1.1'}")
