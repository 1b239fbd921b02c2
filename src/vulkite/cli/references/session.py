"""Opening a model in ONNX Runtime."""

from pathlib import Path
from typing import Any

from vulkite.errors import ModelError, UsageError
from vulkite.importers import framework_of_file, require_extra


def onnxruntime_session(model: Path | bytes, save_to: Path | None = None) -> Any:
    """With `save_to`, also write the model with its batch norms and constants folded."""
    if isinstance(model, Path) and framework_of_file(model) != "onnx":
        raise UsageError(f"ONNX Runtime needs an ONNX file, which {model} is not.")
    onnxruntime = require_extra("onnxruntime", "quantize")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.x64quantprecision", "1")  # Else AVX2 saturates.
    if save_to:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(save_to)
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no common base.
        raise ModelError(f"ONNX Runtime cannot run the model: {error}") from error
