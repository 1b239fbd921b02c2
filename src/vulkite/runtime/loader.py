"""Where each system keeps the Vulkan loader, what to install if it has none, and its settings."""

import os
import sys
from collections.abc import Mapping
from pathlib import PurePosixPath, PureWindowsPath


def loader_paths(
    platform: str = sys.platform, environ: Mapping[str, str] = os.environ
) -> list[str]:
    if chosen := environ.get("VULKITE_LOADER"):
        return [chosen]
    sdk = environ.get("VULKAN_SDK")
    if platform == "win32":
        in_sdk = [str(PureWindowsPath(sdk, "Bin", "vulkan-1.dll"))] if sdk else []
        return ["vulkan-1.dll", *in_sdk]
    if platform == "darwin":
        # Homebrew's folders and the SDK's are not on the default search path.
        folders = ["", *([f"{sdk}/lib"] if sdk else []), "/opt/homebrew/lib", "/usr/local/lib"]
        names = "libvulkan.1.dylib", "libMoltenVK.dylib"
        return [str(PurePosixPath(folder, name)) for name in names for folder in folders]
    # Android has no versioned name, and Python before 3.13 calls it "linux".
    return ["libvulkan.so.1", "libvulkan.so", "/system/lib64/libvulkan.so"]


def driver_settings(platform: str = sys.platform) -> dict[str, str]:
    """Environment variables to set before the driver starts, unless the user has."""
    # Before 1.4, MoltenVK by default uses fast math even in shaders that declare otherwise.
    return {"MVK_CONFIG_FAST_MATH_ENABLED": "2"} if platform == "darwin" else {}


def install_advice(platform: str = sys.platform) -> str:
    advice = {
        "win32": "Install the current graphics driver from your GPU's maker",
        "darwin": "Run `brew install vulkan-loader molten-vk`, or install the Vulkan SDK",
        "android": "In Termux, run `pkg install vulkan-loader-android`",
    }
    linux = (
        "On Debian or Ubuntu, run `sudo apt install libvulkan1 mesa-vulkan-drivers` "
        "(an NVIDIA GPU needs NVIDIA's driver too)"
    )
    return f"{advice.get(platform, linux)}. VULKITE_LOADER names a loader in an unusual place."
