"""An `onnx.backend`, which ONNX's own test suite can drive."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from vulkite.api.compiler import compile
from vulkite.api.model import Model
from vulkite.errors import UnsupportedError
from vulkite.importers.onnx.known import NotKnownError


class Prepared(base.BackendRep):
    """Compiles on the first run, when the inputs that decide a shape have their values."""

    def __init__(self, proto: onnx.ModelProto, options: dict[str, Any]) -> None:
        weights = {tensor.name for tensor in proto.graph.initializer}
        self.names = [value.name for value in proto.graph.input if value.name not in weights]
        self.proto, self.options = proto, options
        self.baked: dict[str, Any] = {}
        self.model: Model | None = None

    def run(self, inputs: Sequence[Any] | Mapping[str, Any], **kwargs: Any) -> tuple[Any, ...]:
        feeds = dict(inputs) if isinstance(inputs, Mapping) else dict(zip(self.names, inputs))
        if not self.model or not all(np.array_equal(feeds[n], x) for n, x in self.baked.items()):
            self.model = self._compile(feeds)
        return tuple(self.model.run(**{n: x for n, x in feeds.items() if n not in self.baked}))

    def _compile(self, feeds: dict[str, Any]) -> Model:
        proto, self.model, self.baked = onnx.ModelProto(), None, {}
        proto.CopyFrom(self.proto)
        while True:
            try:
                return compile(proto, **self.options)
            except UnsupportedError as error:
                if not isinstance(error.__cause__, NotKnownError) or not error.__cause__.inputs:
                    raise
                for name in error.__cause__.inputs:
                    self.baked[name] = np.array(feeds[name])
                    proto.graph.initializer.append(
                        onnx.numpy_helper.from_array(self.baked[name], name)
                    )


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        """`options` are keywords of `vulkite.compile`."""
        return Prepared(model, options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"  # Where the arrays are. ONNX's only other answer is "CUDA".


prepare, run_model, supports_device = Backend.prepare, Backend.run_model, Backend.supports_device
