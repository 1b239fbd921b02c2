"""Run PyTorch and ONNX vision models on any Vulkan GPU."""

from vulkite.adapters.session import InferenceSession, patch_onnxruntime
from vulkite.api.compiler import compile
from vulkite.api.model import Model, load
from vulkite.api.tiling import run_tiled
from vulkite.errors import (
    DeviceError,
    InputError,
    ModelError,
    UnsupportedError,
    UsageError,
    VulkiteError,
)
from vulkite.runtime.device import devices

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
