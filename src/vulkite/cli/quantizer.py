"""Driving ONNX Runtime's quantizer."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from vulkite.cli.references.session import onnxruntime_session
from vulkite.errors import InputError, UsageError
from vulkite.importers import Request
from vulkite.importers.onnx import read
from vulkite.importers.onnx.converter import declared_inputs
from vulkite.importers.request import check_names

Feeds = dict[str, Any]
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_PER_CHANNEL_OPSET = 13
_FEWEST_WEIGHTS = 64  # A layer with no more after a softmax is a box decoder's weighted sum.


class Quantizer:
    def __init__(
        self, path: Path, shapes: Mapping[str, Sequence[int | None]], exclude: list[str]
    ) -> None:
        self.model = model = read(path)[0]
        self.float_bytes = model.ByteSize()
        self.inputs = list(
            Request(shapes=shapes).input_nodes(declared_inputs(model.graph)).values()
        )
        if any(
            "Quantize" in node.op_type or "QLinear" in node.op_type for node in model.graph.node
        ):
            raise UsageError(f"{path} is already quantized.")
        if any(x.version < _PER_CHANNEL_OPSET for x in model.opset_import if not x.domain):
            self.model = model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
        for node in model.graph.node:
            node.name = node.name or node.output[0]
        names = [node.name for node in model.graph.node]
        self.excluded = _tail(model.graph)
        for pattern in exclude:
            matches = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
            check_names(matches or [pattern], names)
            self.excluded += [name for name in matches if name not in self.excluded]
        self.reference = onnxruntime_session(model.SerializeToString())

    def check(self, feeds: Feeds) -> None:
        try:
            self.reference.run(None, feeds)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise InputError(str(error)) from error

    def write(self, output: Path, samples: Callable[[str], Iterator[Feeds]]) -> dict[str, float]:
        """Returns each output's relative L2 error."""
        calibration = samples("Calibrating")

        class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
            def get_next(self) -> Feeds | None:
                return next(calibration, None)

        with tempfile.TemporaryDirectory(dir=output.parent) as folder, ExitStack() as undo:
            undo.callback(logging.root.setLevel, logging.root.level)
            logging.root.setLevel(logging.ERROR)  # Its advice is for those who call it directly.
            folded, quantized = Path(folder, "folded.onnx"), Path(folder, "quantized.onnx")
            # Opening a session folds batch norms and constants, as the quantizer expects.
            onnxruntime_session(self.model.SerializeToString(), save_to=folded)
            quantization.quantize_static(
                folded, quantized, Reader(), per_channel=True, nodes_to_exclude=self.excluded
            )
            errors = self._errors(onnxruntime_session(quantized), samples("Comparing"))
            os.replace(quantized, output)
        return errors

    def _errors(self, quantized: Any, samples: Iterator[Feeds]) -> dict[str, float]:
        names = [value.name for value in self.model.graph.output]
        squares = np.zeros((len(names), 2))
        for feeds in samples:
            for sums, ours, exact in zip(
                squares, quantized.run(names, feeds), self.reference.run(names, feeds)
            ):
                sums += np.sum((ours - np.float64(exact)) ** 2), np.sum(np.float64(exact) ** 2)
        return dict(zip(names, np.sqrt(squares[:, 0] / np.maximum(squares[:, 1], 1e-30)).tolist()))


def _tail(graph: onnx.GraphProto) -> list[str]:
    """The nodes after the last real layers. One scale for boxes and scores zeroes the scores."""
    producers = {name: node for node in graph.node for name in node.output}
    weights = {tensor.name: np.prod(tensor.dims) for tensor in graph.initializer}

    def decodes(layer: onnx.NodeProto) -> bool:
        before = producers.get(layer.input[0])
        while before is not None and before.op_type in ("Transpose", "Reshape"):
            before = producers.get(before.input[0])
        small = weights.get(layer.input[1], np.inf) <= _FEWEST_WEIGHTS
        return small and before is not None and before.op_type == "Softmax"

    feeds_a_layer: set[str] = set()
    tail = []
    for node in reversed(graph.node):
        if feeds_a_layer.intersection(node.output) or (
            node.op_type in _LAYERS and not decodes(node)
        ):
            feeds_a_layer.update(node.input)
        else:
            tail.append(node.name)
    return tail[::-1]
