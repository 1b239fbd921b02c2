"""A model's own framework on the CPU, as the reference for `verify`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vulkite.errors import ModelError, UsageError
from vulkite.importers import framework_of_file, require_extra

Arrays = Mapping[str, NDArray[Any]]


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


def outputs(path: Path, feeds: Arrays) -> list[NDArray[Any]]:
    if framework_of_file(path) == "onnx":
        return list(onnxruntime_session(path).run(None, feeds))
    return _interpret(path, feeds)[0]


def layers(path: Path, feeds: Arrays) -> dict[str, tuple[str, NDArray[Any]]]:
    """In order, by the name that `outputs=` takes: each layer's own name, and its float result."""
    if framework_of_file(path) == "torch":
        return _interpret(path, feeds)[1]
    import onnx

    from vulkite.importers.onnx import read

    model, computed = read(path)[0], set(feeds)
    names = {}
    for node in model.graph.node:
        if computed.intersection(node.input):
            computed.update(node.output)
            names[node.output[0]] = f"{node.name or node.output[0]} ({node.op_type})"
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    values = onnxruntime_session(model.SerializeToString()).run(None, feeds)
    floats = (getattr(value, "dtype", np.dtype(int)).kind == "f" for value in values)
    return {key: (names[key], value) for key, value, wanted in zip(names, values, floats) if wanted}


def _interpret(
    path: Path, feeds: Arrays
) -> tuple[list[NDArray[Any]], dict[str, tuple[str, NDArray[Any]]]]:
    import torch

    from vulkite.importers.torch import archive, decomposed
    from vulkite.importers.torch.converter import module_paths

    program, found = decomposed(archive.read(path)), {}
    weights = {**program.state_dict, **program.constants}

    class Recorder(torch.fx.Interpreter):
        def run_node(self, node: torch.fx.Node) -> Any:
            value = super().run_node(node)
            if node.op == "call_function" and torch.is_tensor(value) and value.is_floating_point():
                found[node.name] = (
                    f"{[node.name, *module_paths(node)][-1]} ({node.target})",
                    value.numpy(force=True),
                )
            return value

    args = [
        torch.tensor(feeds[spec.arg.name])
        if spec.arg.name in feeds
        else weights.get(str(spec.target), getattr(spec.arg, "value", None))
        for spec in program.graph_signature.input_specs
    ]
    with torch.no_grad():
        results = Recorder(program.graph_module).run(*args, enable_io_processing=False)
    return [result.numpy(force=True) for result in results if torch.is_tensor(result)], found
