"""Run PyTorch and ONNX vision models on any Vulkan GPU."""

from vulkite.adapters.session import InferenceSession, patch_onnxruntime
from vulkite.compiler import compile
from vulkite.errors import (
    DeviceError,
    InputError,
    ModelError,
    UnsupportedError,
    UsageError,
    VulkiteError,
)
from vulkite.model import Model, load
from vulkite.runtime.device import devices
from vulkite.tiling import run_tiled

__all__ = [
    "DeviceError",
    "InferenceSession",
    "InputError",
    "Model",
    "ModelError",
    "UnsupportedError",
    "UsageError",
    "VulkiteError",
    "compile",
    "devices",
    "load",
    "patch_onnxruntime",
    "run_tiled",
]
